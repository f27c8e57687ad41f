from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from kvpass.kernels.sampling import TopTokens
from kvpass.runtime.draft import VerifiedDraft
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.drafter import Candidate, Drafter, Path, Source

_VERIFIED = Source("what the model has already said after this very text", 20.0)
_RUNNER_UP = Source("a runner-up for the last token", 0.2)
_AFTER_A_GUESS = Source("the successor of a wrong guess", 0.3)
_AFTER_A_RUNNER_UP = Source("the successor of a wrong guess that was a runner-up", 0.5)
_UNSAID = Source("a runner-up of late", 0.1)
_FADING, _MAX_UNSAID, _OFFERED = 0.9, 32, 4


@dataclass
class _Step:
    verified: VerifiedDraft
    expected: list[TopTokens]  # after each node
    unsaid: Counter[int] = field(default_factory=Counter)
    anywhere: list[Candidate] = field(default_factory=list)


class NearMisses(Drafter):
    """What the latest step says about the next, though its draft was wrong.

    A word that nearly came often comes next, and what would have followed it often follows its rival too.
    """

    def __init__(self) -> None:
        self._latest: WeakKeyDictionary[Request, _Step] = WeakKeyDictionary()

    def observe(self, request: Request, verified: VerifiedDraft, expected: list[TopTokens]) -> None:
        before = self._latest.get(request)
        self._latest[request] = _Step(verified, expected, before.unsaid if before else Counter())

    def read(self, request: Request, start: int) -> None:
        if step := self._latest.get(request):
            path = step.verified.path
            fading = _FADING ** len(path)
            step.unsaid = Counter(
                {t: probability * fading for t, probability in step.unsaid.most_common(_MAX_UNSAID)}
            )
            for node in path:
                step.unsaid.update(dict(list(step.expected[node].items())[1:]))
            step.anywhere = [
                Candidate(t, _UNSAID, probability) for t, probability in step.unsaid.most_common(_OFFERED)
            ]

    def candidates(self, requests: Sequence[Request], paths: Sequence[Path]) -> list[list[Candidate]]:
        return [self._candidates(request, path) for request, path in zip(requests, paths, strict=True)]

    def _candidates(self, request: Request, path: Path) -> list[Candidate]:
        if (step := self._latest.get(request)) is None:
            return []
        draft, node = step.verified.draft, step.verified.path[-1]
        beyond = [*request.tokens[step.verified.start + len(step.verified.path) :], *path]
        # In a batch a row may have been right, and stopped by another that was not.
        while beyond and (child := draft.child(node, beyond[0])) is not None:
            node, beyond = child, beyond[1:]
        if not beyond:
            return [
                Candidate(token, _VERIFIED, probability**3)
                for token, probability in step.expected[node].items()
            ]
        candidates = step.anywhere + (_after_a_miss(step, node, beyond[0]) if len(beyond) == 1 else [])
        return [candidate for candidate in candidates if candidate.token != beyond[-1]]


def _after_a_miss(step: _Step, node: int, came: int) -> list[Candidate]:
    draft, alternatives = step.verified.draft, step.expected[node]
    best = max(alternatives.values(), default=1)
    candidates = [
        Candidate(token, _RUNNER_UP, p / (1.02 - alternatives.get(came, 0)))
        for token, p in alternatives.items()
    ]
    guesses = [child for child, parent in enumerate(draft.parents) if parent == node]
    for guess in guesses:
        closeness = (alternatives.get(draft.tokens[guess], 0) / best) ** 0.3
        for token, probability in list(step.expected[guess].items())[:_OFFERED]:
            candidates.append(Candidate(token, _AFTER_A_GUESS, probability / len(guesses)))
            if closeness:
                candidates.append(Candidate(token, _AFTER_A_RUNNER_UP, probability * closeness))
    return candidates
