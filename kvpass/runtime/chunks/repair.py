"""Computes a prompt's own tokens, and those of the borrowed ones that its question reads."""

from collections.abc import Generator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.chunks import selection
from kvpass.runtime.chunks.passes import Pass
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.queries import Queries
from kvpass.runtime.request import Request

Result = TypeVar("Result")
Working = Generator[Pass | float, None, Result]

# The question is taken to be the prompt's own last tokens, within these bounds.
_MIN_QUERIES, _MAX_QUERIES = 16, 64
# Shares of the layers. Earlier ones read mostly by distance, and their KV is hardly off.
_WATCHED_LAYERS, _SAMPLED_LAYERS = (5 / 16, 7 / 8), (0.45, 0.55, 0.65, 0.75)
# A repair of more saves too little to give up a cold run's KV, which later prompts can reuse exactly.
_MAX_SHARE = 0.7
# So many of the prompt's own last tokens, at least, are computed again once the rest is repaired.
_MIN_REDONE = 64
_QUERY_COST = 1 / 8  # in tokens: of one query's attention weights in one layer


class Repair:
    """Of a request whose blocks hold borrowed KV at the `runs`."""

    def __init__(self, decoder: Decoder, cache: PrefixCache, request: Request, runs: Sequence[range]) -> None:
        self._decoder, self._cache, self._request, self._runs = decoder, cache, request, runs
        self._end = end = len(request.tokens) - 1
        self._borrowed = np.sort(selection.by_depth(runs))
        self._own = np.setdiff1d(np.arange(request.computed, end), self._borrowed)
        asking = np.clip(end + 1 - runs[-1].stop, _MIN_QUERIES, _MAX_QUERIES)
        self._question = np.arange(end + 1 - asking, end + 1)
        self._is_computed = np.zeros(end + 1, bool)
        self._layers = len(decoder.plan.layers)

    def work(self, share: float | None) -> Working[int | None]:
        """Returns how many borrowed tokens it has computed again, or None if all had better be."""
        borrowed, seams = self._borrowed, selection.seams_of(self._runs)
        # Blocks' last tokens, which quantised KV has to compute anyway.
        samples = np.setdiff1d(borrowed[borrowed % BLOCK_SIZE == BLOCK_SIZE - 1], seams)
        needed = np.isin(borrowed, np.concatenate([seams, samples, self._question])).sum()
        if share is not None and not needed < round(share * len(borrowed)) < len(borrowed):
            yield from self._compute(
                self._own, selection.by_depth(self._runs)[: round(share * len(borrowed))]
            )
            return self._repaired

        before = self._values_at(samples)
        worth = yield from self._look(self._own, seams, samples)
        errors = self._errors(before, self._values_at(samples))
        deviation = selection.deviation_of(self._runs, len(worth), samples, errors)
        if share is None:
            share = selection.share_for(deviation[borrowed])
            if share > _MAX_SHARE:
                return None

        worth *= deviation
        chosen = selection.best(worth, self._stale, round(share * len(borrowed)) - self._repaired)
        # So far these have read only stale KV, and answers depend on no tokens more than on the seams.
        again = seams, samples[worth[samples] > worth[chosen].min(initial=np.inf)], self._question[:-1]
        own = self._own[self._own > borrowed[0]][-max(_MIN_REDONE, len(chosen)) :]
        yield from self._compute(chosen, own, *again)
        return self._repaired

    @property
    def _stale(self) -> np.ndarray:
        return self._borrowed[~self._is_computed[self._borrowed]]

    @property
    def _repaired(self) -> int:
        return len(self._borrowed) - len(self._stale)

    def _compute(self, *parts: np.ndarray, layers: range = range(0)) -> Working[Pass]:
        positions = np.unique(np.concatenate(parts))
        if self._cache.storage.is_quantised:
            # The step that has a block's last token seals it. The first pass has to seal them all.
            changed = positions if self._is_computed.any() else np.arange(self._request.computed, self._end)
            last = changed // BLOCK_SIZE * BLOCK_SIZE + BLOCK_SIZE - 1
            positions = np.union1d(positions, last[last < self._end])
        self._is_computed[positions] = True
        own = Pass(positions.tolist(), len(self._question) if layers else 0, layers)
        if own.positions:
            yield own
        return own

    def _look(self, *parts: np.ndarray) -> Working[np.ndarray]:
        """Computes these and the question. Returns what each position's repair is worth to that."""
        first, last = _WATCHED_LAYERS
        layers = range(int(first * self._layers), int(np.ceil(last * self._layers)))
        own = yield from self._compute(*parts, self._question, layers=layers)
        storage, length = self._decoder.kv, self._end + 1
        interest = torch.zeros(length, device=storage.device)
        for layer, queries in own.queries():
            kv = storage.read(layer, self._cache.tables_of(self._request), length)
            interest += interest_of(queries, queries.keys_among(*kv))
            yield _QUERY_COST * len(self._question)
        of_all = self._decoder.over_all_heads(interest).cpu().numpy()
        return selection.worth_of(of_all * np.isin(np.arange(length), self._borrowed))

    def _values_at(self, positions: np.ndarray) -> list[Tensor]:
        tables = self._cache.tables_of(self._request)
        layers = sorted({int(share * self._layers) for share in _SAMPLED_LAYERS})
        return [self._decoder.kv.read(layer, tables, self._end)[1][:, positions].float() for layer in layers]

    def _errors(self, before: list[Tensor], after: list[Tensor]) -> np.ndarray:
        """For each token, the square of its relative error, averaged over the layers."""
        pairs = [
            torch.stack([x.square().sum((0, 2)) for x in (new - old, new)])
            for old, new in zip(before, after, strict=True)
        ]
        errors, sizes = self._decoder.over_all_heads(torch.stack(pairs, 1)).cpu()
        return (errors / sizes.clamp(min=torch.finfo(sizes.dtype).tiny)).mean(0).numpy()


def interest_of(queries: Queries, keys: Tensor) -> Tensor:  # keys: [kv_heads, length, size]
    """One layer's, in each position, from the queries of the last ones.

    Shares of attention are squared, so that a head which picks out a few tokens outweighs many that skim all.
    """
    return queries.shares_of(keys).square_().sum((0, 1, 2))
