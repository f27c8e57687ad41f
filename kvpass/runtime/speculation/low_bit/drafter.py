"""Runs the copy on a request's own blocks. The step that verifies a draft overwrites what it left there."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor

from kvpass.kernels.step import CARRIED, NOWHERE, Step, Visit
from kvpass.runtime.cache.budget import Shortage
from kvpass.runtime.cache.pool import NULL_BLOCK
from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.drafter import Candidate, ExpensiveDrafter, Outcome, Path
from kvpass.runtime.speculation.low_bit.copy_decoder import MAX_ROWS, CopyDecoder
from kvpass.runtime.speculation.low_bit.upkeep import Upkeep
from kvpass.runtime.speculation.model_candidates import Foresight, likeliest
from kvpass.runtime.speculation.step_costs import PLAIN_STEPS, StepCosts
from kvpass.system.prefixes import common_length

_RECENT = 256  # tokens, by which the head's size is chosen
# What a token that the head lacks costs, against the same share of a step's bytes.
_PRICE_OF_A_MISS = 4.0
# With each step a run seems this much quicker, or one that was held up would be the last to be timed.
_HOPE = 0.99


@dataclass
class _Round:
    """What is known since a request's latest token."""

    foresight: Foresight | None
    computed: Path = ()  # whose KV is in place. It begins with the request's last token.
    answers: dict[Path, list[Candidate] | Tensor] = field(default_factory=dict)  # or the logits to draw from


class LowBitDrafter(ExpensiveDrafter):
    most_guesses = 3

    def __init__(self, engine: Engine, upkeep: Upkeep) -> None:
        self._engine, self._upkeep, self._cache = engine, upkeep, engine.lookup.cache
        self._rounds: dict[Request, _Round] = {}
        self._copy: CopyDecoder | None = None
        self._head_size = 0
        # The null block keeps one state of the recurrent layers: after these tokens of this round.
        self._state_after: tuple[_Round | None, Path] = None, ()

    def before_step(self, last: Outcome | None) -> None:
        self._rounds, self._head_size = {}, 0
        self._copy = self._upkeep.step(self._engine, last)
        for costs in self._copy.costs.values() if self._copy else ():
            costs.base_seconds *= _HOPE

    def finish(self, requests: Sequence[Request]) -> None:
        self._rounds, self._copy = {}, None

    def seconds_for(self, requests: Sequence[Request], paths: Sequence[Path]) -> float:
        if self._copy is None:
            return math.inf
        rows = max(len(self._missing(request, path)) for request, path in zip(requests, paths, strict=True))
        costs = self._costs(self._copy, requests)
        if not rows or costs.steps < PLAIN_STEPS:
            return 0.0 if rows <= 1 else math.inf
        return costs.seconds(rows) if rows <= MAX_ROWS else math.inf

    def run(self, requests: Sequence[Request], paths: Sequence[Path]) -> None:
        copy, started = self._copy, time.perf_counter()
        assert copy is not None
        step, asked = Step([], [], [], [], []), {}
        for request, path in zip(requests, paths, strict=True):
            if (missing := self._missing(request, path)) and self._has_room(request, path):
                asked[request] = path, missing
                self._add_rows(step, request, path, missing)
        if not asked:
            return
        for group in self._cache.paged:
            for request in asked:
                group.add_to(step, request, range(0))
        if not self._head_size:
            self._head_size = self._best_head_size(copy, requests)
        self._engine.decoder.positions.reserve(max(step.table_rows) + 1)

        is_first = not copy.has_run(self._head_size)
        logits, row = copy(step, self._head_size), 0
        for request, (path, missing) in asked.items():
            own = self._rounds[request]
            own.computed, paths = (request.tokens[-1], *path), [path[:depth] for depth in missing]
            rows = logits[row : (row := row + len(missing))]
            if own.foresight is None:
                own.answers |= zip(paths, likeliest(rows), strict=True)
            else:  # a draw takes longer, and most guesses are never asked about
                own.answers |= zip(
                    paths, F.pad(rows, (0, copy.width - rows.shape[1]), value=-math.inf), strict=True
                )
        if not is_first:
            self._costs(copy, requests).record(max(step.lengths), time.perf_counter() - started)
        self._upkeep.note_use()

    def candidates(self, requests: Sequence[Request], paths: Sequence[Path]) -> list[list[Candidate]]:
        return [self._candidates(self._round(r), path) for r, path in zip(requests, paths, strict=True)]

    def _candidates(self, own: _Round, path: Path) -> list[Candidate]:
        if isinstance(answer := own.answers.get(path, []), list):
            return answer
        return own.foresight.candidates(answer, len(path)) if own.foresight else []

    def _round(self, request: Request) -> _Round:
        if request not in self._rounds:
            self._rounds[request] = _Round(Foresight.of(request))
        return self._rounds[request]

    def _missing(self, request: Request, path: Path) -> range:
        """The depths of the nodes that a step has to compute for it, from the root's 0 on."""
        own, tokens = self._round(request), (request.tokens[-1], *path)
        if path in own.answers:
            return range(0)
        known = own.computed
        if self._cache.recurrent:
            holder, known = self._state_after
            known = known if holder is own and known == tokens[: len(known)] else ()
        return range(common_length(known, tokens[:-1]), len(tokens))

    def _has_room(self, request: Request, path: Path) -> bool:
        try:
            self._cache.allocate(request, len(request.tokens) + len(path), evicts=False)
        except Shortage:
            return False
        return True

    def _add_rows(self, step: Step, request: Request, path: Path, depths: range) -> None:
        tokens, rows = (request.tokens[-1], *path), range(len(step.wanted), len(step.wanted) + len(depths))
        positions = [len(request.tokens) - 1 + depth for depth in depths]
        step.token_ids += tokens[depths.start :]
        step.positions += positions
        step.table_rows += request.table_rows(positions)
        step.lengths.append(len(rows))
        step.wanted += rows
        step.logs += [NOWHERE] * len(rows)
        if recurrent := self._cache.recurrent:
            # Only the first row is sure to be no guess. Several requests begin at their roots each time.
            load, store = NULL_BLOCK if depths.start else recurrent.block_of(request), NOWHERE
            if len(self._rounds) == 1:
                store, self._state_after = NULL_BLOCK, (self._rounds[request], tokens[: depths.start + 1])
            step.visits.append([Visit(rows[0], load, store), *(Visit(row, CARRIED) for row in rows[1:])])

    @staticmethod
    def _costs(copy: CopyDecoder, requests: Sequence[Request]) -> StepCosts:
        if len(requests) not in copy.costs:
            copy.costs[len(requests)] = StepCosts(MAX_ROWS)
        return copy.costs[len(requests)]

    @staticmethod
    def _best_head_size(copy: CopyDecoder, requests: Sequence[Request]) -> int:
        """Only a text's own tokens decide, so a step of several takes the whole head."""
        if len(requests) > 1:
            return copy.width
        recent = requests[0].tokens[-_RECENT:]

        def cost(size: int) -> float:
            misses = sum(token >= size for token in recent) + (size < copy.width)
            return copy.head_sizes[size] * (1 + _PRICE_OF_A_MISS * misses / len(recent))

        return min(copy.head_sizes, key=cost)
