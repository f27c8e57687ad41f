"""Which blocks are in use. Plain integers: the pool never touches a tensor."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple


class Block(NamedTuple):
    """Exact and sealed blocks differ in size, so each kind is numbered on its own."""

    number: int
    sealed: bool


class BlockPool:
    def __init__(self, block_bytes: dict[bool, int]) -> None:
        self.block_bytes = block_bytes  # by whether a block is sealed
        self.reset(in_use=())

    def reset(self, in_use: Iterable[Block]) -> None:
        blocks = set(in_use)
        self.used_bytes = self.bytes_of(blocks)
        # Every block handed out so far lies below its kind's extent.
        self.extent = {
            kind: 1 + max((block.number for block in blocks if block.sealed == kind), default=-1)
            for kind in self.block_bytes
        }
        self._free = {
            kind: [number for number in range(extent) if Block(number, kind) not in blocks]
            for kind, extent in self.extent.items()
        }

    def bytes_of(self, blocks: Iterable[Block]) -> int:
        return sum(self.block_bytes[block.sealed] for block in blocks)

    def allocate(self, sealed: bool) -> Block:
        """The lowest free block, so that storage grows only when it is full."""
        self.used_bytes += self.block_bytes[sealed]
        if self._free[sealed]:
            return Block(heapq.heappop(self._free[sealed]), sealed)
        self.extent[sealed] += 1
        return Block(self.extent[sealed] - 1, sealed)

    def release(self, block: Block) -> None:
        self.used_bytes -= self.block_bytes[block.sealed]
        heapq.heappush(self._free[block.sealed], block.number)
