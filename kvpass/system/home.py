"""Where kvpass keeps what it can make again: plans, checks, trials, weights and bases."""

import contextlib
import math
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import platformdirs

# And their files' suffixes.
STORES = {
    "plans": ".plan",
    "checks": ".check",
    "trials": ".trial",
    "weights": ".packed",
    "bases": ".safetensors",
}


def folder(name: str = "") -> Path:
    return Path(os.environ.get("KVPASS_HOME") or platformdirs.user_cache_dir("kvpass")).expanduser() / name


def made(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def store(
    path: Path,
    parts: Iterable[bytes | memoryview],
    max_files: float = math.inf,
    max_bytes: float = math.inf,
) -> None:
    """Writes a file whole or not at all, and deletes the least recently used of its kind past the limits."""
    handle, temporary = tempfile.mkstemp(dir=made(path.parent), prefix=f"{path.name}.", suffix=".tmp")
    try:
        with os.fdopen(handle, "wb") as file:
            file.writelines(parts)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    files = own_files(path.parent, path.suffix)
    total = 0
    for count, other in enumerate(sorted(files, key=lambda other: -files[other].st_mtime), 1):
        total += files[other].st_size
        if count > max_files or total > max_bytes:
            other.unlink(missing_ok=True)


def own_files(parent: Path, suffix: str) -> dict[Path, os.stat_result]:
    """Those that `store` has written there, or was writing."""
    own = re.compile(rf"[0-9a-f]{{32}}{re.escape(suffix)}(\.\w+\.tmp)?")
    files: dict[Path, os.stat_result] = {}
    for path in parent.iterdir() if parent.is_dir() else ():
        with contextlib.suppress(FileNotFoundError):  # other processes store here too
            files |= {path: path.stat()} if own.fullmatch(path.name) else {}
    return files
