"""Which blocks are in use. Plain integers: the pool never touches a tensor."""

import heapq
from collections.abc import Iterable


class BlockPool:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.extent = 0  # every block handed out so far lies below this
        self._free: list[int] = []

    @property
    def used(self) -> int:
        return self.extent - len(self._free)

    def allocate(self, count: int) -> list[int]:
        """The lowest free blocks, so that storage grows only when it is full."""
        assert self.used + count <= self.limit
        reused = [heapq.heappop(self._free) for _ in range(min(count, len(self._free)))]
        fresh = range(self.extent, self.extent + count - len(reused))
        self.extent = fresh.stop
        return [*reused, *fresh]

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            heapq.heappush(self._free, block)
