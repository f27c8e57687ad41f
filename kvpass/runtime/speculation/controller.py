"""Grows a step's trees for as long as that raises the tokens to expect in a second."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean

from kvpass.runtime.speculation.acceptance import Acceptance
from kvpass.runtime.speculation.draft_tree import DraftTree
from kvpass.runtime.speculation.drafter import Drafter
from kvpass.runtime.speculation.step_costs import StepCosts

# A node pays a part of its cost back in later steps, through what the drafters learn from its logits.
_SHARE_OF_COST = 0.8


@dataclass
class _DrafterCost:
    """What asking an expensive drafter has lately cost and brought."""

    seconds: float = 0.0
    probability: float = 0.7  # of the likeliest child, with its candidates

    def note(self, seconds: float, probability: float) -> None:
        # Catching up with a long prompt happens once.
        self.seconds += (
            0.2 * (min(seconds, 2 * self.seconds) - self.seconds) if self.seconds else seconds / 50
        )
        self.probability += 0.05 * (probability - self.probability)


class Controller:
    """Rows in lockstep take a token each in turn, so a step is saved only where all guess right."""

    def __init__(self, drafters: Sequence[Drafter], acceptance: Acceptance, in_lockstep: bool = True) -> None:
        # From each row's probability of a token, the tokens that a row can expect.
        self._joint: Callable[[Iterable[float]], float] = math.prod if in_lockstep else fmean
        self._cheap = [drafter for drafter in drafters if not drafter.is_expensive]
        self._expensive = {drafter: _DrafterCost() for drafter in drafters if drafter.is_expensive}
        self._acceptance = acceptance
        self.expensive_seconds = 0.0  # in the latest `plan`
        # Running means for a step: the tokens that it brings each row, and its cost as a factor.
        self._tokens, self._cost = 1.0, 1.0

    def plan(self, trees: Sequence[DraftTree], costs: StepCosts) -> int:
        """Returns how many nodes of each tree to verify. With 1 nothing is drafted."""
        factors = costs.factors()
        factors[2:] = [factors[1] + _SHARE_OF_COST * (factor - factors[1]) for factor in factors[2:]]
        # The time that a step takes would have brought tokens at this rate in other steps.
        rate = max(self._tokens / self._cost, 1 / factors[1])
        self.expensive_seconds = 0.0
        best, best_profit, expected, gain = (1, 1.0), 1 - rate * factors[1], 1.0, 1.0
        grown = list(trees)
        for nodes in range(2, len(factors)):
            # Each node is less likely than the last, so this is the most that more of them could bring.
            hopes = (expected + gain * k - rate * f for k, f in enumerate(factors[nodes:], 1))
            if max(hopes) <= best_profit:
                break
            node_cost = min((f - factors[nodes - 1]) / k for k, f in enumerate(factors[nodes:], 1))
            self._expand(
                [tree for tree in grown if tree.can_deepen], rate * node_cost, rate / costs.base_seconds
            )
            if not (grown := [tree for tree in trees if tree.grow()]):
                break
            total = sum(map(self._joint, zip_longest(*(tree.reach for tree in trees), fillvalue=0.0)))
            gain, expected = total - expected, total
            if (profit := expected - rate * factors[nodes]) > best_profit:
                best, best_profit = (nodes, expected), profit
        self._tokens += 0.1 * (best[1] - self._tokens)
        self._cost += 0.1 * (factors[best[0]] + self.expensive_seconds / costs.base_seconds - self._cost)
        return best[0]

    def _expand(self, trees: list[DraftTree], tokens_a_node: float, tokens_a_second: float) -> None:
        """Offers each tree's newest node its children. The prices say what a node and a second cost."""
        for tree in trees:
            tree.candidates[tree.paths[-1]] = []
        for drafter in self._cheap:
            self._ask(drafter, trees)
        probabilities = self._probabilities(trees)
        for drafter, record in self._expensive.items():
            # It follows one path, and only from the root.
            if trees and all(tree.paths[-1][:-1] == (tree.expensive_path or ()) for tree in trees):
                reach = self._joint(tree.probabilities[-1] for tree in trees)
                known = self._joint(max(children.values(), default=0) for children in probabilities)
                gain = reach * self._joint([record.probability] * len(trees)) - max(
                    reach * known, tokens_a_node
                )
                if gain > tokens_a_second * record.seconds:
                    probabilities = self._ask_expensive(drafter, record, trees)
                elif not trees[0].paths[-1]:
                    record.probability += 0.005 * (
                        1 - record.probability
                    )  # so that it gets another try some time
        for tree, children in zip(trees, probabilities, strict=True):
            tree.offer(children)

    def _ask(self, drafter: Drafter, trees: list[DraftTree]) -> None:
        answers = drafter.candidates([tree.request for tree in trees], [tree.paths[-1] for tree in trees])
        for tree, candidates in zip(trees, answers, strict=True):
            tree.candidates[tree.paths[-1]] += candidates

    def _ask_expensive(
        self, drafter: Drafter, record: _DrafterCost, trees: list[DraftTree]
    ) -> list[dict[int, float]]:
        start = time.perf_counter()
        self._ask(drafter, trees)
        seconds, probabilities = time.perf_counter() - start, self._probabilities(trees)
        self.expensive_seconds += seconds
        # The runners-up count for half: they need nodes of their own, and are not followed.
        likely = (max(c.values(), default=0) / 2 + sum(c.values()) / 2 for c in probabilities)
        record.note(seconds, sum(likely) / len(trees))
        for tree in trees:
            tree.expensive_path = tree.paths[-1]
        return probabilities

    def _probabilities(self, trees: list[DraftTree]) -> list[dict[int, float]]:
        return [
            self._acceptance.probabilities(
                tree.candidates[tree.paths[-1]], tree.confidence, tree.request.scope
            )
            for tree in trees
        ]
