"""Computes a stretch of a prompt from borrowed KV, and the few tokens that have to be computed for it."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvpass.kernels.step import BLOCK_SIZE, Step, blocks_for
from kvpass.runtime.cache.budget import Shortage
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.sources import Match
from kvpass.runtime.chunks import repair
from kvpass.runtime.chunks.rotation import rotations_of
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.request import Request

# Borrowed tokens are copied and probed, so even with no repair a stretch has an end.
_LEAST_COST = 1 / 16


class Blender:
    """Raises Unsupported for a model whose keys cannot be moved. Its caller holds the engine's lock."""

    def __init__(self, decoder: Decoder, share: float) -> None:
        self._decoder = decoder
        self._share = share
        self._rotations = rotations_of(decoder.plan)

    def blend(self, cache: PrefixCache, request: Request) -> bool:
        """Takes the request on by about a step's work. False if no known text is ahead, or has room."""
        assert cache.sources is not None
        # The last token is always computed, for its logits.
        matches = cache.sources.matches(request.salt, request.tokens[:-1], request.computed)
        if not matches:
            return False
        lent = [match.source.entries[: blocks_for(match.end + match.shift)] for match in matches]
        for entries in lent:
            cache.hold(entries)
        try:
            cache.reserve(request, matches[-1].end)
            end = self._end_of_stretch(request, matches, cache.budget.spare_blocks)
            cache.open_up_to(request, end)
            self._compute(cache, request, [match for match in matches if match.start < end], end)
        except Shortage:
            return False  # its sources have to make room for it
        finally:
            for entries in lent:
                cache.index.release(entries)
        return True

    def _end_of_stretch(self, request: Request, matches: Sequence[Match], spare_blocks: int) -> int:
        costs = np.ones(matches[-1].end)
        for match in matches:
            costs[match.start : match.end] = max(self._share, _LEAST_COST)
        most = request.chunk or self._decoder.step_tokens
        end = request.computed + int((costs[request.computed :].cumsum() <= most).sum())
        return min(end, request.open_limit(spare_blocks) or end)

    def _compute(self, cache: PrefixCache, request: Request, matches: Sequence[Match], end: int) -> None:
        start, tables = request.computed, request.tables(end)
        runs = [range(max(match.start, start), min(match.end, end)) for match in matches]
        is_computed = np.arange(end) >= start
        for run in runs:
            is_computed[run.start : run.stop] = False
        if runs:
            cache.mark_approximate(request, runs[0].start)
            for match, run in zip(matches, runs, strict=True):
                self._copy(request, match, run, tables[0])
            deviations = functools.partial(self._deviations, request, runs, end, tables)
            is_computed[repair.choose(runs, [match.start for match in matches], self._share, deviations)] = (
                True
            )
        if request.open_blocks:
            # The step that has a block's last token seals it.
            is_computed[start + -(start + 1) % BLOCK_SIZE :: BLOCK_SIZE] = True
        if positions := np.flatnonzero(is_computed).tolist():
            self._decoder(_step(request, positions, tables))

        request.borrowed += runs
        recomputed = sum(int(is_computed[run.start : run.stop].sum()) for run in runs)
        cache.count_approximate(request, sum(map(len, runs)), recomputed)
        cache.advance(request, end)

    def _copy(self, request: Request, match: Match, run: range, blocks: list[int]) -> None:
        storage, first = self._decoder.kv, run.start + match.shift
        # `read` takes the first block that it is given to be exact, so it gets one more.
        lead = max(0, first // BLOCK_SIZE - 1)
        theirs = [entry.block for entry in match.source.entries[lead : blocks_for(first + len(run))]]
        exact, sealed = ([b.number * (b.sealed == kind) for b in theirs] for kind in (False, True))
        wanted = slice(first - lead * BLOCK_SIZE, first - lead * BLOCK_SIZE + len(run))
        sealed, length = sealed[: len(theirs) - (not theirs[-1].sealed)], len(theirs) * BLOCK_SIZE

        table = self._decoder.positions.rows(max(first + len(run), run.stop), request.is_long)
        rows = table[first : first + len(run)], table[run.start : run.stop]
        turns = {
            rotation: rotation.between(*rows) for rotation in set(self._rotations) if rotation and match.shift
        }
        for layer, rotation in enumerate(self._rotations):
            keys, values = (part[:, wanted] for part in storage.read(layer, exact, sealed, length))
            storage.write(
                layer, blocks, run.start, turns[rotation](keys) if rotation in turns else keys, values
            )

    def _deviations(
        self, request: Request, runs: Sequence[range], end: int, tables: tuple[list[int], list[int]]
    ) -> np.ndarray:
        """How far each borrowed token's values are off in an early layer, up to which all are computed."""
        decoder, start = self._decoder, request.computed
        lead = start // BLOCK_SIZE * BLOCK_SIZE

        def values() -> Tensor:
            blocks = tables[0][lead // BLOCK_SIZE :]
            stored = decoder.kv.read(decoder.probed_layer, blocks, [], end - lead)[1].float()
            return torch.cat([stored[:, run.start - lead : run.stop - lead] for run in runs], 1)

        borrowed = values()
        for first in range(start, end, decoder.step_tokens):
            positions = list(range(first, min(first + decoder.step_tokens, end)))
            decoder.probe(_step(request, positions, tables))
        with decoder.ranks.computing("deviations"):
            return decoder.ranks.summed((values() - borrowed).square().sum((0, 2))).cpu().numpy()


def _step(request: Request, positions: list[int], tables: tuple[list[int], list[int]]) -> Step:
    exact, sealed = tables
    ids = [request.tokens[position] for position in positions]
    return Step(ids, positions, [len(ids)], [exact], [], [sealed], is_long=request.is_long)
