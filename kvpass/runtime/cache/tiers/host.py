"""Keeps blocks that a GPU evicts in pinned host memory, from where they return faster than from disk."""

import torch
from torch import Tensor

from kvpass.runtime.cache.index import BlockKey, Entry, PrefixIndex
from kvpass.runtime.cache.prefix import Tokens, common_tokens
from kvpass.runtime.cache.tiers.tier import Blocks, Hit, Tier


class HostTier(Tier):
    """The block that came, or came again, longest ago leaves first. A text arrives from its end."""

    def __init__(self, storage: Blocks, limit_bytes: int) -> None:
        self._storage = storage
        self._limit_bytes = limit_bytes
        self.reset()

    def reset(self) -> None:
        self._index, self._used_bytes = PrefixIndex(), 0
        self._copies: dict[Entry, list[Tensor]] = {}

    def offer(self, entry: Entry) -> None:
        """The copy is queued before whatever overwrites the block, so nothing waits for it."""
        if known := self._index.find(entry.parent, entry.tokens):
            self._drop(known)
        rows = self._storage.rows(entry.blocks, entry.sealed)
        if (size := _pinned_bytes(rows)) > self._limit_bytes:
            return
        while self._used_bytes + size > self._limit_bytes:
            self._drop(self._index.next_to_evict()[0])
        try:
            copies = [torch.empty_like(row, device="cpu", pin_memory=row.is_cuda) for row in rows]
        except RuntimeError:  # the system will pin no more
            self._limit_bytes = self._used_bytes
            return
        if own := self._index.add(BlockKey(entry.parent, entry.tokens, entry.sealed), blocks=[]):
            self._copies[own] = [c.copy_(row, non_blocking=True) for c, row in zip(copies, rows, strict=True)]
            self._used_bytes += size

    def fetch(self, key: BlockKey) -> Hit | None:
        entry = self._index.find(key.parent, key.tokens)
        return Hit(self._copies[entry]) if entry and entry.sealed == key.sealed else None

    def has(self, key: BlockKey) -> bool:
        return self.fetch(key) is not None

    def nearest(self, key: BlockKey, more_than: int) -> Tokens | None:
        entry = self._index.nearest(key.parent, key.tokens)
        return entry.tokens if entry and common_tokens(entry.tokens, key.tokens) > more_than else None

    def stats(self) -> dict[str, int]:
        return {"host_bytes": self._used_bytes, "host_limit": self._limit_bytes}

    def _drop(self, entry: Entry) -> None:
        self._index.remove(entry)
        self._used_bytes -= _pinned_bytes(self._copies.pop(entry))


def _pinned_bytes(rows: list[Tensor]) -> int:
    """torch rounds pinned allocations up to a power of two."""
    return sum(1 << (row.nbytes - 1).bit_length() for row in rows)
