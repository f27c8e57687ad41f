"""Hands out blocks within a memory budget, and evicts to stay in it."""

from collections.abc import Callable, Iterable

from kvpass.runtime.cache.compact.tier import CompactTier
from kvpass.runtime.cache.index import Entry, PrefixIndex
from kvpass.runtime.cache.pool import Block, BlockPool
from kvpass.runtime.cache.storage import KVStorage
from kvpass.system.sizes import free_memory

SHARE_OF_FREE_MEMORY = 0.5
# Compact blocks may fill this much of the limit. In the rest, the blocks used last keep their own bits.
COMPACT_SHARE = 0.75


class Shortage(Exception):
    """Even with every idle block evicted, the budget has no room for this many more bytes."""

    def __init__(self, missing_bytes: int) -> None:
        self.missing_bytes = missing_bytes


class Budget:
    def __init__(
        self,
        storage: KVStorage,
        index: PrefixIndex,
        limit: int | None,  # None follows the free memory
        before_free: Callable[[Block], None],
        on_eviction: Callable[[Entry], None],
        compact: CompactTier | None = None,
    ) -> None:
        self._storage = storage
        self._index = index
        self._before_free = before_free
        self._on_eviction = on_eviction
        self._compact = compact
        self.pool = BlockPool(storage.block_bytes)
        self.follows_free_memory = limit is None
        self._set_limit = limit
        self._free_limit: int | None = None
        self.agreed_limit: int | None = None  # among ranks, which have to evict the same blocks
        self.limit_bytes = limit or 0
        self.evicted_blocks = 0

    @property
    def used_bytes(self) -> int:
        return self.pool.used_bytes + (0 if self._compact is None else self._compact.used_bytes)

    @property
    def held_bytes(self) -> int:
        """What requests and pins keep from being evicted."""
        return self.pool.used_bytes - self._index.idle_bytes

    @property
    def spare_blocks(self) -> int:
        """How many more exact blocks can be had."""
        return max(0, self.limit_bytes - self.held_bytes) // self.pool.block_bytes[False]

    def own_limit(self) -> int:
        if self._set_limit:
            return self._set_limit
        # Read when it matters: what was free at `optimize` says little about now.
        if self._free_limit is None:
            available = min(
                (free_memory(device) + (taken or share * self.used_bytes)) / share
                for device, (share, taken) in self._storage.shares.items()
            )
            self._free_limit = int(SHARE_OF_FREE_MEMORY * available)
        return self._free_limit

    def forget_free_memory(self) -> None:
        """Before each step, whose rows then share one reading."""
        self._free_limit = None

    def update_limit(self) -> int:
        self.limit_bytes = self.own_limit() if self.agreed_limit is None else self.agreed_limit
        return self.limit_bytes

    def has_free(self, kinds: list[bool]) -> bool:
        """Whether `take` would evict nothing."""
        return self.used_bytes + sum(self.pool.block_bytes[sealed] for sealed in kinds) <= self.limit_bytes

    def take(self, kinds: list[bool]) -> list[Block]:
        """A block for each kind, sealed or not. Raises Shortage, with nothing changed, if they do not fit."""
        if not kinds:
            return []
        missing = sum(self.pool.block_bytes[sealed] for sealed in kinds)
        if self.held_bytes + missing > self.limit_bytes:
            raise Shortage(missing)
        while self.used_bytes + missing > self.limit_bytes:
            self._make_room()
        blocks = [self.pool.allocate(sealed) for sealed in kinds]
        self._storage.reserve(self.pool.extent, self.limit_bytes)
        return blocks

    def _make_room(self) -> None:
        compact = self._compact
        if compact and (compact.used_bytes > COMPACT_SHARE * self.limit_bytes or not self._index.idle_bytes):
            compact.drop_oldest()
            return
        self._on_eviction(evicted := self._index.evict())
        if compact is not None:
            compact.keep(evicted)
        self.free([evicted.block])
        self.evicted_blocks += 1

    def free(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self._before_free(block)
            self._storage.discard(block)
            self.pool.release(block)

    def reset(self) -> None:
        """Frees all but the index's blocks, whatever state the pool was left in."""
        kept = {entry.block for entry in self._index}
        for sealed, extent in self.pool.extent.items():
            for block in {Block(number, sealed) for number in range(extent)} - kept:
                self._before_free(block)
                self._storage.discard(block)
        self.pool.reset(kept)
