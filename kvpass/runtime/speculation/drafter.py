"""What a source of guesses offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from kvpass.kernels.sampling import TopTokens
from kvpass.runtime.draft import VerifiedDraft
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.step_costs import StepCosts

Path = tuple[int, ...]  # draft tokens that would follow a request's own
MAX_SCOPES = 64  # of which a table by scope keeps the latest


class Source(NamedTuple):
    """Candidates of one source share a weight, which is learnt from how they turn out."""

    name: str
    first_weight: float  # the odds that a candidate of strength 1 is right, if it is the only one


class Candidate(NamedTuple):
    token: int
    source: Source
    strength: float = 1.0


class Drafter(ABC):
    """What it learns in one `request.scope` must not show in another."""

    @abstractmethod
    def candidates(self, requests: Sequence[Request], paths: Sequence[Path]) -> list[list[Candidate]]:
        """For each request, what may come after its tokens and its path."""

    def read(self, request: Request, start: int) -> None:  # noqa: B027
        """The request's tokens from `start` on are new."""

    def observe(self, request: Request, verified: VerifiedDraft, expected: list[TopTokens]) -> None:  # noqa: B027
        """A step has said what the model expects after each node."""

    def finish(self, requests: Sequence[Request]) -> None:  # noqa: B027
        """These have ended, or are paused."""


class Outcome(NamedTuple):
    """Of a step that had one request."""

    tokens: int
    cost: float  # in plain steps
    costs: StepCosts


class ExpensiveDrafter(Drafter):
    """It runs a model, and so is asked only where that is likely to pay."""

    most_guesses = 0  # of other drafters, that it takes along in a run
    reads_hidden = False  # a request's `hidden`

    def before_step(self, last: Outcome | None) -> None:
        """Even before one that gets no draft."""

    @abstractmethod
    def seconds_for(self, requests: Sequence[Request], paths: Sequence[Path]) -> float:
        """What `run` would take: 0 if it has nothing to do, and infinity if it cannot."""

    @abstractmethod
    def run(self, requests: Sequence[Request], paths: Sequence[Path]) -> None:
        """Afterwards `candidates` answers for each path, with any number of its guesses."""


def context_of(request: Request, path: Path, length: int) -> Path:
    """The last tokens of a request's text after a path."""
    return (*request.tokens[-length:], *path)[-length:]
