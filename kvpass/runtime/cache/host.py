"""Keeps blocks that a GPU evicts in pinned host memory, from where they return faster than from disk."""

import itertools

import torch
from torch import Tensor

from kvpass.runtime.cache.index import Entry, PrefixIndex
from kvpass.runtime.cache.pool import Block
from kvpass.runtime.cache.prefix import Prefix, Tokens, common_tokens
from kvpass.runtime.cache.storage import KVStorage


class HostTier:
    """The block that came, or came again, longest ago leaves first. A text arrives from its end."""

    def __init__(self, storage: KVStorage, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._storage = storage
        # torch rounds pinned allocations up to a power of two.
        self._sizes = {kind: 1 << (size - 1).bit_length() for kind, size in storage.block_bytes.items()}
        self._numbers = itertools.count()
        self.clear()

    @property
    def used_bytes(self) -> int:
        return self._index.idle_bytes

    def clear(self) -> None:
        self._index = PrefixIndex(self._sizes)
        self._copies: dict[Block, Tensor] = {}

    def keep(self, entry: Entry) -> None:
        """The copy is queued before whatever overwrites the block, so nothing waits for it."""
        if known := self._index.find(entry.parent, entry.tokens):
            self._drop(known)
        if (size := self._sizes[entry.block.sealed]) > self.limit_bytes:
            return
        while self.used_bytes + size > self.limit_bytes:
            del self._copies[self._index.evict().block]
        row = self._storage.row(entry.block)
        try:
            copy = torch.empty(row.shape, dtype=row.dtype, device="cpu", pin_memory=row.is_cuda)
        except RuntimeError:  # the system will pin no more
            self.limit_bytes = self.used_bytes
            return
        block = Block(next(self._numbers), entry.block.sealed)
        if self._index.add(entry.parent, entry.tokens, block):
            self._copies[block] = copy.copy_(row, non_blocking=True)

    def read(self, parent: Prefix, tokens: Tokens, sealed: bool) -> Tensor | None:
        """The whole block of these very tokens."""
        entry = self._index.find(parent, tokens)
        return self._copies[entry.block] if entry and entry.block.sealed == sealed else None

    def nearest(self, parent: Prefix, tokens: Tokens, more_than: int) -> Tokens | None:
        """The tokens of the exact block that begins with the most of these, if that is more than given."""
        entry = self._index.nearest(parent, tokens)
        return entry.tokens if entry and common_tokens(entry.tokens, tokens) > more_than else None

    def _drop(self, entry: Entry) -> None:
        self._index.remove(entry)
        del self._copies[entry.block]
