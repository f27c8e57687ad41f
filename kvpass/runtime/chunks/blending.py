"""Computes a prompt from borrowed KV, and from the few tokens that have to be computed for it."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import islice

import numpy as np
import torch

from kvpass.kernels.step import BLOCK_SIZE, Step, blocks_for
from kvpass.runtime.cache.budget import Shortage
from kvpass.runtime.cache.lookup import MAX_NEIGHBOURS, Lookup
from kvpass.runtime.cache.prefix_cache import Approximate, PrefixCache, SequenceState
from kvpass.runtime.cache.reuse import Reuse
from kvpass.runtime.cache.storage import BlockTable
from kvpass.runtime.chunks import repair
from kvpass.runtime.chunks.sources import Match, Sources
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.overlay import NO_OVERLAY
from kvpass.runtime.request import Request
from kvpass.runtime.rotation import rotations_of

# Finding what to repair costs about as much as computing this many tokens exactly.
MIN_BORROWED = 128
# So many of the prompt's own last tokens, at least, are computed again once the rest is repaired.
_MIN_REDONE = 64


class ChunkLookup(Lookup):
    """Borrows after a prompt's exact prefix. Raises Unsupported for a model whose keys cannot be moved."""

    def __init__(self, cache: PrefixCache, decoder: Decoder, share: float) -> None:
        super().__init__(cache)
        self._decoder, self._share = decoder, share
        self._rotations = rotations_of(decoder.plan)
        self._sources = Sources(cache.index)
        self._marks = itertools.count()
        cache.on_release = functools.partial(_lend, self._sources)

    def forget(self) -> None:
        self._sources.clear()

    def _find(self, request: Request) -> Reuse:
        if request.reuse or not request.allows_chunks:
            return super()._find(request)
        # No look-up finds approximate KV, so rows with one prompt take it from each other.
        for other, state in islice(reversed(self.cache.sequences.items()), MAX_NEIGHBOURS):
            is_same = (other.tokens, other.salt, other.pending) == (request.tokens, request.salt, 1)
            if state.approximate and other.reuse and is_same and self.cache.fork(other, request):
                return dataclasses.replace(other.reuse, disk_tokens=0)
        reuse = super()._find(request)
        borrowed, recomputed = self._blend(request)
        return dataclasses.replace(
            reuse,
            tokens=reuse.tokens + borrowed,
            approximate_tokens=reuse.approximate_tokens + borrowed,
            recomputed_tokens=recomputed,
        )

    def _blend(self, request: Request) -> tuple[int, int]:
        """Takes the request up to its last token, if enough of it is known, and memory has room.

        Returns how many tokens it has borrowed, and how many of those it has computed again.
        """
        cache, end, counts = self.cache, len(request.tokens) - 1, (0, 0)
        matches = self._sources.matches(request.salt, request.tokens[:end], request.computed)
        runs = [match.positions for match in matches]
        if sum(map(len, runs)) < MIN_BORROWED:
            return counts
        with ExitStack() as held:
            for match in matches:
                lent = match.source.entries[: blocks_for(match.positions.stop + match.shift)]
                for parent, entry in zip([None, *lent], lent, strict=False):
                    entry.count_use(parent)
                held.enter_context(cache.holding(lent))
            with suppress(Shortage):
                cache.allocate(request, end + repair.REPLY_QUERIES)
                # The mark has a length that no tokens have.
                cache.sequences[request].approximate = Approximate(
                    runs, next(self._marks).to_bytes(9, "little")
                )
                for match in matches:
                    self._copy(request, match)
                counts = sum(map(len, runs)), self._repair(request, runs, end)
                cache.advance(request, end)
        cache.trim(request)
        return counts

    def _copy(self, request: Request, match: Match) -> None:
        storage, run = self._decoder.kv, match.positions
        first, tables = run.start + match.shift, self.cache.tables_of(request)
        # `read` takes the first block that it is given to be exact, so it gets one more.
        lead = max(0, first // BLOCK_SIZE - 1)
        entries = match.source.entries[lead : blocks_for(first + len(run))]
        theirs = [
            BlockTable(
                *([e.blocks[group] * (e.sealed == sealed) for e in entries] for sealed in (False, True))
            )
            for group in range(len(tables))
        ]
        wanted = slice(first - lead * BLOCK_SIZE, first - lead * BLOCK_SIZE + len(run))

        [row] = request.table_rows([0])
        self._decoder.positions.reserve(row + max(first + len(run), run.stop))
        table = self._decoder.positions.rows[row:]
        rows = table[first : first + len(run)], table[run.start : run.stop]
        turns = {
            rotation: rotation.between(*rows) for rotation in set(self._rotations) if rotation and match.shift
        }
        for layer, rotation in enumerate(self._rotations):
            keys, values = (
                part[:, wanted] for part in storage.read(layer, theirs, len(entries) * BLOCK_SIZE)
            )
            storage.write(
                layer, tables, run.start, turns[rotation](keys) if rotation in turns else keys, values
            )

    def _repair(self, request: Request, runs: Sequence[range], end: int) -> int:
        """Computes the request's own tokens, and returns how many borrowed ones it has computed again."""
        is_borrowed = np.zeros(end, bool)
        for run in runs:
            is_borrowed[run.start : run.stop] = True
        own = np.flatnonzero(~is_borrowed)[request.computed :]
        interest = functools.cache(functools.partial(self._interest, request, own))
        chosen = repair.choose(runs, self._share, interest)
        if interest.cache_info().currsize:
            own = own[own > runs[0].start][-max(_MIN_REDONE, len(chosen)) :]
        computed = self._compute(request, np.union1d(chosen, own), end)
        return int(is_borrowed[computed].sum())

    def _interest(self, request: Request, own: np.ndarray) -> np.ndarray:
        """Computes the prompt's own tokens and a guess at the reply, to see what they read."""
        decoder, tokens, length = self._decoder, request.tokens.copy(), len(request.tokens)
        asking = max(request.computed, length - repair.PROMPT_QUERIES)
        self._compute(request, own[own < asking], asking)
        layers = range(int(repair.FIRST_LAYERS_SHARE * len(self._rotations)), len(self._rotations))
        positions, steps = list(range(asking, length)), []
        for _ in range(min(repair.REPLY_QUERIES, decoder.positions.end - length + 1)):
            logits, queries = decoder.watch(self._step(request, tokens, positions, wants_last=True), layers)
            steps.append(queries)
            tokens.append(int(logits[0, : decoder.vocabulary].argmax()))
            positions = [len(tokens) - 1]

        end = len(tokens) - 1
        weights = torch.tensor([repair.PROMPT_WEIGHT] * (length - 1 - asking) + [1.0] * len(steps))
        interest = torch.zeros(end, device=decoder.kv.device)
        for layer, *parts in zip(layers, *steps, strict=True):
            joined = parts[0]._replace(rotated=torch.cat([part.rotated for part in parts]))
            keys = joined.keys_among(*decoder.kv.read(layer, self.cache.tables_of(request), end))
            interest += repair.interest_of(joined, keys, weights)
        return decoder.over_all_heads(interest).cpu().numpy()

    def _compute(self, request: Request, positions: np.ndarray, end: int) -> np.ndarray:
        """Returns them, with those before `end` that it had to add."""
        if self.cache.storage.is_quantised:
            # The step that has a block's last token seals it.
            last = np.arange(request.computed // BLOCK_SIZE * BLOCK_SIZE + BLOCK_SIZE - 1, end, BLOCK_SIZE)
            positions = np.union1d(positions, last)
        most = request.max_step_tokens or self._decoder.step_tokens
        for part in np.array_split(positions, -(-len(positions) // most)) if len(positions) else ():
            self._decoder(self._step(request, request.tokens, part.tolist()))
        return positions

    def _step(
        self, request: Request, tokens: list[int], positions: list[int], wants_last: bool = False
    ) -> Step:
        exact, sealed = map(list, zip(*self.cache.tables_of(request), strict=True))
        ids, wanted = [tokens[position] for position in positions], [len(positions) - 1] * wants_last
        return Step(
            ids, positions, [len(ids)], exact, wanted, sealed, table_rows=request.table_rows(positions)
        )


def _lend(sources: Sources, request: Request, state: SequenceState) -> None:
    if not request.client and request.overlay is NO_OVERLAY:
        borrowed = state.approximate.runs if state.approximate else []
        sources.add(request.salt, state.entries, request.tokens[: request.computed], borrowed)
