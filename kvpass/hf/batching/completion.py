"""One prompt's reply, as a job for the batcher."""

import math
import time

import torch
from torch import Tensor

from kvpass.errors import KVPassError, OutOfRoom
from kvpass.hf.choosing import Chooser, PaddedIds
from kvpass.runtime.batching.batcher import Job
from kvpass.runtime.parallel.ranks import ALONE
from kvpass.runtime.stop_matcher import StopMatcher


class Completion(Job):
    """Its processors see its own tokens alone, and it draws from a generator of its own."""

    def __init__(
        self, prompt: list[int], chooser: Chooser, stops: StopMatcher, generator: torch.Generator | None
    ) -> None:
        super().__init__(prompt, 0)
        self.prompt_ids = (
            prompt  # `prompt` has the reply so far as well, once it has moved to another batcher
        )
        self.tokens: list[int] = []
        self.logprobs: list[float] | None = None  # to be a list, if they are wanted
        self.timestamps: list[float] = []
        self.steps = 0  # in which it got tokens
        self.finish_reason: str | None = None if stops.max_tokens > 0 else "length"
        self.error: Exception | None = None
        self.created_at = self.started_at = self.ended_at = time.perf_counter()
        self.ranks = ALONE
        self._chooser, self._stops, self._generator = chooser, stops, generator
        self._ids: PaddedIds | None = None

    @property
    def is_finished(self) -> bool:
        return bool(self.finish_reason or self.error)

    def prepare(self, longest_text: int) -> None:
        """For a batcher to go on with it."""
        self.prompt, self.is_cancelled = self.prompt_ids + self.tokens, False
        left = self._stops.max_tokens - len(self.tokens)
        self.max_tokens = max(1, longest_text + 1 - len(self.prompt)) if left == math.inf else int(left)

    def choose(self, logits: Tensor) -> int | None:
        scores = logits[None]
        if self._chooser.calls_processors:
            self._ids = self._ids or PaddedIds(torch.tensor([self.prompt_ids], device=logits.device))
            scores = self._chooser.scores(self._ids, scores.clone())
        tokens = self._chooser.choose(scores.cpu() if self._generator else scores, self._generator)
        [token] = self.ranks.leaders("choosing tokens", tokens)
        self.tokens.append(token)
        self.timestamps.append(time.perf_counter())
        if self._ids:
            self._ids.append([token])
        if self.logprobs is not None:
            self.logprobs.append(scores[0].log_softmax(-1)[token].item())
        self.finish_reason = self._stops.finish_reason(token, len(self.tokens))
        length = len(self.prompt_ids) + len(self.tokens)
        if not self.finish_reason and length == len(self.prompt) + self.max_tokens:
            raise OutOfRoom(
                f"The text has not ended after {length} tokens, which is all that the model and cache_memory "
                "have room for. Set max_new_tokens."
            )
        return None if self.finish_reason else token

    def end(self, error: Exception | None) -> None:
        if not (error or self.finish_reason or self.is_cancelled):
            error = KVPassError("The reply was cut short, and nothing says why. Run the request again.")
        self.error, self.ended_at = error, time.perf_counter()
