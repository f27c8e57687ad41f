"""Proposes drafts to the scheduler, where they pay."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from kvpass.kernels.sampling import top_tokens
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.draft import Draft, VerifiedDraft
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.acceptance import Acceptance
from kvpass.runtime.speculation.common_tokens import CommonTokens
from kvpass.runtime.speculation.controller import INFORMED, Controller
from kvpass.runtime.speculation.draft_tree import DraftTree
from kvpass.runtime.speculation.drafter import Drafter, ExpensiveDrafter, Outcome
from kvpass.runtime.speculation.ledger import Ledger
from kvpass.runtime.speculation.near_misses import NearMisses
from kvpass.runtime.speculation.step_costs import PLAIN_STEPS, StepCosts
from kvpass.runtime.speculation.successors import Successors
from kvpass.runtime.speculation.suffix_index import SuffixIndex
from kvpass.system import forks

MAX_NODES = BLOCK_SIZE  # a tree branches only within a block
# More rows hardly ever all guess right, and their step is bound by arithmetic anyway.
MAX_ROWS = 8
_TOP_TOKENS = 10  # of the likeliest tokens after each node


def default_drafters() -> list[Drafter]:
    return [SuffixIndex(), Successors(), NearMisses(), CommonTokens()]


@dataclass
class DraftHistory:
    """What lasts from call to call."""

    drafters: list[Drafter]
    acceptance: Acceptance = field(default_factory=Acceptance)
    costs: dict[int, StepCosts] = field(default_factory=dict)  # by the rows in a step
    lock: AbstractContextManager[object] = field(default_factory=forks.new_lock)


class Speculator:
    """The `Proposer` of one call, or of one batcher."""

    def __init__(
        self,
        decoder: Decoder,
        history: DraftHistory,
        more_drafters: Sequence[Drafter] = (),
        in_lockstep: bool = True,
    ) -> None:
        self._decoder = decoder
        self._history = history
        self._drafters = [*history.drafters, *more_drafters]
        self._expensive = [drafter for drafter in more_drafters if isinstance(drafter, ExpensiveDrafter)]
        self.reads_hidden = any(drafter.reads_hidden for drafter in self._expensive)
        self._in_lockstep = self._waits_for_all = in_lockstep
        self._last: tuple[Request, int] | None = None  # that was alone in the latest step, and its length
        self._trees: dict[Request, DraftTree] = {}  # each request's latest
        self._read: dict[Request, int] = {}  # how many of its tokens the drafters have seen
        self._drafts: list[Draft] = []  # of the step that is running
        self._start_afresh()

    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        self._drafts = []
        with self._history.lock:
            last = self._outcome(requests)
            for drafter in self._expensive:
                drafter.before_step(last)
        if len(requests) > MAX_ROWS or not self._ledger.should_plan(requests):
            return []
        self._started, history = time.perf_counter(), self._history
        with history.lock:
            if (rows := len(requests)) not in history.costs:
                history.costs[rows] = StepCosts(MAX_NODES // rows, rows)
            trees, self._nodes = [self._new_tree(request) for request in requests], 1
            self._expensive_seconds = 0.0
            if history.costs[rows].steps >= PLAIN_STEPS:
                self._nodes = self._controller.plan(trees, history.costs[rows])
                self._expensive_seconds = self._controller.expensive_seconds
        self._drafts = [tree.draft(self._nodes) for tree in trees]
        self._planned = time.perf_counter()
        return self._drafts

    def observe(self, requests: Sequence[Request], was_alone: bool) -> None:
        if not self._drafts:
            return
        computing = time.perf_counter() - self._planned
        with self._history.lock:
            for request in requests:
                self._show_logits(request, request.verified)
            # Memory may have been too short for the whole drafts.
            if was_alone and [r.verified and r.verified.draft for r in requests] == self._drafts:
                costs, seconds = self._history.costs[len(requests)], time.perf_counter() - self._started
                costs.record(self._nodes, seconds - self._expensive_seconds)
                costs.least_planning = min(costs.least_planning, seconds - computing)
                self._ledger.cost = seconds / costs.plain_seconds

    def leave_lockstep(self) -> None:
        self._in_lockstep = False
        self._start_afresh()

    def finish(self, requests: Sequence[Request]) -> None:
        with self._history.lock:
            try:
                # So that later calls can draw on the ends of these texts too.
                for request in filter(self._read.__contains__, requests):
                    self._catch_up(request)
            finally:
                for request in requests:
                    self._trees.pop(request, None)
                    self._read.pop(request, None)
                self._last = None
                if not self._read:
                    self._start_afresh()  # so that a later request's speed says nothing of these
                for drafter in self._drafters:
                    drafter.finish(requests)

    def _outcome(self, requests: Sequence[Request]) -> Outcome | None:
        last, costs = self._last, self._history.costs.get(1)
        self._last = (requests[0], len(requests[0].tokens)) if len(requests) == 1 else None
        if last and self._last and last[0] is requests[0] and costs and costs.steps > PLAIN_STEPS:
            return Outcome(self._last[1] - last[1], self._ledger.cost or 1.0, costs)
        return None

    def _start_afresh(self) -> None:
        self._controller = Controller(self._drafters, self._history.acceptance, self._in_lockstep)
        self._ledger = Ledger(self._waits_for_all)

    def _new_tree(self, request: Request) -> DraftTree:
        if request not in self._trees and request.logits is not None and len(request.tokens) > 1:
            # The logits that its last token was chosen from.
            root = Draft(request.tokens[-2:-1], [-1])
            self._show_logits(request, VerifiedDraft(root, len(request.tokens) - 2, request.logits))
        confidence, informed = self._catch_up(request)
        deepest = min(request.draft_limit(), self._decoder.positions.end) - len(request.tokens)
        self._trees[request] = DraftTree(request, confidence, deepest, self._decoder.vocabulary, informed)
        return self._trees[request]

    def _catch_up(self, request: Request) -> tuple[float, float]:
        """Learns from the tokens that came since the request's latest tree, and returns its confidences."""
        start, confidence, informed, learn = (
            self._read.get(request, 0),
            1.0,
            1.0,
            self._history.acceptance.learn,
        )
        if tree := self._trees.get(request):
            confidence, informed, came = tree.confidence, tree.informed_confidence, request.tokens[start:]
            for depth, token in enumerate(came):
                if (candidates := tree.candidates.get(path := tuple(came[:depth]))) is None:
                    break
                confidence = learn(candidates, confidence, token, request.scope)
                if path in tree.informed:
                    informed = learn(tree.informed[path], informed, token, (INFORMED, request.scope))
        for drafter in self._drafters:
            drafter.read(request, start)
        self._read[request] = len(request.tokens)
        return confidence, informed

    def _show_logits(self, request: Request, verified: VerifiedDraft | None) -> None:
        if verified:
            expected = top_tokens(verified.logits, _TOP_TOKENS)
            for drafter in self._drafters:
                drafter.observe(request, verified, expected)
