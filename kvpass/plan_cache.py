"""Plans on disk, so that a later process need not capture. docs/architecture.md has the format.

A plan can always be made again, so any trouble with the folder or a file is just a miss.
"""

import json
import logging
from pathlib import Path
from typing import Any

import xxhash

from kvpass import home
from kvpass.kernels.plan import Plan
from kvpass.kernels.plan_text import from_text, to_text

FORMAT_VERSION = 1
MOST_PLANS = 256
LARGEST_FILE = 64 << 20

_log = logging.getLogger(__name__)


def folder() -> Path:
    return home.folder("plans")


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
    home.mark_used(path)
    return plan if isinstance(plan, Plan) else None


def store(signature: str, plan: Plan) -> None:
    try:
        body = to_text(plan)
        if len(body) > LARGEST_FILE:
            return
        header = json.dumps(_header(signature, body)).encode()
        home.store(folder() / f"{signature}.plan", [header, b"\n", body], most_files=MOST_PLANS)
    except (OSError, TypeError) as error:
        _log.warning("kvpass could not store its plan, so the next process will compile again: %s", error)


def _header(signature: str, body: bytes) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "signature": signature, "xxh3_128": xxhash.xxh3_128_hexdigest(body)}
