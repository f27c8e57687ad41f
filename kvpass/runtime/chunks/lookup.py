"""Gives a prompt, after its exact prefix, the work that computes it from borrowed KV."""

import dataclasses
import functools
import itertools
import weakref
from contextlib import ExitStack, suppress
from itertools import islice

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.budget import Shortage
from kvpass.runtime.cache.index import BlockKey
from kvpass.runtime.cache.lookup import MAX_NEIGHBOURS, Lookup
from kvpass.runtime.cache.prefix import Salt, count_tokens
from kvpass.runtime.cache.prefix_cache import Approximate, PrefixCache, SequenceState, place_of
from kvpass.runtime.cache.reuse import Reuse
from kvpass.runtime.chunks.moving import Mover
from kvpass.runtime.chunks.passes import SteppedWork, Work
from kvpass.runtime.chunks.repair import Repair, Working
from kvpass.runtime.chunks.sources import Match, Sources
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.overlay import NO_OVERLAY
from kvpass.runtime.request import Request

# Finding what to repair costs about as much as computing this many tokens exactly.
MIN_BORROWED = 128
_MOVED_TOGETHER = 512  # tokens
# In tokens computed: to move one token, to fetch a block from a tier, and to list one that is on disk.
_MOVE_COST, _FETCH_COST, _LIST_COST = 1 / 10, 8, 1 / 4


class ChunkLookup(Lookup):
    """Without a `share`, each repair sets its own. Raises Unsupported if keys cannot be moved."""

    def __init__(self, cache: PrefixCache, decoder: Decoder, share: float | None) -> None:
        super().__init__(cache)
        self._decoder, self._share = decoder, share
        self._mover = Mover(own := weakref.proxy(self), decoder)
        self._sources = Sources(cache.index, lambda key: any(tier.has(key) for tier in own.tiers))
        self._listed: set[Salt] = set()  # whose texts in the tiers are among the sources
        self._marks = itertools.count()
        cache.on_release = functools.partial(_lend, self._sources)

    def forget(self) -> None:
        self._sources.clear()
        self._listed.clear()

    def _find(self, request: Request) -> Reuse:
        if request.reuse or not request.allows_chunks:
            return super()._find(request)
        # No look-up finds approximate KV, so rows with one prompt take it from each other.
        for other, state in islice(reversed(self.cache.sequences.items()), MAX_NEIGHBOURS):
            is_same = (other.tokens, other.salt, other.pending) == (request.tokens, request.salt, 1)
            if state.approximate and other.reuse and is_same and self.cache.fork(other, request):
                return dataclasses.replace(other.reuse, disk_tokens=0)
        reuse = super()._find(request)
        # It begins at once, so that it has chosen its sources before room for the prompt evicts any.
        if request.pending > MIN_BORROWED and next(work := self._work(request), None) is not None:
            request.prefill = SteppedWork(request, work)
        return reuse

    def _work(self, request: Request) -> Work:
        """Takes the request up to its last token, or else leaves it as it was."""
        cache, end = self.cache, len(request.tokens) - 1
        yield from self._list_stored_texts(request)
        matches = self._sources.matches(request.salt, request.tokens[:end], request.computed)
        if sum(len(match.positions) for match in matches) < MIN_BORROWED or not self._reserve(
            request, matches
        ):
            return
        yield 0
        runs, from_disk = yield from self._move(request, matches)
        if (borrowed := sum(map(len, runs))) >= MIN_BORROWED:
            recomputed = yield from Repair(self._decoder, cache, request, runs).work(self._share)
            if recomputed is not None:
                # The mark has a length that no tokens have.
                mark = next(self._marks).to_bytes(9, "little")
                cache.sequences[request].approximate = Approximate(runs, mark)
                cache.advance(request, end)
                self._count(request, borrowed, from_disk, recomputed)
        cache.trim(request)

    def _list_stored_texts(self, request: Request) -> Work:
        """Those that earlier processes have left under the request's salt."""
        if request.salt in self._listed:
            return
        root, has_any = self._root(request), False
        for text in (text for tier in self.tiers for text in tier.texts(root)):
            keys, parent, has_any = [], root, True
            for index, tokens in enumerate(text):
                sealed = count_tokens(tokens) == BLOCK_SIZE and self.cache.is_sealed(index)
                keys.append(BlockKey(parent, tokens, sealed, place_of(request, index)))
                parent = parent.then(tokens)
            self._sources.add(request.salt, keys)
            yield _LIST_COST * len(keys)
        if has_any:  # so that salts which come only once leave nothing here
            self._listed.add(request.salt)

    def _reserve(self, request: Request, matches: list[Match]) -> bool:
        """Room for the whole prompt, unless it does not fit beside its sources."""
        with ExitStack() as held:
            for lent in map(self._mover.entries_of, matches):
                for parent, entry in zip([None, *lent], lent, strict=False):
                    entry.count_use(parent)
                held.enter_context(self.cache.holding(lent))
            with suppress(Shortage):
                self.cache.allocate(request, len(request.tokens))
                return True
        return False

    def _move(self, request: Request, matches: list[Match]) -> Working[tuple[list[range], int]]:
        """Returns the runs that it has filled, and how many of their tokens came from the disk.

        Nothing holds a source between steps. What is evicted meanwhile is computed like new text.
        """
        runs, from_disk = list[range](), 0
        for match in matches:
            run = match.positions[:0]
            for start in match.positions[::_MOVED_TOGETHER]:
                piece = range(start, min(start + _MOVED_TOGETHER, match.positions.stop))
                if (hits := self._mover.move(request, match._replace(positions=piece))) is None:
                    break
                run = range(run.start, piece.stop)
                from_disk += min(len(piece), BLOCK_SIZE * sum(hit.is_from_disk for hit in hits))
                yield _MOVE_COST * len(piece) + _FETCH_COST * len(hits)
            runs += [run] if run else []
        return runs, from_disk

    def _count(self, request: Request, borrowed: int, from_disk: int, recomputed: int) -> None:
        reuse = request.reuse
        assert reuse is not None
        request.reuse = dataclasses.replace(
            reuse,
            tokens=reuse.tokens + borrowed,
            disk_tokens=reuse.disk_tokens + from_disk,
            approximate_tokens=reuse.approximate_tokens + borrowed,
            recomputed_tokens=recomputed,
        )
        self.totals.update(reused_tokens=borrowed, disk_tokens=from_disk, approximate_tokens=borrowed)


def _lend(sources: Sources, request: Request, state: SequenceState) -> None:
    if not request.client and request.overlay is NO_OVERLAY:
        keys = [BlockKey(entry.parent, entry.tokens, entry.sealed, entry.place) for entry in state.entries]
        sources.add(request.salt, keys, state.approximate.runs if state.approximate else (), request.computed)
