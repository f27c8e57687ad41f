"""Sizes in bytes: as people write them, as people read them, and how much the machine has left."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import psutil

from kvpass.system.cgroups import memory_left

if TYPE_CHECKING:
    import torch  # the command line parses sizes before it has waited for that

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_size(size: object) -> int | None:
    """The bytes in a number or a text such as "2GiB" or "1.5 GB", or None if it is no positive size."""
    if isinstance(size, str) and (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", size.lower())):
        size = float(match[1]) * _UNITS.get(match[2], 0)
    if isinstance(size, int | float) and not isinstance(size, bool) and 1 <= size < 2**63:
        return int(size)
    return None


def format_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def total_memory(device: torch.device) -> int:
    import torch

    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        import torch

        # The driver counts as used what torch keeps for later.
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        kept = stats["reserved_bytes"]["all"]["current"] - stats["active_bytes"]["all"]["current"]
        return int(torch.cuda.mem_get_info(device)[0] + kept)
    # A container sees the host's free memory, but is killed at its own limit.
    return int(min(psutil.virtual_memory().available, memory_left()))
