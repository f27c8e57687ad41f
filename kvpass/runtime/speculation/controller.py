"""Grows a step's trees for as long as that raises the tokens to expect in a second."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from operator import itemgetter
from statistics import fmean

from kvpass.runtime.speculation.acceptance import Acceptance
from kvpass.runtime.speculation.draft_tree import DraftTree
from kvpass.runtime.speculation.drafter import Candidate, Drafter, ExpensiveDrafter, Path
from kvpass.runtime.speculation.step_costs import StepCosts

# A node pays a part of its cost back in later steps, through what the drafters learn from its logits.
_SHARE_OF_COST = 0.8
# A right token brings the guesses after it too. An expensive drafter's run adds about so many nodes.
_WORTH_OF_A_TOKEN, _NODES_OF_A_RUN = 1.5, 3
INFORMED = "informed"  # with a scope, it names the weights for nodes that have such candidates


class Controller:
    """Rows in lockstep take a token each in turn, so a step is saved only where all guess right."""

    def __init__(self, drafters: Sequence[Drafter], acceptance: Acceptance, in_lockstep: bool = True) -> None:
        # From each row's probability of a token, the tokens that a row can expect.
        self._joint: Callable[[Iterable[float]], float] = math.prod if in_lockstep else fmean
        self._cheap = [drafter for drafter in drafters if not isinstance(drafter, ExpensiveDrafter)]
        self._expensive = [drafter for drafter in drafters if isinstance(drafter, ExpensiveDrafter)]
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
            # No child is likelier than its parent.
            worth = rate * node_cost if len(trees) == 1 else 0.0
            parents = [tree for tree in grown if tree.can_deepen and tree.probabilities[-1] > worth]
            self._expand(parents, rate * node_cost, rate / costs.base_seconds)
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
        paths, requests = [tree.paths[-1] for tree in trees], [tree.request for tree in trees]
        probabilities = self._guesses(trees, paths)
        # The quickest goes first, and its answers are then the guesses that the others have to beat.
        drafters = self._expensive if trees else []
        if len(drafters) > 1:
            drafters = sorted(drafters, key=lambda drafter: drafter.seconds_for(requests, paths))
        for drafter in drafters:
            started = time.perf_counter()
            if (ahead := self._worth_running(drafter, trees, tokens_a_node, tokens_a_second)) is not None:
                drafter.run(requests, ahead)
                probabilities = self._informed(drafter, trees, drafter.candidates(requests, paths))
                self.expensive_seconds += time.perf_counter() - started
        for tree, children in zip(trees, probabilities, strict=True):
            tree.offer(children)

    def _guesses(self, trees: list[DraftTree], paths: list[Path]) -> list[dict[int, float]]:
        """What the cheap drafters expect after a path in each tree."""
        if new := {tree: path for tree, path in zip(trees, paths, strict=True) if path not in tree.guesses}:
            requests = [tree.request for tree in new]
            answers = [drafter.candidates(requests, list(new.values())) for drafter in self._cheap]
            for row, (tree, path) in enumerate(new.items()):
                own = tree.candidates[path] = [candidate for answer in answers for candidate in answer[row]]
                tree.guesses[path] = self._acceptance.probabilities(own, tree.confidence, tree.request.scope)
        return [tree.guesses[path] for tree, path in zip(trees, paths, strict=True)]

    def _worth_running(
        self, drafter: ExpensiveDrafter, trees: list[DraftTree], tokens_a_node: float, tokens_a_second: float
    ) -> list[Path] | None:
        """The newest nodes' paths, each with the guesses after it that are worth taking along."""
        paths, requests = [tree.paths[-1] for tree in trees], [tree.request for tree in trees]
        if (seconds := drafter.seconds_for(requests, paths)) in (0, math.inf):
            return None if seconds else paths
        right = self._joint([self._acceptance.likeliest(type(drafter))] * len(trees))
        reach = self._joint(tree.probabilities[-1] for tree in trees)
        best, best_profit, gain = None, _NODES_OF_A_RUN * tokens_a_node, 0.0
        has_hope = _WORTH_OF_A_TOKEN * reach * right - tokens_a_second * seconds > best_profit
        for guessed in range(has_hope * (drafter.most_guesses + 1)):
            guesses = [
                max(own.items(), key=itemgetter(1), default=(-1, 0.0)) for own in self._guesses(trees, paths)
            ]
            known = self._joint(probability for _, probability in guesses)
            gain += _WORTH_OF_A_TOKEN * max(0.0, reach * right - max(reach * known, tokens_a_node))
            if (profit := gain - tokens_a_second * seconds) > best_profit:
                best, best_profit = paths, profit
            pairs = zip(trees, paths, guesses, strict=True)
            fits = all(
                len(path) + 1 < tree.deepest and 0 <= t < tree.vocabulary for tree, path, (t, _) in pairs
            )
            # Where the cheap drafters are as good, it waits for a node where they are not.
            if guessed == drafter.most_guesses or not (fits and gain):
                break
            paths, reach = [(*path, t) for path, (t, _) in zip(paths, guesses, strict=True)], reach * known
            before, seconds = seconds, drafter.seconds_for(requests, paths)
            if _WORTH_OF_A_TOKEN * reach * right <= tokens_a_second * (seconds - before):
                break
        if best is None and not trees[0].paths[-1]:
            self._acceptance.note_likeliest(type(drafter), 1.0, 0.002)  # so that it gets another try
        return best

    def _informed(
        self, drafter: ExpensiveDrafter, trees: list[DraftTree], answers: list[list[Candidate]]
    ) -> list[dict[int, float]]:
        """These nodes have weights of their own, as the cheap drafters count for less beside a model."""
        probabilities = []
        for tree, candidates in zip(trees, answers, strict=True):
            path, scope = tree.paths[-1], (INFORMED, tree.request.scope)
            own = tree.informed[path] = tree.informed.get(path, tree.candidates[path]) + candidates
            tree.guesses[path] = self._acceptance.probabilities(own, tree.informed_confidence, scope)
            probabilities.append(tree.guesses[path])
        # The runners-up count for half: they need nodes of their own, and are seldom followed.
        likely = fmean(max(own.values(), default=0) / 2 + sum(own.values()) / 2 for own in probabilities)
        self._acceptance.note_likeliest(type(drafter), likely, 0.03)
        return probabilities
