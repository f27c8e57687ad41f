"""What the engine and a user of its continuous batching know of each other."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Generator, Tensor

from kvpass.errors import KVPassError
from kvpass.kernels.sampling import Truncation
from kvpass.runtime.cache.budget import Budget
from kvpass.runtime.cache.reuse import Reuse
from kvpass.runtime.overlay import Overlay


@dataclass(eq=False)
class Job(ABC):
    """One text to continue. Its methods are called on the batcher's thread."""

    prompt: list[int]
    max_tokens: int  # new ones
    salt: str | None = None
    scores_prompt: bool = False  # it wants the logits after each of the prompt's tokens, and so reuses no KV
    # The jobs of one sender's call have the same random name. Without a salt they trust no others.
    client: bytes | None = None
    adapter: str | None = None  # for a batcher that was given adapters; None is the base model
    images: Mapping[str, Tensor] = field(default_factory=dict)  # the model's inputs for them, beside the ids
    overlay: Overlay | None = field(default=None, init=False)  # of those, once `Batcher.prepare` has made it
    draws: tuple[Truncation, Generator] | None = field(default=None, init=False)  # as a request's
    is_cancelled: bool = field(default=False, init=False)  # any thread may set it
    reuse: Reuse | None = field(default=None, init=False)  # the batcher sets it before the first `choose`

    @property
    def reused_tokens(self) -> int:
        return self.reuse.tokens if self.reuse else 0

    def is_ready(self) -> bool:
        """Whether `choose` would not have to wait. Until then the job sits out the steps."""
        return True

    def logits_if_forced(self) -> Tensor | None:
        """If its next token does not depend on the model's logits: any others, for `choose`."""
        return None

    def score(self, start: int, logits: Tensor) -> None:
        """[positions, vocabulary], from `start` on. The prompt's last position goes to `choose` instead."""
        raise NotImplementedError

    @abstractmethod
    def choose(self, logits: Tensor) -> int | None:
        """The token to go on with, or None if the text is complete."""

    @abstractmethod
    def end(self, error: Exception | None) -> None:
        """Called once, when its KV has been let go of. It must not raise."""


class Load(NamedTuple):
    running: int
    waiting: int  # paused ones included


class Batcher(ABC):
    """One thread calls `advance`. Any may add to `waiting`, and read the rest."""

    budget: Budget | None = None

    def __init__(self, max_running: int, longest_text: int, vocabulary: int) -> None:
        self.max_running = max_running
        self.longest_text = longest_text
        self.vocabulary = vocabulary
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # the oldest first
        self.pauses = 0

    @property
    def load(self) -> Load:
        return Load(len(self.running), len(self.waiting))

    def check(self, tokens: list[int]) -> None:
        """A job's prompt must have passed."""
        if not tokens:
            raise KVPassError("The prompt is empty. Give it at least one token.")
        if min(tokens) < 0 or max(tokens) >= self.vocabulary:
            raise KVPassError(
                f"A token id is outside the model's vocabulary. Use ids from 0 to {self.vocabulary - 1}."
            )

    def prepare(self, job: Job) -> None:  # noqa: B027
        """Does the slow work that a job with images needs before it waits. Any thread may call it."""

    @abstractmethod
    def advance(self) -> None:
        """Does some work on the jobs, if there are any. What goes wrong ends the jobs that it concerns."""

    def _drop_cancelled(self) -> list[Job]:
        """Of those that wait. Returns them."""
        cancelled = [job for job in self.waiting.copy() if job.is_cancelled]
        for job in cancelled:
            self.waiting.remove(job)
            job.end(None)
        return cancelled
