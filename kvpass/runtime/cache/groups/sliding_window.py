"""A request holds only the blocks in its window. Those behind it stay findable until they are evicted."""

from kvpass.kernels.step import BLOCK_SIZE, blocks_for
from kvpass.runtime.cache.budget import Budget
from kvpass.runtime.cache.groups.full_attention import FullAttention
from kvpass.runtime.cache.index import Entry, PrefixIndex
from kvpass.runtime.request import Request


class SlidingWindow(FullAttention):
    def __init__(self, number: int, budget: Budget, index: PrefixIndex, window: int) -> None:
        self._index = index
        self._behind = max(1, blocks_for(window - 1))  # blocks that a token reads before its own
        super().__init__(number, budget)

    def first_block(self, request: Request, position: int) -> int:
        return 0 if request.keeps_all_kv else max(0, position // BLOCK_SIZE - self._behind)

    def _max_held(self, request: Request, length: int) -> int:
        return length if request.keeps_all_kv else min(length, (self._behind + 1) * BLOCK_SIZE)

    def _missing(self, request: Request, end: int, reserved: int) -> list[tuple[bool, int]]:
        return super()._missing(request, end, self._max_held(request, reserved))

    def _set_idle(self, entry: Entry, is_idle: bool) -> None:
        """Its block may be evicted alone, even while a longer text holds the entry."""
        super()._set_idle(entry, is_idle)
        if entry.blocks[self._number] and is_idle:
            self._index.idle.add((entry, self._number), entry.uses)
        elif entry.blocks[self._number]:
            self._index.idle.remove((entry, self._number))

    def footprint(self, request: Request, length: int) -> int:
        return super().footprint(request, self._max_held(request, length))
