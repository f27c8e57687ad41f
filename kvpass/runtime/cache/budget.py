"""Hands out blocks, and counts their bytes against `cache_memory`."""

import sys
from collections.abc import Collection, Sequence
from itertools import pairwise

from kvpass.runtime.cache.pool import BlockPool
from kvpass.runtime.cache.storage import KVStorage
from kvpass.runtime.cache.tiers.tier import Tier
from kvpass.system.sizes import free_memory

SHARE_OF_FREE_MEMORY = 0.5


class Shortage(Exception):
    """Even with every idle block evicted, the budget has no room."""


class Budget:
    """Each group numbers its exact blocks and its sealed blocks on their own, as all differ in size."""

    def __init__(self, storage: KVStorage, limit: int | None, tiers: Sequence[Tier] = ()) -> None:
        self.storage = storage
        self.fixed_limit = limit  # None follows the free memory
        self.agreed_limit: int | None = None  # with other budgets, that have to evict the same blocks
        self.limit_bytes = limit or 0
        self.is_current = False  # cleared before each step, whose rows then share one reading
        self.charged: list[Tier] = [*tiers]  # and whatever else keeps something within the limit
        self._pools = [(BlockPool(), BlockPool()) for _ in storage.block_bytes]
        self._block_bytes = 0
        self.idle_bytes = 0  # of blocks that only the cache keeps; the groups count them

    @property
    def used_bytes(self) -> int:
        return self._block_bytes + sum(tier.charged_bytes for tier in self.charged)

    @property
    def held_bytes(self) -> int:
        """What requests and pins keep from being evicted."""
        return self._block_bytes - self.idle_bytes

    def limit(self) -> int:
        if not self.is_current:
            self.limit_bytes, self.is_current = self.agreed_limit or self.own_limit(), True
        return self.limit_bytes

    def own_limit(self) -> int:
        if self.fixed_limit:
            return self.fixed_limit
        # Read when it matters: what was free at `optimize` says little about now.
        available = min(
            (free_memory(device) + (taken or share * self.used_bytes)) / share
            for device, (share, taken) in self.storage.shares.items()
        )
        return int(SHARE_OF_FREE_MEMORY * available)

    def has_free(self, needs: Sequence[int]) -> bool:
        """For so many more bytes in each group, with nothing evicted."""
        if self.used_bytes + sum(needs) > self.limit():
            return False
        if self.storage.gives_back or len(needs) == 1 or not self.idle_bytes:
            return True
        # A GPU's storage never shrinks, so what one group has freed is no room for another.
        taken = grown = 0
        for (exact, sealed), sizes, need in zip(self._pools, self.storage.block_bytes, needs, strict=True):
            had = (exact.extent - 1) * sizes[False] + (sealed.extent - 1) * sizes[True]
            taken += had
            grown += max(had, exact.used * sizes[False] + sealed.used * sizes[True] + need)
        return grown <= max(self.limit(), taken)

    def allocate(self, group: int, sealed: bool) -> int:
        self._block_bytes += self.storage.block_bytes[group][sealed]
        number = self._pools[group][sealed].allocate()
        self.storage.reserve(group, sealed, number + 1, self.limit_bytes)
        return number

    def free(self, group: int, sealed: bool, number: int) -> None:
        self._block_bytes -= self.storage.block_bytes[group][sealed]
        self.storage.discard(group, sealed, number)
        self._pools[group][sealed].release(number)

    def reset(self, blocks: Sequence[Collection[tuple[bool, int]]]) -> None:
        """Frees all but these blocks of each group, whatever state the pools were left in."""
        self._block_bytes = self.idle_bytes = 0
        for group, sizes in enumerate(self.storage.block_bytes):
            kept = [{number for kind, number in blocks[group] if kind == sealed} for sealed in (False, True)]
            self._pools[group] = BlockPool(kept[False]), BlockPool(kept[True])
            for sealed, pool in zip((False, True), self._pools[group], strict=True):
                self._block_bytes += pool.used * sizes[sealed]
                for last, next_ in pairwise([-1, *sorted(kept[sealed]), sys.maxsize]):
                    self.storage.discard(group, sealed, last + 1, next_ - last - 1)
