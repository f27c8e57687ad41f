"""Grows a step's trees for as long as that raises the tokens to expect in a second."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean

from kvpass.runtime.speculation.acceptance import Acceptance
from kvpass.runtime.speculation.drafter import Drafter
from kvpass.runtime.speculation.growing_tree import GrowingTree
from kvpass.runtime.speculation.step_costs import StepCosts

# A node pays a part of its cost back in later steps, through what the drafters learn from its logits.
_SHARE_OF_COST = 0.8


@dataclass
class _Record:
    """What asking a dear drafter has lately cost and brought."""

    seconds: float = 0.0
    chance: float = 0.7  # of the likeliest child, with its clues

    def note(self, seconds: float, chance: float) -> None:
        # Catching up with a long prompt happens once.
        self.seconds += (
            0.2 * (min(seconds, 2 * self.seconds) - self.seconds) if self.seconds else seconds / 50
        )
        self.chance += 0.05 * (chance - self.chance)


class Controller:
    """Rows in lockstep take a token each in turn, so a step is saved only where all guess right."""

    def __init__(self, drafters: Sequence[Drafter], acceptance: Acceptance, in_lockstep: bool = True) -> None:
        # From each row's chance of a token, the tokens that a row can expect.
        self._joint: Callable[[Iterable[float]], float] = math.prod if in_lockstep else fmean
        self._cheap = [drafter for drafter in drafters if not drafter.is_dear]
        self._dear = {drafter: _Record() for drafter in drafters if drafter.is_dear}
        self._acceptance = acceptance
        self.dear_seconds = 0.0  # in the latest `plan`
        # Running means for a step: the tokens that it brings each row, and its cost as a factor.
        self._tokens, self._cost = 1.0, 1.0

    def plan(self, trees: Sequence[GrowingTree], costs: StepCosts) -> int:
        """Returns how many nodes of each tree to verify. With 1 nothing is drafted."""
        factors = costs.factors()
        factors[2:] = [factors[1] + _SHARE_OF_COST * (factor - factors[1]) for factor in factors[2:]]
        # The time that a step takes would have brought tokens at this rate in other steps.
        rate = max(self._tokens / self._cost, 1 / factors[1])
        self.dear_seconds = 0.0
        best, best_profit, expected, gain = (1, 1.0), 1 - rate * factors[1], 1.0, 1.0
        grown = list(trees)
        for nodes in range(2, len(factors)):
            # Each node is less likely than the last, so this is the most that more of them could bring.
            hopes = (expected + gain * k - rate * f for k, f in enumerate(factors[nodes:], 1))
            if max(hopes) <= best_profit:
                break
            node_cost = min((f - factors[nodes - 1]) / k for k, f in enumerate(factors[nodes:], 1))
            self._expand([tree for tree in grown if tree.can_deepen], rate * node_cost, rate / costs.pace)
            if not (grown := [tree for tree in trees if tree.grow()]):
                break
            total = sum(map(self._joint, zip_longest(*(tree.reach for tree in trees), fillvalue=0.0)))
            gain, expected = total - expected, total
            if (profit := expected - rate * factors[nodes]) > best_profit:
                best, best_profit = (nodes, expected), profit
        self._tokens += 0.1 * (best[1] - self._tokens)
        self._cost += 0.1 * (factors[best[0]] + self.dear_seconds / costs.pace - self._cost)
        return best[0]

    def _expand(self, trees: list[GrowingTree], tokens_a_node: float, tokens_a_second: float) -> None:
        """Offers each tree's newest node its children. The prices say what a node and a second cost."""
        for tree in trees:
            tree.clues[tree.paths[-1]] = []
        for drafter in self._cheap:
            self._ask(drafter, trees)
        chances = self._chances(trees)
        for drafter, record in self._dear.items():
            # It follows one path, and only from the root.
            if trees and all(tree.paths[-1][:-1] == (tree.dear_path or ()) for tree in trees):
                reach = self._joint(tree.chances[-1] for tree in trees)
                known = self._joint(max(children.values(), default=0) for children in chances)
                gain = reach * self._joint([record.chance] * len(trees)) - max(reach * known, tokens_a_node)
                if gain > tokens_a_second * record.seconds:
                    chances = self._ask_dear(drafter, record, trees)
                elif not trees[0].paths[-1]:
                    record.chance += 0.005 * (1 - record.chance)  # so that it gets another try some time
        for tree, children in zip(trees, chances, strict=True):
            tree.offer(children)

    def _ask(self, drafter: Drafter, trees: list[GrowingTree]) -> None:
        answers = drafter.clues([tree.request for tree in trees], [tree.paths[-1] for tree in trees])
        for tree, clues in zip(trees, answers, strict=True):
            tree.clues[tree.paths[-1]] += clues

    def _ask_dear(
        self, drafter: Drafter, record: _Record, trees: list[GrowingTree]
    ) -> list[dict[int, float]]:
        start = time.perf_counter()
        self._ask(drafter, trees)
        seconds, chances = time.perf_counter() - start, self._chances(trees)
        self.dear_seconds += seconds
        # The runners-up count for half: they need nodes of their own, and are not followed.
        likely = (max(c.values(), default=0) / 2 + sum(c.values()) / 2 for c in chances)
        record.note(seconds, sum(likely) / len(trees))
        for tree in trees:
            tree.dear_path = tree.paths[-1]
        return chances

    def _chances(self, trees: list[GrowingTree]) -> list[dict[int, float]]:
        return [
            self._acceptance.chances(tree.clues[tree.paths[-1]], tree.trust, tree.request.scope)
            for tree in trees
        ]
