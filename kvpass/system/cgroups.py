"""The limits that Linux's control groups set for this process, as containers and Slurm do."""

import contextlib
import functools
import math
import re
import time
from pathlib import Path

_SELF = Path("/proc/self")
# In versions 2 and 1: the file with the limit, and the fields of memory.stat that cannot be reclaimed.
_MEMORY = {"memory.max": ("anon", "file_mapped"), "memory.limit_in_bytes": ("total_rss", "total_mapped_file")}


def cpu_quota(process: Path = _SELF) -> float:
    """In CPUs: the least of its own group and those above. Infinite if there is none."""
    return min(map(_quota_in, _groups(process, "cpu")), default=math.inf)


def memory_left(process: Path = _SELF) -> float:
    """In bytes, likewise."""
    return min(map(_memory_left_in, _with_memory_limit(process, int(time.monotonic()))), default=math.inf)


@functools.lru_cache(maxsize=1)
def _with_memory_limit(process: Path, second: int) -> list[Path]:
    """Every call of a model asks, and most groups have no limit. Version 1 then gives nearly 2^63."""
    return [group for group in _groups(process, "memory") if _memory_left_in(group) < 1 << 62]


def _groups(process: Path, wanted: str) -> list[Path]:
    with contextlib.suppress(OSError):
        return _groups_of(process, wanted, tuple(_lines(process / "cgroup")))
    return []


@functools.lru_cache(maxsize=4)
def _groups_of(process: Path, wanted: str, lines: tuple[str, ...]) -> list[Path]:
    """Going through the mounts takes longer than a small model's step."""
    groups: list[Path] = []
    with contextlib.suppress(OSError, ValueError):
        memberships = [line.split(":", 2) for line in lines]
        # Version 2 has one tree, which names no controller.
        own = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
        for line in _lines(process / "mountinfo"):
            place, _, system = line.partition(" - ")
            kind, *_, options = system.split(" ")
            controller = "" if kind == "cgroup2" else wanted if kind == "cgroup" else None
            if controller in own and (not controller or controller in options.split(",")):
                root, mount = map(_unescaped, place.split(" ")[3:5])
                # A container may see only its own part of the tree.
                if own[controller].is_relative_to(root) and ".." not in own[controller].parts:
                    below = own[controller].relative_to(root)
                    groups += [mount / group for group in (below, *below.parents)]
    return groups


def _quota_in(group: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no limit is written "max", or -1
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf


def _memory_left_in(group: Path) -> float:
    for name, fields in _MEMORY.items():
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit = int((group / name).read_text())
            usage = dict(map(str.split, _lines(group / "memory.stat")))
            return max(0, limit - sum(int(usage[field]) for field in fields))
    return math.inf


def _lines(path: Path) -> list[str]:
    return path.read_text(errors="surrogateescape").splitlines()


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path))
