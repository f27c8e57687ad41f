"""What every contestant is asked, and the two that run in this process."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import torch
from transformers import AutoModelForCausalLM
from transformers.generation import BaseStreamer

import kvpass


class Contestant(Protocol):
    name: str

    def prefill(self, tokens: int) -> float:
        """Tokens a second, from a new prompt of this length to its first token."""

    def decode(self, tokens: int) -> float:
        """Tokens a second over this many steps of one sequence, after a short prompt."""


class _Clock(BaseStreamer):
    """Notes when each token arrives. Every 16 tokens it stops, while `interlude` runs."""

    def __init__(self, interlude: Callable[[], None] | None) -> None:
        self.times: list[float] = []
        self._interlude = interlude
        self._stopped_for = 0.0

    def put(self, value: Any) -> None:
        now = time.perf_counter()
        self.times.append(now - self._stopped_for)
        if self._interlude and len(self.times) % 16 == 2:
            self._interlude()
            self._stopped_for += time.perf_counter() - now

    def end(self) -> None:
        pass


class Generate:
    """`model.generate`, timed from outside, with or without kvpass."""

    def __init__(self, name: str, source: str, dtype: torch.dtype, optimized: bool = False) -> None:
        self.name = name
        self.interlude: Callable[[], None] | None = None  # runs, untimed, between decoded tokens
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        self.model.generation_config.eos_token_id = None  # so that every run has its full length
        if optimized:
            kvpass.optimize(self.model, strict=True)
        self.decode(2)

    def prefill(self, tokens: int) -> float:
        start = time.perf_counter()
        return tokens / (self._token_times(tokens, 1)[0] - start)

    def decode(self, tokens: int) -> float:
        times = self._token_times(8, tokens + 1)
        return tokens / (times[-1] - times[0])

    def _token_times(self, prompt: int, new: int) -> list[float]:
        ids, clock = (
            torch.randint(self.model.config.vocab_size, (1, prompt)),
            _Clock(self.interlude if new > 1 else None),
        )
        self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False, streamer=clock
        )
        return clock.times[1:]  # the first is the prompt
