"""Shares texts out among ranks, so that each has as much to compute and little is computed twice."""

import heapq
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from kvpass.system.prefixes import common_length

# What a reply is taken to cost, and the shortest common beginning that is worth keeping, in characters.
_REPLY, _WORTH_SHARING = 128, 16
# Texts that could stay together are split only if the slowest rank then needs this share of its time.
_WORTH_SPLITTING = 0.8


def partition(texts: Sequence[str], ranks: int) -> list[list[int]]:
    """Each rank's indices, in an order in which texts that begin alike follow one another."""
    order = sorted(range(len(texts)), key=texts.__getitem__)
    tree = _PrefixTree([texts[index] for index in order])
    groups = tree.groups(max_cost=tree.cost([range(len(texts))]) / ranks) if texts else []
    shares = tree.assign(groups, ranks)
    for _ in range(ranks):
        slowest = max(shares, key=tree.cost)
        if not (divisible := [group for group in slowest if len(group) > 1]):
            break
        largest = max(divisible, key=lambda group: tree.cost([group]))
        groups = [*(group for group in groups if group != largest), *tree.halves(largest)]
        finer = tree.assign(groups, ranks)
        if max(map(tree.cost, finer)) <= _WORTH_SPLITTING * max(map(tree.cost, shares)):
            shares = finer
        else:
            break
    return [[order[place] for group in share for place in group] for share in shares]


class _PrefixTree:
    """Over sorted texts, in which those with a common beginning are a range."""

    def __init__(self, texts: list[str]) -> None:
        # With the text before.
        self._common = np.array([0, *(common_length(*pair) for pair in pairwise(texts))][: len(texts)], int)
        self._sums = np.cumsum([0, *(np.array(list(map(len, texts)), int) + _REPLY - self._common)])
        self._of_all = self._shared(range(len(texts))) if len(texts) > 1 else 0

    def cost(self, groups: Sequence[range]) -> int:
        """For one rank, given in order."""
        total = sum(self._sums[g.stop] - self._sums[g.start] + self._common[g.start] for g in groups if g)
        return int(total - sum(self._shared(range(a.stop - 1, b.start + 1)) for a, b in pairwise(groups)))

    def groups(self, max_cost: float) -> list[range]:
        found, waiting = [], [range(len(self._common))]
        while waiting:
            group = waiting.pop()
            is_close = len(group) > 1 and self._shared(group) >= self._of_all + _WORTH_SHARING
            if len(group) == 1 or (is_close and self.cost([group]) <= max_cost):
                found.append(group)
            else:
                waiting += self.halves(group)
        return found

    def halves(self, group: range) -> list[range]:
        """Split where least is shared, and as near the middle as that allows."""
        first = group.start + 1
        cuts = first + np.flatnonzero(self._common[first : group.stop] == self._shared(group))
        cut = int(cuts[np.abs(2 * cuts - group.start - group.stop).argmin()])
        return [range(group.start, cut), range(cut, group.stop)]

    def assign(self, groups: list[range], ranks: int) -> list[list[range]]:
        """The largest first, each to the rank that has least."""
        shares: list[list[range]] = [[] for _ in range(ranks)]
        loads = [(0, rank) for rank in range(ranks)]
        for group in sorted(groups, key=lambda group: (-self.cost([group]), group.start)):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + self.cost([group]) - self._of_all, rank))
            shares[rank].append(group)
        return [sorted(share, key=lambda group: group.start) for share in shares]

    def _shared(self, group: range) -> int:
        return int(self._common[group.start + 1 : group.stop].min())
