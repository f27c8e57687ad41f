"""Starts a request from the longest prefix that memory, a tier or another request has.

A request that has a `client` takes another's block whole or not at all. It is looked up by its own tokens'
addresses alone, so it does the same work however much of a block it has guessed.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from typing import NamedTuple

from kvpass.kernels.step import BLOCK_SIZE, blocks_for
from kvpass.runtime.cache.budget import Shortage
from kvpass.runtime.cache.groups.group import StateGroup
from kvpass.runtime.cache.index import BlockKey, Entry
from kvpass.runtime.cache.prefix import TOKEN_BYTES, Prefix, Tokens, block_tokens, common_tokens, count_tokens
from kvpass.runtime.cache.prefix_cache import PrefixCache, place_of
from kvpass.runtime.cache.reuse import Reuse
from kvpass.runtime.cache.tiers.tier import Hit, Tier
from kvpass.runtime.request import Request

# Of the running requests, only so many of the latest are searched, which keeps a large batch's cost linear.
MAX_NEIGHBOURS = 64
# Waiting for another request's KV can add a step, which costs about as much as computing this many tokens.
_WORTH_A_WAIT = 8


class _Sibling(NamedTuple):
    """A block that begins like the one that a request needs next."""

    common: int = 0  # tokens
    ends_there: bool = True
    source: Entry | Request | None = None

    @staticmethod
    def of(theirs: Tokens, ours: Tokens, source: Entry | Request | None = None) -> "_Sibling":
        common = common_tokens(theirs, ours)
        return _Sibling(common, common == count_tokens(theirs), source)


class _Memory(Tier):
    """With a window, memory may have a block that can be reached only through a tier's."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache

    def fetch(self, key: BlockKey) -> Hit | None:
        if (entry := self._cache.index.find(key.parent, key.tokens)) is None or not entry.is_whole:
            return None
        # Copies, as making room for them may evict the entry.
        rows = [row.clone() for row in self._cache.storage.rows(entry.blocks, entry.sealed)]
        return Hit(rows, is_lossy=entry.is_restored)


