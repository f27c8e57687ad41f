from collections import Counter
from collections.abc import Sequence

from kvpass.runtime.request import Request
from kvpass.runtime.speculation.drafter import MAX_SCOPES, Candidate, Drafter, Path, Source

_SOURCE = Source("a common token", 0.55)
_OFFERED, _MAX_TOKENS = 4, 256
# Of a prompt only the end counts, as replies are what is guessed at.
_RECENT = 32


class CommonTokens(Drafter):
    """The commonest tokens lately, for where the others know nothing and a node costs next to nothing."""

    def __init__(self) -> None:
        self._by_scope: dict[int, tuple[Counter[int], list[Candidate]]] = {}

    def read(self, request: Request, start: int) -> None:
        counts, _ = self._by_scope.pop(hash(request.scope), (Counter(), []))
        counts.update(request.tokens[max(start, len(request.tokens) - _RECENT) :])
        if len(counts) > _MAX_TOKENS:
            counts = Counter({token: (n + 1) // 2 for token, n in counts.most_common(_MAX_TOKENS // 2)})
        total = counts.total() + _RECENT
        candidates = [Candidate(token, _SOURCE, n / total) for token, n in counts.most_common(_OFFERED)]
        self._by_scope[hash(request.scope)] = counts, candidates
        if len(self._by_scope) > MAX_SCOPES:
            del self._by_scope[next(iter(self._by_scope))]

    def candidates(self, requests: Sequence[Request], paths: Sequence[Path]) -> list[list[Candidate]]:
        return [
            # A word seldom follows itself.
            [
                candidate
                for candidate in self._by_scope.get(hash(r.scope), (None, ()))[1]
                if candidate.token != (path or r.tokens)[-1]
            ]
            for r, path in zip(requests, paths, strict=True)
        ]
