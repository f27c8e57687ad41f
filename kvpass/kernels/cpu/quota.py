"""The CPU time that Linux's control groups allow this process, as a container's limit sets it."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path


def cpu_quota(process: Path = Path("/proc/self")) -> float:
    """In CPUs: the least of its own group and those above. Infinite if there is none."""
    try:
        return min(map(_quota_in, _groups(process)), default=math.inf)
    except (OSError, ValueError):
        return math.inf


def _groups(process: Path) -> Iterator[Path]:
    memberships = [line.split(":", 2) for line in _lines(process / "cgroup")]
    # Version 2 has one tree, which names no controller.
    own = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    for line in _lines(process / "mountinfo"):
        place, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        controller = "" if kind == "cgroup2" else "cpu" if kind == "cgroup" else None
        if controller in own and (not controller or controller in options.split(",")):
            root, mount = map(_unescaped, place.split(" ")[3:5])
            # A container may see only its own part of the tree.
            if own[controller].is_relative_to(root) and ".." not in own[controller].parts:
                below = own[controller].relative_to(root)
                yield from (mount / group for group in (below, *below.parents))


def _quota_in(group: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no limit is written "max", or -1
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf


def _lines(path: Path) -> list[str]:
    return path.read_text(errors="surrogateescape").splitlines()


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path))
