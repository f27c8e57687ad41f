"""Turns clues into chances, by how such clues have turned out."""

import math
from collections import defaultdict
from collections.abc import Sequence

from kvpass.runtime.cache.prefix import Salt
from kvpass.runtime.speculation.drafter import MOST_SCOPES, Clue, Kind

_RATE_OF_KINDS, _RATE_OF_TRUST = 0.08, 0.15
_LEAST, _MOST = 0.01, 100.0


class Acceptance:
    """A token's odds are the sum of its clues' weighted strengths, against 1 for none being right.

    A scope's weights last from call to call. `trust` scales them all for one request, which may be sampled at
    a high temperature, say. Both climb the gradient of the likelihood of the tokens that really came.
    """

    def __init__(self) -> None:
        self._by_scope: dict[Salt, dict[Kind, float]] = {}

    def chances(self, clues: Sequence[Clue], trust: float, scope: Salt = None) -> dict[int, float]:
        weights = self._by_scope.get(scope, {})
        odds: defaultdict[int, float] = defaultdict(float)
        for token, kind, strength in clues:
            odds[token] += weights.get(kind, kind.first_weight) * strength
        total = 1 / trust + sum(odds.values())
        return {token: share / total for token, share in odds.items()}

    def learn(self, clues: Sequence[Clue], trust: float, came: int, scope: Salt = None) -> float:
        """Returns the request's new trust."""
        weights = self._by_scope[scope] = self._by_scope.pop(scope, {})
        if len(self._by_scope) > MOST_SCOPES:
            del self._by_scope[next(iter(self._by_scope))]
        odds = [weights.get(kind, kind.first_weight) * strength for _, kind, strength in clues]
        total = 1 / trust + sum(odds)
        right = sum(share for clue, share in zip(clues, odds, strict=True) if clue.token == came)
        slopes = [
            (share / right if clue.token == came and right else 0) - share / total
            for clue, share in zip(clues, odds, strict=True)
        ]
        for (_, kind, _), slope in zip(clues, slopes, strict=True):
            weights[kind] = _moved(weights.get(kind, kind.first_weight), _RATE_OF_KINDS * slope)
        return _moved(trust, _RATE_OF_TRUST * sum(slopes))


def _moved(value: float, change: float) -> float:
    return min(max(value * math.exp(change), _LEAST), _MOST)
