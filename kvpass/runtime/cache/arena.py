"""Rows of bytes that take memory only while they are in use."""

import contextlib
import mmap
import platform

import torch
from torch import Tensor

_CAN_GIVE_BACK = hasattr(mmap, "MADV_DONTNEED")
# Without this Linux counts the addresses as memory, and refuses to fork. Python names it from 3.13 on.
_HAS_USUAL_FLAGS = platform.system() == "Linux" and platform.machine() in ("x86_64", "aarch64")
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if _HAS_USUAL_FLAGS else 0)
_MIN_BYTES = 64 << 20
_MIN_ROW_IN_HUGE_PAGES = 256 << 10  # smaller ones would take far more memory than they count for


class Arena:
    """On a CPU, all rows get their addresses at once, so growing moves nothing. Elsewhere it doubles."""

    def __init__(self, row_bytes: int, max_rows: int, device: torch.device) -> None:
        self.rows = torch.empty(0, row_bytes, dtype=torch.uint8, device=device)
        self._max_rows = max_rows
        self._mapping: mmap.mmap | None = None

    def reserve(self, count: int, limit_bytes: int | None = None) -> None:
        """May replace `rows`."""
        old, row_bytes = self.rows, self.rows.shape[1]
        if count <= len(old):
            return
        mapping = None
        if old.is_cpu and _CAN_GIVE_BACK:
            # Refused if the process's addresses are limited.
            with contextlib.suppress(OSError):
                mapping = mmap.mmap(
                    -1, max(count, self._max_rows) * row_bytes, mmap.MAP_PRIVATE | _NO_RESERVE
                )
        if mapping is not None and row_bytes >= _MIN_ROW_IN_HUGE_PAGES:
            # Attention reads a little of every block, so in small pages it keeps missing the TLB.
            with contextlib.suppress(AttributeError, OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
        if mapping is None:
            most = self._max_rows if limit_bytes is None else limit_bytes // row_bytes
            # Each move costs a GPU its graphs, so the first ones are skipped.
            grown = max(2 * count, _MIN_BYTES // row_bytes)
            wanted = min(grown, most + 1) if count <= most + 1 else count + count // 8
            rows: Tensor = old.new_empty(max(count, min(wanted, self._max_rows)), row_bytes)
        else:
            rows = torch.frombuffer(mapping, dtype=torch.uint8).view(-1, row_bytes)
        rows[: len(old)] = old
        self.rows, self._mapping = rows, mapping

    def discard(self, first: int, count: int = 1) -> None:
        """Gives back the pages that lie wholly in these rows."""
        row_bytes = self.rows.shape[1]
        start = -(-first * row_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        end = min(first + count, len(self.rows)) * row_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        if self._mapping is not None and start < end:
            with contextlib.suppress(OSError):  # refused for locked memory
                self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
