"""Turns candidates into probabilities, by how such candidates have turned out."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from kvpass.runtime.speculation.drafter import MAX_SCOPES, Candidate, Source

_RATE_OF_SOURCES, _RATE_OF_CONFIDENCE = 0.08, 0.15
_LEAST, _MOST = 0.01, 100.0
_FIRST_LIKELIEST = 0.8


class Acceptance:
    """A token's odds are the sum of its candidates' weighted strengths, against 1 for none being right.

    A scope's weights last from call to call. `confidence` scales them all for one request, which may be
    sampled at a high temperature, say. Both climb the gradient of the likelihood of the tokens that came.
    """

    def __init__(self) -> None:
        self._by_scope: dict[Hashable, dict[Source, float]] = {}
        self._likeliest: dict[type, float] = {}

    def likeliest(self, drafter: type) -> float:
        """The usual probability of a node's likeliest child, where such an expensive drafter has run."""
        return self._likeliest.get(drafter, _FIRST_LIKELIEST)

    def note_likeliest(self, drafter: type, probability: float, rate: float) -> None:
        self._likeliest[drafter] = (1 - rate) * self.likeliest(drafter) + rate * probability

    def probabilities(
        self, candidates: Sequence[Candidate], confidence: float, scope: Hashable = None
    ) -> dict[int, float]:
        weights = self._by_scope.get(scope, {})
        odds: defaultdict[int, float] = defaultdict(float)
        for token, source, strength in candidates:
            odds[token] += weights.get(source, source.first_weight) * strength
        total = 1 / confidence + sum(odds.values())
        return {token: share / total for token, share in odds.items()}

    def learn(
        self, candidates: Sequence[Candidate], confidence: float, came: int, scope: Hashable = None
    ) -> float:
        """Returns the request's new confidence."""
        weights = self._by_scope[scope] = self._by_scope.pop(scope, {})
        if len(self._by_scope) > 2 * MAX_SCOPES:
            del self._by_scope[next(iter(self._by_scope))]
        odds = [weights.get(source, source.first_weight) * strength for _, source, strength in candidates]
        total = 1 / confidence + sum(odds)
        right = sum(
            share for candidate, share in zip(candidates, odds, strict=True) if candidate.token == came
        )
        slopes = [
            (share / right if candidate.token == came and right else 0) - share / total
            for candidate, share in zip(candidates, odds, strict=True)
        ]
        for (_, source, _), slope in zip(candidates, slopes, strict=True):
            weights[source] = _moved(weights.get(source, source.first_weight), _RATE_OF_SOURCES * slope)
        return _moved(confidence, _RATE_OF_CONFIDENCE * sum(slopes))


def _moved(value: float, change: float) -> float:
    return min(max(value * math.exp(change), _LEAST), _MOST)
