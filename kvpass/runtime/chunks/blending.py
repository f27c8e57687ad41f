"""Computes a prompt from borrowed KV, and from the few tokens that have to be computed for it."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from kvpass.kernels.step import BLOCK_SIZE, Step, blocks_for
from kvpass.runtime.cache.budget import Shortage
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.sources import Match
from kvpass.runtime.chunks import repair
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.request import Request
from kvpass.runtime.rotation import rotations_of

# Finding what to repair costs about as much as computing this many tokens exactly.
LEAST_BORROWED = 128
# So many of the prompt's own last tokens, at least, are computed again once the rest is repaired.
_LEAST_REDONE = 64


class Blender:
    """Raises Unsupported for a model whose keys cannot be moved. Its caller holds the engine's lock."""

    def __init__(self, decoder: Decoder, share: float) -> None:
        self._decoder = decoder
        self._share = share
        self._rotations = rotations_of(decoder.plan)

    def blend(self, cache: PrefixCache, request: Request) -> None:
        """Takes the request up to its last token, if enough of it is known, and memory has room."""
        assert cache.sources is not None
        end = len(request.tokens) - 1
        matches = cache.sources.matches(request.salt, request.tokens[:end], request.computed)
        runs = [match.positions for match in matches]
        if sum(map(len, runs)) < LEAST_BORROWED:
            return
        lent = [match.source.entries[: blocks_for(match.positions.stop + match.shift)] for match in matches]
        for entries in lent:
            cache.hold(entries)
        try:
            cache.reserve(request, end + repair.REPLY_QUERIES)
            cache.open_up_to(request, end + repair.REPLY_QUERIES)
        except Shortage:
            pass
        else:
            cache.mark_approximate(request, runs)
            for match in matches:
                self._copy(request, match)
            cache.count_approximate(request, self._repair(request, runs, end))
            cache.advance(request, end)
        for entries in lent:
            cache.index.release(entries)
        cache.trim(request)

    def _copy(self, request: Request, match: Match) -> None:
        storage, run = self._decoder.kv, match.positions
        first, blocks = run.start + match.shift, request.tables(run.stop)[0]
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

    def _repair(self, request: Request, runs: Sequence[range], end: int) -> int:
        """Computes the request's own tokens, and returns how many borrowed ones it has computed again."""
        is_borrowed = np.zeros(end, bool)
        for run in runs:
            is_borrowed[run.start : run.stop] = True
        own = np.flatnonzero(~is_borrowed)[request.computed :]
        interest = functools.cache(functools.partial(self._interest, request, own))
        chosen = repair.choose(runs, self._share, interest)
        if interest.cache_info().currsize:
            own = own[own > runs[0].start][-max(_LEAST_REDONE, len(chosen)) :]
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
            logits, queries = decoder.watch(_step(request, tokens, positions, wants_last=True), layers)
            steps.append(queries)
            tokens.append(int(logits[0, : decoder.vocabulary].argmax()))
            positions = [len(tokens) - 1]

        end = len(tokens) - 1
        exact, sealed = request.tables(end)
        weights = torch.tensor([repair.PROMPT_WEIGHT] * (length - 1 - asking) + [1.0] * len(steps))
        interest = torch.zeros(end, device=decoder.kv.device)
        for layer, *parts in zip(layers, *steps, strict=True):
            joined = parts[0]._replace(rotated=torch.cat([part.rotated for part in parts]))
            keys = decoder.kv.read(layer, exact, sealed[: request.first_open], end)[0]
            interest += repair.interest_of(joined, keys, weights)
        with decoder.ranks.computing("what the reply reads"):
            return decoder.ranks.summed(interest).cpu().numpy()

    def _compute(self, request: Request, positions: np.ndarray, end: int) -> np.ndarray:
        """Returns them, with those before `end` that it had to add."""
        if request.open_blocks:
            # The step that has a block's last token seals it.
            last = np.arange(request.computed // BLOCK_SIZE * BLOCK_SIZE + BLOCK_SIZE - 1, end, BLOCK_SIZE)
            positions = np.union1d(positions, last)
        most = request.chunk or self._decoder.step_tokens
        for part in np.array_split(positions, -(-len(positions) // most)) if len(positions) else ():
            self._decoder(_step(request, request.tokens, part.tolist()))
        return positions


def _step(request: Request, tokens: list[int], positions: list[int], wants_last: bool = False) -> Step:
    exact, sealed = request.tables(positions[-1] + 1)
    ids, wanted = [tokens[position] for position in positions], [len(positions) - 1] * wants_last
    return Step(ids, positions, [len(ids)], [exact], wanted, [sealed], is_long=request.is_long)
