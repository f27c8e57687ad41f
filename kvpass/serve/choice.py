"""One of a request's replies, as a job for the batcher."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from kvpass.errors import OutOfRoom
from kvpass.runtime.batching.batcher import Job
from kvpass.runtime.sampler import Sampler
from kvpass.runtime.stop_matcher import StopMatcher
from kvpass.serve.constraint import Constraint
from kvpass.serve.output import Delta, OutputProcessor


class Choice(Job):
    def __init__(
        self,
        output: OutputProcessor,
        sampler: Sampler,
        constraint: Constraint | None,
        salt: str | None,
        client: bytes,
    ) -> None:
        super().__init__(
            output.prompt.tokens, output.prompt.max_tokens, salt, bool(output.prompt.offsets), client
        )
        self.deliver: Callable[[Delta], None] = lambda delta: None
        self.new_tokens = 0
        self.first_token_at: float | None = None
        self._output, self._sampler, self._constraint = output, sampler, constraint
        self._stops = StopMatcher(output.options.end_tokens, self.max_tokens, output.add_text)
        self._reason: str | None = None
        self._sampler_width = 0

    @property
    def thought_tokens(self) -> int:
        return self._output.thought_tokens

    def score(self, start: int, logits: Tensor) -> None:
        if self.first_token_at is None:
            self._output.add_prompt_logprobs(start, logits)

    def is_ready(self) -> bool:
        return self._constraint is None or self._constraint.is_ready()

    def logits_if_forced(self) -> Tensor | None:
        constraint = self._constraint
        if (
            constraint
            and self._output.options.top_logprobs is None
            and constraint.is_ready()
            and constraint.is_forced()
        ):
            return torch.zeros(self._sampler_width)
        return None

    def choose(self, logits: Tensor) -> int | None:
        logits, output, constraint = logits.detach().float().cpu(), self._output, self._constraint
        self._sampler_width = len(logits)
        self.first_token_at = self.first_token_at or time.perf_counter()
        if self.new_tokens == self.max_tokens:
            return None
        token = self._sampler.choose(logits, constraint.forbidden(len(logits)) if constraint else None)
        if constraint:
            constraint.take(token)
        self.new_tokens += 1
        output.add_logprob(token, logits)
        self._reason = self._stops.finish_reason(token, self.new_tokens)
        if constraint and constraint.is_complete:
            self._reason = "stop"
        if self._reason != "stop" and output.options.streams and output.delta.pieces:
            self.deliver(output.take_delta())
        return None if self._reason else token

    def end(self, error: Exception | None) -> None:
        # A reply that outgrows all of the cache ends as one that has reached the context's end.
        self._output.delta.error = None if isinstance(error, OutOfRoom) and self.new_tokens else error
        if self._constraint:
            self._constraint.close()
        try:
            self._output.finish(self._reason or "length")
        except Exception as failure:
            self._output.delta.error = failure
        self.deliver(self._output.take_delta())
