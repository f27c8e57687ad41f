from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from kvpass.runtime.draft import Verified
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.drafter import Clue, Drafter, Kind, Path
from kvpass.runtime.speculation.likeliest import Expected

_VERIFIED = Kind("what the model has already said after this very text", 20.0)
_RUNNER_UP = Kind("a runner-up for the last token", 0.2)
_AFTER_A_GUESS = Kind("the successor of a wrong guess", 0.3)
_AFTER_A_RUNNER_UP = Kind("the successor of a wrong guess that was a runner-up", 0.5)
_UNSAID = Kind("a runner-up of late", 0.1)
_FADING, _MOST_UNSAID, _OFFERED = 0.9, 32, 4


@dataclass
class _Step:
    verified: Verified
    expected: list[Expected]  # after each node
    unsaid: Counter[int] = field(default_factory=Counter)
    anywhere: list[Clue] = field(default_factory=list)


class NearMisses(Drafter):
    """What the latest step says about the next, though its draft was wrong.

    A word that nearly came often comes next, and what would have followed it often follows its rival too.
    """

    def __init__(self) -> None:
        self._latest: WeakKeyDictionary[Request, _Step] = WeakKeyDictionary()

    def study(self, request: Request, verified: Verified, expected: list[Expected]) -> None:
        before = self._latest.get(request)
        self._latest[request] = _Step(verified, expected, before.unsaid if before else Counter())

    def read(self, request: Request, start: int) -> None:
        if step := self._latest.get(request):
            path = step.verified.path
            fading = _FADING ** len(path)
            step.unsaid = Counter({t: chance * fading for t, chance in step.unsaid.most_common(_MOST_UNSAID)})
            for node in path:
                step.unsaid.update(dict(list(step.expected[node].items())[1:]))
            step.anywhere = [Clue(t, _UNSAID, chance) for t, chance in step.unsaid.most_common(_OFFERED)]

    def clues(self, requests: Sequence[Request], paths: Sequence[Path]) -> list[list[Clue]]:
        return [self._clues(request, path) for request, path in zip(requests, paths, strict=True)]

    def _clues(self, request: Request, path: Path) -> list[Clue]:
        if (step := self._latest.get(request)) is None:
            return []
        draft, node = step.verified.draft, step.verified.path[-1]
        beyond = [*request.tokens[step.verified.start + len(step.verified.path) :], *path]
        # In a batch a row may have been right, and stopped by another that was not.
        while beyond and (child := draft.child(node, beyond[0])) is not None:
            node, beyond = child, beyond[1:]
        if not beyond:
            return [Clue(token, _VERIFIED, chance**3) for token, chance in step.expected[node].items()]
        clues = step.anywhere + (_after_a_miss(step, node, beyond[0]) if len(beyond) == 1 else [])
        return [clue for clue in clues if clue.token != beyond[-1]]


def _after_a_miss(step: _Step, node: int, came: int) -> list[Clue]:
    draft, rivals = step.verified.draft, step.expected[node]
    best = max(rivals.values(), default=1)
    clues = [Clue(token, _RUNNER_UP, p / (1.02 - rivals.get(came, 0))) for token, p in rivals.items()]
    guesses = [child for child, parent in enumerate(draft.parents) if parent == node]
    for guess in guesses:
        closeness = (rivals.get(draft.tokens[guess], 0) / best) ** 0.3
        for token, chance in list(step.expected[guess].items())[:_OFFERED]:
            clues.append(Clue(token, _AFTER_A_GUESS, chance / len(guesses)))
            if closeness:
                clues.append(Clue(token, _AFTER_A_RUNNER_UP, chance * closeness))
    return clues
