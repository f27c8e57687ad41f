"""Which blocks of one size are in use. Plain integers: the pool never touches a tensor."""

import heapq
from collections.abc import Iterable

# It is never handed out. In a block table it stands where there is no block.
NULL_BLOCK = 0


class BlockPool:
    def __init__(self, in_use: Iterable[int] = ()) -> None:
        numbers = {NULL_BLOCK, *in_use}
        self.extent = 1 + max(numbers)  # every block handed out so far lies below this
        self._free = [number for number in range(self.extent) if number not in numbers]

    @property
    def used(self) -> int:
        return self.extent - 1 - len(self._free)

    def allocate(self) -> int:
        """The lowest free block, so that storage grows only when it is full."""
        if self._free:
            return heapq.heappop(self._free)
        self.extent += 1
        return self.extent - 1

    def release(self, number: int) -> None:
        heapq.heappush(self._free, number)
