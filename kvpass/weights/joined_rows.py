"""Matrices of floats that count as one, and stay where they are until it is packed or written to a file."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

# In bytes. Reading even one row can map a huge page.
_RELEASE_AFTER, _LEAST_MAPPED = 32 << 20, 2 << 20


class JoinedRows:
    def __init__(self, parts: Sequence[Tensor], release: Callable[[], None] = lambda: None) -> None:
        """`release` gives back the pages of their files that have been read."""
        self._release, self._mapped = release, 0
        self._parts, self._starts = parts, [0, *accumulate(map(len, parts))]
        self.shape, self.dtype = (self._starts[-1], parts[0].shape[1]), parts[0].dtype

    def __len__(self) -> int:
        return self.shape[0]

    def releasing(self, release: Callable[[], None]) -> "JoinedRows":
        return JoinedRows(self._parts, release)

    def numel(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def data(self) -> Tensor:
        """On the meta device."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def load(self) -> Tensor:
        return torch.cat(list(self._parts))

    def narrowed(self, start: int, rows: int) -> Tensor:
        """A copy, unless one part has them all."""
        if self._mapped >= _RELEASE_AFTER:
            self._release()
            self._mapped = 0
        self._mapped += max(_LEAST_MAPPED, rows * self.shape[1] * self.dtype.itemsize)
        first, end = bisect_right(self._starts, start) - 1, bisect_right(self._starts, start + rows - 1)
        places = zip(self._parts[first:end], self._starts[first:end], strict=True)
        pieces = [part[max(0, start - at) : start + rows - at] for part, at in places]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        if isinstance(rows, slice):
            return self.narrowed(rows.start, rows.stop - rows.start)
        return torch.cat([self.narrowed(row, 1).clone() for row in rows.tolist()])
