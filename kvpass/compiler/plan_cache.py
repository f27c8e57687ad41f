"""Plans on disk, so that a later process need not run the passes. See docs/reference/formats.md.

A plan can always be made again, so any trouble with the folder or a file is just a miss.
"""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from kvpass.kernels.plan import Plan
from kvpass.kernels.plan_text import from_text, to_text
from kvpass.system import home
from kvpass.weights.digest import digest_of

FORMAT_VERSION = 1
MAX_PLANS = 256
MAX_FILE_BYTES = 64 << 20

_log = logging.getLogger(__name__)


def folder() -> Path:
    return home.folder("plans")


def load(signature: str, tensors: Mapping[str, Tensor]) -> tuple[Plan, list[str]] | None:
    """With the names of the weights for whose values alone it holds."""
    path = folder() / f"{signature}.plan"
    try:
        with path.open("rb") as file:
            header, body = json.loads(file.readline(MAX_FILE_BYTES)), file.read(MAX_FILE_BYTES)
        if header != _header(signature, body, {name: tensors[name] for name in header["evaluated"]}):
            return None
        plan = from_text(body)
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        _log.debug("No plan from %s: %s", path, error)
        return None
    home.mark_used(path)
    return (plan, list(header["evaluated"])) if isinstance(plan, Plan) else None


def store(signature: str, plan: Plan, evaluated: Mapping[str, Tensor]) -> None:
    """The plan holds only for these weights' values."""
    try:
        body = to_text(plan)
        if len(body) > MAX_FILE_BYTES:
            return
        header = json.dumps(_header(signature, body, evaluated)).encode()
        home.store(folder() / f"{signature}.plan", [header, b"\n", body], max_files=MAX_PLANS)
    except (OSError, TypeError) as error:
        _log.warning("kvpass could not store its plan, so the next process will compile again: %s", error)


def _header(signature: str, body: bytes, evaluated: Mapping[str, Tensor]) -> dict[str, Any]:
    header = {"version": FORMAT_VERSION, "signature": signature, "xxh3_128": xxhash.xxh3_128_hexdigest(body)}
    return header | {"evaluated": {name: digest_of([tensor]).hex() for name, tensor in evaluated.items()}}
