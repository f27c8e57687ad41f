"""Runs a call's requests on the engine, with drafts where they pay."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.draft import Draft, Verified
from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.acceptance import Acceptance
from kvpass.runtime.speculation.common_tokens import CommonTokens
from kvpass.runtime.speculation.controller import Controller
from kvpass.runtime.speculation.drafter import Drafter
from kvpass.runtime.speculation.growing_tree import GrowingTree
from kvpass.runtime.speculation.likeliest import likeliest
from kvpass.runtime.speculation.near_misses import NearMisses
from kvpass.runtime.speculation.step_costs import PLAIN_STEPS, StepCosts
from kvpass.runtime.speculation.successors import Successors
from kvpass.runtime.speculation.suffix_index import SuffixIndex
from kvpass.system import forks
from kvpass.system.debug import OpTimes

MOST_NODES = BLOCK_SIZE  # a tree branches only within a block
# More rows hardly ever all guess right, and their step is bound by arithmetic anyway.
MOST_ROWS = 8
# Planning costs time too. After _PATIENCE steps that saved none, only one in _REST is planned.
_PATIENCE, _REST = 12, 6
_STUDIED = 10  # of the likeliest tokens after each node


def drafters_without_a_model() -> list[Drafter]:
    return [SuffixIndex(), Successors(), NearMisses(), CommonTokens()]


@dataclass
class Experience:
    """What lasts from call to call."""

    drafters: list[Drafter]
    acceptance: Acceptance = field(default_factory=Acceptance)
    costs: dict[int, StepCosts] = field(default_factory=dict)  # by the rows in a step
    lock: AbstractContextManager[object] = field(default_factory=forks.new_lock)


class Speculator:
    """Serves one call, or one batcher. `run` does what the engine's does, often without a step."""

    def __init__(
        self,
        engine: Engine,
        experience: Experience,
        more_drafters: Sequence[Drafter] = (),
        in_lockstep: bool = True,
    ) -> None:
        self._engine = engine
        self._experience = experience
        self._drafters = [*experience.drafters, *more_drafters]
        self._in_lockstep = in_lockstep
        self._trees: dict[Request, GrowingTree] = {}  # each request's latest
        self._read: dict[Request, int] = {}  # how many of its tokens the drafters have seen
        self._start_afresh()

    def follow(self, requests: Sequence[Request]) -> bool:
        if has_followed := self._engine.follow(requests):
            self._steps_in_vain = 0
        return has_followed

    def run(self, requests: Sequence[Request], times: OpTimes | None = None) -> int:
        if self.follow(requests):
            return 0
        self._steps_in_vain += 1
        if len(requests) > MOST_ROWS or (self._steps_in_vain > _PATIENCE and self._steps_in_vain % _REST):
            return self._engine.run(requests, times)

        start, experience = time.perf_counter(), self._experience
        with experience.lock:
            if (rows := len(requests)) not in experience.costs:
                experience.costs[rows] = StepCosts(MOST_NODES // rows)
            costs = experience.costs[rows]
            trees = [self._new_tree(request) for request in requests]
            is_timed = costs.steps >= PLAIN_STEPS
            nodes = self._controller.plan(trees, costs) if is_timed else 1
        drafts = {tree.request: tree.draft(nodes) for tree in trees}
        steps = self._engine.run(requests, times, drafts)
        with experience.lock:
            for request in requests:
                self._study(request, request.verified)
            # Another thread's step may have taken these along, or memory may have been too short for them.
            if steps == 1 and all(_was_verified(*pair) for pair in drafts.items()):
                costs.record(nodes, time.perf_counter() - start - self._controller.dear_seconds * is_timed)
        return steps

    def finish(self, requests: Sequence[Request]) -> None:
        """Lets go of requests that have ended, or are paused."""
        try:
            # So that later calls can draw on the ends of these texts too.
            with self._experience.lock:
                for request in filter(self._read.__contains__, requests):
                    self._catch_up(request)
        finally:
            for request in requests:
                self._trees.pop(request, None)
                self._read.pop(request, None)
            if not self._read:
                self._start_afresh()  # so that a later request's pace says nothing of these
            for drafter in self._drafters:
                drafter.finish(requests)

    def __enter__(self) -> None:
        """However the block ends, the requests that it ran are finished."""

    def __exit__(self, *_: object) -> None:
        self.finish(list(self._read))

    def _start_afresh(self) -> None:
        self._controller = Controller(self._drafters, self._experience.acceptance, self._in_lockstep)
        self._steps_in_vain = 0

    def _new_tree(self, request: Request) -> GrowingTree:
        if request not in self._trees and request.logits is not None:
            # The logits that its last token was chosen from.
            root = Draft(request.tokens[-2:-1], [-1])
            self._study(request, Verified(root, len(request.tokens) - 2, request.logits[None]))
        trust = self._catch_up(request)
        deepest = min(request.longest, self._engine.decoder.positions.end) - len(request.tokens)
        if request.switch and request.switch.position >= len(request.tokens):
            deepest = min(deepest, request.switch.position - len(request.tokens))
        self._trees[request] = GrowingTree(request, trust, deepest, self._engine.decoder.vocabulary)
        return self._trees[request]

    def _catch_up(self, request: Request) -> float:
        """Learns from the tokens that came since the request's latest tree, and returns its trust."""
        start, trust = self._read.get(request, 0), 1.0
        if tree := self._trees.get(request):
            trust, came = tree.trust, request.tokens[start:]
            for depth, token in enumerate(came):
                if not (clues := tree.clues.get(tuple(came[:depth]))):
                    break
                trust = self._experience.acceptance.learn(clues, trust, token, request.scope)
        for drafter in self._drafters:
            drafter.read(request, start)
        self._read[request] = len(request.tokens)
        return trust

    def _study(self, request: Request, verified: Verified | None) -> None:
        if verified:
            expected = likeliest(verified.logits, _STUDIED)
            for drafter in self._drafters:
                drafter.study(request, verified, expected)


def _was_verified(request: Request, draft: Draft) -> bool:
    return (verified := request.verified) is not None and verified.draft is draft
