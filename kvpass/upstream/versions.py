"""Names the transformers that kvpass needs, before an import of something that an older one lacks."""

import importlib.metadata

from packaging.version import Version

from kvpass.errors import KVPassError

MIN_TRANSFORMERS = "5.17"


def check_transformers() -> None:
    try:
        from transformers import __version__ as installed
    except ImportError:  # as an old one does beside a new huggingface_hub
        installed = importlib.metadata.version("transformers")
    if Version(installed).release < Version(MIN_TRANSFORMERS).release:
        raise KVPassError(
            f"kvpass needs transformers {MIN_TRANSFORMERS} or later, but {installed} is installed. "
            f'Run: pip install --upgrade "transformers>={MIN_TRANSFORMERS},<6"'
        ) from None
