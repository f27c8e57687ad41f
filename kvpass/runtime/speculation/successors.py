from collections.abc import Sequence

import numpy as np

from kvpass.kernels.sampling import TopTokens
from kvpass.runtime.draft import VerifiedDraft
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.drafter import Candidate, Drafter, Path, Source, context_of

_SOURCES = {1: Source("a token's successor", 1.1), 2: Source("a pair's successor", 1.5)}
_KEPT = 6
_ENTRIES = 1 << 15


class Successors(Drafter):
    """What the model expected after a token, or a pair, when it last met it, be it in a rejected draft.

    This is Token Recycling (Luo et al., 2024), in a hash table of fixed size.
    """

    def __init__(self) -> None:
        self._keys = np.zeros(_ENTRIES, np.int64).data
        self._tokens = np.zeros(_ENTRIES * _KEPT, np.int32).data
        self._probabilities = np.zeros(_ENTRIES * _KEPT, np.float32).data

    def observe(self, request: Request, verified: VerifiedDraft, expected: list[TopTokens]) -> None:
        tokens, parents = verified.draft.tokens, verified.draft.parents
        for node, after in enumerate(expected):
            before = (
                [tokens[parents[node]]]
                if node
                else request.tokens[max(0, verified.start - 1) : verified.start]
            )
            for context in {(tokens[node],), (*before, tokens[node])}:
                self._add(hash((request.scope, context)), after)

    def candidates(self, requests: Sequence[Request], paths: Sequence[Path]) -> list[list[Candidate]]:
        return [
            [
                Candidate(token, source, probability)
                for length, source in _SOURCES.items()
                for token, probability in self._find(
                    hash((request.scope, context_of(request, path, length)))
                ).items()
            ]
            for request, path in zip(requests, paths, strict=True)
        ]

    def _find(self, key: int) -> TopTokens:
        if self._keys[key % _ENTRIES] != key:
            return {}
        places = range(key % _ENTRIES * _KEPT, (key % _ENTRIES + 1) * _KEPT)
        return {self._tokens[i]: self._probabilities[i] for i in places if self._probabilities[i]}

    def _add(self, key: int, expected: TopTokens) -> None:
        """The old and the new count half each."""
        if old := self._find(key):
            expected = {token: (old.get(token, 0) + expected.get(token, 0)) / 2 for token in old | expected}
        ranked = sorted(expected.items(), key=lambda pair: -pair[1]) + [(0, 0.0)] * _KEPT
        self._keys[key % _ENTRIES] = key
        for i, (token, probability) in enumerate(ranked[:_KEPT], key % _ENTRIES * _KEPT):
            self._tokens[i], self._probabilities[i] = token, probability  # type: ignore[call-overload]
