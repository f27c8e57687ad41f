"""Starts a request from the longest prefix that memory, a lower tier or another request has.

A request that has a `client` takes another's block whole or not at all. It is looked up by its own tokens'
addresses alone, so it does the same work however much of a block it has guessed.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.disk import DiskTier
from kvpass.runtime.cache.host import HostTier
from kvpass.runtime.cache.index import Entry
from kvpass.runtime.cache.prefix import TOKEN_BYTES, Prefix, Tokens, block_tokens, common_tokens, count_tokens
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.reuse import Reuse
from kvpass.runtime.parallel.ranks import ALONE, Ranks
from kvpass.runtime.request import Request

_Tier = HostTier | DiskTier


class _Sibling(NamedTuple):
    """A block that begins like the one that a request needs next."""

    common: int = 0  # tokens
    ends_there: bool = True
    source: Entry | Request | None = None

    @staticmethod
    def of(theirs: Tokens, ours: Tokens, source: Entry | Request | None = None) -> "_Sibling":
        common = common_tokens(theirs, ours)
        return _Sibling(common, common == count_tokens(theirs), source)


def tokens_in_memory(cache: PrefixCache, request: Request) -> int:
    """How many tokens `reuse` would find without the lower tiers. Changes nothing."""
    parent, entries = cache.walk(request.tokens, request.salt, len(request.tokens) - 1)
    start = len(entries) * BLOCK_SIZE
    return start + _nearest_exact(cache, parent, request, start).common


def reuse(cache: PrefixCache, request: Request, ranks: Ranks = ALONE) -> Reuse:
    """Attaches the request, and gives it all that is cached of it. May raise Shortage.

    What a lower tier has depends on timing, so a block from there counts only if all ranks find theirs.
    """
    cache.attach(request)
    from_disk = 0
    usable = len(request.tokens) - 1  # the last token is always computed, for its logits
    while request.computed + BLOCK_SIZE <= usable and (tier := _load_full_block(cache, request, ranks)):
        from_disk += BLOCK_SIZE * (tier is cache.disk)
    from_disk += _restore_compact_blocks(cache, request, usable)
    start = request.computed
    if (parent := cache.parent_of(request, start // BLOCK_SIZE)) is None:
        return Reuse(start, from_disk, "new" if cache.reuses else "off", start)

    tokens = block_tokens(request.tokens, start // BLOCK_SIZE)
    # Before anything is copied, as making room for that may evict.
    evicted, sealed = 0, _Sibling()
    if request.client:
        cache.reserve(request, start + 1)
    else:
        evicted = cache.index.evicted_tokens(parent, tokens)
        sealed = _nearest_listed(cache, parent, tokens, sealed=True)
    exact = _nearest_exact(cache, parent, request, start)
    if loaded := _load_part(cache, request, parent, tokens, ranks, more_than=exact.common):
        exact, tier = loaded
        from_disk += (request.computed - start) * (tier is cache.disk)
    end = min(start + exact.common, usable)
    if exact.source and end > start and not cache.copy_part(request, exact.source, end):
        exact, evicted = _Sibling(), exact.common

    best = max(exact, sealed, key=lambda sibling: (sibling.common, not sibling.ends_there))
    known = start + best.common
    if evicted > best.common:
        stop = "evicted"
    else:
        stop = "whole" if known > usable else "new" if best.ends_there else "parted"
    exact_blocks = sum(1 for _ in takewhile(lambda entry: not entry.is_restored, request.entries))
    restored = request.computed - exact_blocks * BLOCK_SIZE if request.is_restored else 0
    return Reuse(request.computed, from_disk, stop, known, restored, restored_tokens=restored)


def _nearest_listed(cache: PrefixCache, parent: Prefix, tokens: Tokens, sealed: bool) -> _Sibling:
    entry = cache.index.nearest(parent, tokens, sealed)
    return _Sibling.of(entry.tokens, tokens, entry) if entry else _Sibling()


def _longest_whole(cache: PrefixCache, parent: Prefix, tokens: Tokens) -> _Sibling:
    for beginning in _beginnings(tokens, more_than=0):
        if (entry := cache.index.find(parent, beginning)) and not entry.block.sealed:
            return _Sibling.of(beginning, tokens, entry)
    return _Sibling()


def _beginnings(tokens: Tokens, more_than: int) -> Iterator[Tokens]:
    """The longest first."""
    return (tokens[: count * TOKEN_BYTES] for count in range(count_tokens(tokens), more_than, -1))


def _nearest_exact(cache: PrefixCache, parent: Prefix, request: Request, start: int) -> _Sibling:
    """Among the listed blocks, and those that running requests are still filling."""
    tokens = block_tokens(request.tokens, index := start // BLOCK_SIZE)
    if request.client:
        best = _longest_whole(cache, parent, tokens)
    else:
        best = _nearest_listed(cache, parent, tokens, sealed=False)
    for other in cache.requests:
        # Batches are large, and most of their rows fail on the one token that would beat the best so far.
        at = start + best.common
        if (
            other.client == request.client
            and at < other.computed < start + BLOCK_SIZE
            and other.tokens[at : at + 1] == request.tokens[at : at + 1]
        ):
            theirs = _Sibling.of(block_tokens(other.tokens, index, other.computed), tokens, other)
            if theirs.common > best.common and cache.parent_of(other, index) == parent:
                best = theirs
    return best


def _load_full_block(cache: PrefixCache, request: Request, ranks: Ranks) -> _Tier | None:
    """Returns where it came from."""
    index = request.computed // BLOCK_SIZE
    if (parent := cache.parent_of(request, index)) is None:
        return None
    for tier in cache.lower_tiers:
        payload = tier.read(parent, block_tokens(request.tokens, index), cache.is_sealed(index))
        if ranks.agree("reading a block", payload is None) and payload is not None:
            _fill(cache, request, index, payload)
            return tier
    return None


def _restore_compact_blocks(cache: PrefixCache, request: Request, end: int) -> int:
    """The full blocks that come next, before the position `end`. Returns how many tokens the disk gave."""
    first = request.computed // BLOCK_SIZE
    parent, place = cache.parent_of(request, first), request.place_of(first)
    if cache.compact is None or parent is None or place is None:
        return 0
    # All are fetched first, as making room for one may drop the next.
    payloads, on_disk = [], []
    for index in range(first, end // BLOCK_SIZE):
        tokens = block_tokens(request.tokens, index)
        in_memory = cache.compact.read_compact(parent, tokens)
        if not (payload := in_memory or (cache.disk and cache.disk.read_compact(parent, tokens))):
            break
        payloads.append(payload)
        on_disk.append(in_memory is None)
        parent = parent.then(tokens)
    for index, packed in enumerate(cache.compact.codec.decode(payloads, place), first):
        request.is_restored = True
        _fill(cache, request, index, packed)
    return BLOCK_SIZE * sum(on_disk[: request.computed // BLOCK_SIZE - first])


def _fill(cache: PrefixCache, request: Request, index: int, packed: np.ndarray | Tensor) -> None:
    end = (index + 1) * BLOCK_SIZE
    cache.reserve(request, end)
    cache.storage.unpack(request.blocks[index], BLOCK_SIZE, packed)
    cache.advance(request, end)


def _load_part(
    cache: PrefixCache, request: Request, parent: Prefix, tokens: Tokens, ranks: Ranks, more_than: int
) -> tuple[_Sibling, _Tier] | None:
    best = None
    for tier in cache.lower_tiers:
        for theirs in (
            _beginnings(tokens, more_than) if request.client else [tier.nearest(parent, tokens, more_than)]
        ):
            payload = None if theirs is None else tier.read(parent, theirs, sealed=False)
            if ranks.agree("reading a block", (theirs, payload is None)) and theirs and payload is not None:
                best, more_than = (tier, theirs, payload), common_tokens(theirs, tokens)
                break
    if best is None:
        return None
    tier, theirs, payload = best
    cache.reserve(request, request.computed + 1)
    cache.storage.unpack(request.unfinished_block, count_tokens(theirs), payload)
    sibling = _Sibling.of(theirs, tokens)
    # Never the whole block, which another process may just have written: only `advance` lists one.
    request.computed = min(request.computed + min(sibling.common, BLOCK_SIZE - 1), len(request.tokens) - 1)
    return sibling, tier
