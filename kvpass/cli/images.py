"""The images that a command is given."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from kvpass.errors import KVPassError
from kvpass.text.image_files import MAX_BYTES, check_count, decode_images

Images = Annotated[
    list[Path] | None,
    typer.Option("--image", metavar="file", help="Comes before the prompt. May be repeated."),
]


def read_images(paths: Sequence[Path], earlier: Sequence[Any] = ()) -> list[Any]:
    """They are within the limits together with the `earlier` ones."""
    check_count(len(paths))
    return decode_images([(str(path), _read(path)) for path in paths], earlier) if paths else []


def _read(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise KVPassError(
            f"{path} cannot be read: {cause}. Give the path of an image on this machine."
        ) from None