class Lookup:
    def __init__(self, cache: PrefixCache) -> None:
        self.cache = cache
        self.totals: Counter[str] = Counter()  # as fields of CacheStats
        self.tiers = cache.tiers
        self.state_tiers: Sequence[Tier] = ()

    def had_better_wait(self, request: Request, running: Collection[Request]) -> bool:
        """Whether others are about to compute what it needs next."""
        parent, entries = self._served(request)
        start = len(entries) * BLOCK_SIZE
        cached = start + self._nearest_exact(parent, request, start).common
        soon, block_end = cached + _WORTH_A_WAIT, blocks_for(cached + 1) * BLOCK_SIZE
        return soon <= usable_tokens(request) and any(
            other.salt == request.salt
            and other.computed < (end := soon if other.client == request.client else block_end)
            and end < min(len(request.tokens), other.shared_tokens)
            and other.tokens[cached:end] == request.tokens[cached:end]
            and other.tokens[:cached] == request.tokens[:cached]
            and other.overlay.has_same_marks(request.overlay, blocks_for(end))
            for other in running
        )

    def attach(self, request: Request) -> None:
        """Gives the request all that is cached of it, and room for the rest. After a Shortage, release it."""
        reuse = self._find(request)
        self.cache.allocate(request, request.computed + 1, len(request.tokens))
        if request.reuse is None and (request.on_logits is None or request.shared_tokens):  # once a prompt
            request.reuse = reuse
            self.totals.update(
                prompt_tokens=len(request.tokens),
                reused_tokens=reuse.tokens,
                disk_tokens=reuse.disk_tokens,
                approximate_tokens=reuse.approximate_tokens,
            )

    def forget(self) -> None:
        """The cache has been emptied. A subclass drops what it has kept of the texts."""

    def _find(self, request: Request) -> Reuse:
        cache, usable = self.cache, usable_tokens(request)
        cache.attach(request, self._served(request)[1])
        from_disk = self._load_from_tiers(request, usable) if self.tiers else 0
        start, state = request.computed, cache.sequences[request]
        if not request.shared_tokens or (parent := cache.parent_of(request, start // BLOCK_SIZE)) is None:
            return Reuse(start, from_disk, "off" if cache.fingerprint is None else "new", start)

        key = BlockKey(parent, block_tokens(request.tokens, start // BLOCK_SIZE))
        # Before anything is copied, as making room for that may evict.
        evicted, sealed = 0, _Sibling()
        if request.client:
            cache.allocate(request, start + 1)
        else:
            # An entry that some group has evicted stays in the index.
            partly = cache.index.find(parent, key.tokens)
            is_partly = partly is not None and not partly.is_whole
            evicted = (
                count_tokens(key.tokens) if is_partly else cache.index.evicted_tokens(parent, key.tokens)
            )
            sealed = self._nearest_cached(parent, key.tokens, sealed=True)
        exact = self._nearest_exact(parent, request, start)
        if loaded := self._load_part(request, key, more_than=exact.common):
            exact, hit = loaded
            from_disk += (request.computed - start) * hit.is_from_disk
        end = min(start + exact.common, usable)
        if exact.source and end > start and not self._copy_part(request, exact.source, end):
            exact, evicted = _Sibling(), exact.common

        best = max(exact, sealed, key=lambda sibling: (sibling.common, not sibling.ends_there))
        known = start + best.common
        if evicted > best.common:
            stop = "evicted"
        else:
            stop = "whole" if known > usable else "new" if best.ends_there else "parted"
        exact_blocks = sum(1 for _ in takewhile(lambda entry: not entry.is_restored, state.entries))
        restored = request.computed - exact_blocks * BLOCK_SIZE if state.is_restored else 0
        return Reuse(request.computed, from_disk, stop, known, restored, restored_tokens=restored)

    def _served(self, request: Request) -> tuple[Prefix, list[Entry]]:
        """The longest run of full entries that all groups can serve, and the next block's parent."""
        entries = served_by(self.cache.groups, request, self._known(request))
        prefix = entries[-1].prefix if entries else self._root(request)
        return request.overlay.before_block(len(entries), prefix), entries

    def _known(self, request: Request) -> list[Entry]:
        """The full entries that it begins with, whatever has been evicted of them."""
        prefix, entries = self._root(request), list[Entry]()
        for index in range(usable_tokens(request) // BLOCK_SIZE):
            parent = request.overlay.before_block(index, prefix)
            if (entry := self.cache.index.find(parent, block_tokens(request.tokens, index))) is None:
                break
            entries.append(entry)
            prefix = entry.prefix
        return entries

    def _root(self, request: Request) -> Prefix:
        return Prefix.empty(self.cache.fingerprint or b"", request.salt)

    def _nearest_cached(self, parent: Prefix, tokens: Tokens, sealed: bool) -> _Sibling:
        entry = self.cache.index.nearest(parent, tokens, sealed)
        return _Sibling.of(entry.tokens, tokens, entry) if entry and entry.is_whole else _Sibling()

    def _longest_whole(self, parent: Prefix, tokens: Tokens) -> _Sibling:
        for beginning in _beginnings(tokens, more_than=0):
            if (entry := self.cache.index.find(parent, beginning)) and entry.is_whole and not entry.sealed:
                return _Sibling.of(beginning, tokens, entry)
        return _Sibling()

    def _nearest_exact(self, parent: Prefix, request: Request, start: int) -> _Sibling:
        """Among the cached blocks, and those that running requests are still filling."""
        tokens = block_tokens(request.tokens, index := start // BLOCK_SIZE)
        best = (
            self._longest_whole(parent, tokens)
            if request.client
            else self._nearest_cached(parent, tokens, False)
        )
        for other in islice(reversed(self.cache.sequences), MAX_NEIGHBOURS):
            # Most fail on the one token that would beat the best so far.
            at = start + best.common
            if (
                other.client == request.client
                and at < other.computed < start + BLOCK_SIZE
                and other.tokens[at : at + 1] == request.tokens[at : at + 1]
                and other.computed <= other.shared_tokens
            ):
                theirs = _Sibling.of(block_tokens(other.tokens, index, other.computed), tokens, other)
                if theirs.common > best.common and self.cache.parent_of(other, index) == parent:
                    best = theirs
        return best

    def _copy_part(self, request: Request, source: Entry | Request, end: int) -> bool:
        """Copy-on-write, up to the position `end`. False if the copy has no room beside its source."""
        cache, index, state = self.cache, request.computed // BLOCK_SIZE, self.cache.sequences[request]
        # A client has its block already. Holding the source would show in the order of evictions.
        held = [source] if isinstance(source, Entry) and not request.client else []
        for entry in held:
            entry.count_use(state.entries[-1] if state.entries else None)
        with cache.holding(held), suppress(Shortage):
            cache.allocate(request, end)
            theirs = source.blocks if isinstance(source, Entry) else cache.blocks_of(source, index)
            for group, pair in enumerate(zip(theirs, cache.blocks_of(request, index), strict=True)):
                cache.storage.copy(group, False, *pair)
            state.is_restored |= (
                source if isinstance(source, Entry) else cache.sequences[source]
            ).is_restored
            request.computed = end
        return request.computed == end

    def _load_from_tiers(self, request: Request, limit: int) -> int:
        """Full blocks within the limit, until no tier has the next. Returns the tokens from the disk."""
        tiers, from_disk = (_Memory(self.cache), *self.tiers), 0
        while True:
            before = request.computed
            from_disk += sum(self._load_full_blocks(request, tier, limit) for tier in tiers)
            if request.computed == before:
                return from_disk

    def _load_full_blocks(self, request: Request, tier: Tier, limit: int) -> int:
        cache, from_disk = self.cache, 0
        parent = cache.parent_of(request, first := request.computed // BLOCK_SIZE)
        keys = self._keys(request, parent, range(first, limit // BLOCK_SIZE)) if parent else ()
        for hit in tier.fetch_run(keys):
            index, end = request.computed // BLOCK_SIZE, request.computed + BLOCK_SIZE
            cache.allocate(request, end)
            sealed = cache.is_sealed(index)
            cache.storage.unpack(cache.blocks_of(request, index, sealed), sealed, BLOCK_SIZE, hit.payload)
            cache.sequences[request].is_restored |= hit.is_lossy
            cache.advance(request, end)
            from_disk += BLOCK_SIZE * hit.is_from_disk
        return from_disk

    def _keys(self, request: Request, parent: Prefix, indices: range) -> Iterator[BlockKey]:
        for index in indices:
            tokens = block_tokens(request.tokens, index)
            yield BlockKey(parent, tokens, self.cache.is_sealed(index), place_of(request, index))
            parent = request.overlay.before_block(index + 1, parent.then(tokens))

    def _load_part(self, request: Request, key: BlockKey, more_than: int) -> tuple[_Sibling, Hit] | None:
        best = None
        for tier in self.tiers:
            for theirs in (
                _beginnings(key.tokens, more_than) if request.client else [tier.nearest(key, more_than)]
            ):
                if theirs and (hit := tier.fetch(BlockKey(key.parent, theirs))):
                    best, more_than = (theirs, hit), common_tokens(theirs, key.tokens)
                    break
        if best is None:
            return None
        (theirs, hit), cache = best, self.cache
        cache.allocate(request, request.computed + 1)
        blocks = cache.blocks_of(request, request.computed // BLOCK_SIZE)
        cache.storage.unpack(blocks, False, count_tokens(theirs), hit.payload)
        cache.sequences[request].is_restored |= hit.is_lossy
        # Never the whole block, which another process may just have written: only `advance` publishes one.
        request.computed = min(request.computed + min(more_than, BLOCK_SIZE - 1), usable_tokens(request))
        return _Sibling.of(theirs, key.tokens), hit


def served_by(groups: Sequence[StateGroup], request: Request, entries: list[Entry]) -> list[Entry]:
    while groups and (served := min(group.serves(request, entries) for group in groups)) < len(entries):
        entries = entries[:served]
    return entries


def usable_tokens(request: Request) -> int:
    """A token whose logits are wanted is always computed."""
    return min(len(request.tokens) - 1, request.shared_tokens, request.logits_from)


def _beginnings(tokens: Tokens, more_than: int) -> Iterator[Tokens]:
    """The longest first."""
    return (tokens[: count * TOKEN_BYTES] for count in range(count_tokens(tokens), more_than, -1))
