"""Plans on disk, so that a later process need not capture. docs/architecture.md has the format.

A plan can always be made again, so any trouble with the folder or a file is just a miss.
"""

import contextlib
import json
import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from kvpass.kernels.plan import Plan
from kvpass.kernels.plan_text import from_text, to_text

FORMAT_VERSION = 1
MOST_PLANS = 256
LARGEST_FILE = 64 << 20

_OWN_FILE = re.compile(r"[0-9a-f]{32}\.plan(\.\w+\.tmp)?")
_log = logging.getLogger(__name__)


def folder() -> Path:
    return Path(os.environ.get("KVPASS_HOME") or platformdirs.user_cache_dir("kvpass")).expanduser() / "plans"


def load(signature: str) -> Plan | None:
    path = folder() / f"{signature}.plan"
    try:
        with path.open("rb") as file:
            header, body = file.readline(1024), file.read(LARGEST_FILE)
        if json.loads(header) != _header(signature, body):
            return None
        plan = from_text(body)
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        _log.debug("No plan from %s: %s", path, error)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return plan if isinstance(plan, Plan) else None


def store(signature: str, plan: Plan) -> None:
    try:
        body = to_text(plan)
        if len(body) > LARGEST_FILE:
            return
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=folder(), prefix=f"{signature}.plan.", suffix=".tmp")
        with os.fdopen(handle, "wb") as file:
            file.write(json.dumps(_header(signature, body)).encode() + b"\n" + body)
        Path(temporary).replace(folder() / f"{signature}.plan")
        own = [path for path in folder().iterdir() if _OWN_FILE.fullmatch(path.name)]
        for path in sorted(own, key=lambda path: path.stat().st_mtime)[:-MOST_PLANS]:
            path.unlink()
    except (OSError, TypeError) as error:
        _log.warning("kvpass could not store its plan, so the next process will compile again: %s", error)


def _header(signature: str, body: bytes) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "signature": signature, "xxh3_128": xxhash.xxh3_128_hexdigest(body)}
