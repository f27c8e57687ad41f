"""The contestants that run in this process. Those in other files have the same methods."""

import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, CompileConfig, DynamicCache
from transformers.generation import BaseStreamer

import kvpass
from kvpass.system.prefixes import common_length
from kvpass.upstream.transformers_private import CACHE_ARGUMENT


def in_turns(
    contestants: Sequence[Any], rounds: int, measure: Callable[[Any], float]
) -> dict[str, list[float]]:
    """Each one's result in each round. Every other round goes backwards, so that a drift favours nobody."""
    results: dict[str, list[float]] = {contestant.name: [] for contestant in contestants}
    for number in range(rounds):
        for contestant in contestants[:: -1 if number % 2 else 1]:
            results[contestant.name].append(measure(contestant))
    return results


class Clock(BaseStreamer):
    """Notes when each token arrives. Every 16 tokens it stops, while `interlude` runs."""

    def __init__(self, interlude: Callable[[], None] | None = None) -> None:
        self.times: list[float] = []
        self.counts: list[int] = []  # of the tokens that came at each time
        self._interlude = interlude
        self._stopped_for = 0.0

    def put(self, value: Any) -> None:
        now = time.perf_counter()
        self.times.append(now - self._stopped_for)
        self.counts.append(value.numel())
        if self._interlude and len(self.times) % 16 == 2:
            self._interlude()
            self._stopped_for += time.perf_counter() - now

    def end(self) -> None:
        pass


class Generate:
    """`model.generate`, timed from outside: as it is, or with these options of kvpass."""

    def __init__(
        self, name: str, source: Any, dtype: torch.dtype | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """`source` is a model, or where to load one from."""
        self.name = name
        self.interlude: Callable[[], None] | None = None  # runs, untimed, between decoded tokens
        self.model = (
            AutoModelForCausalLM.from_pretrained(source, dtype=dtype) if isinstance(source, str) else source
        )
        self.latest_text: list[int] = []
        self._ends = self.model.generation_config.eos_token_id
        self.model.generation_config.eos_token_id = None  # so that every run has its full length
        if options is not None:
            # Replies to random prompts loop, and speculation would race through them.
            kvpass.optimize(self.model, strict=True, **{"speculate": "off"} | options)
        self.decode(2)

    def new_prompt(self, tokens: int) -> list[int]:
        return random.choices(range(self.model.config.vocab_size), k=tokens)

    def prefill(self, tokens: int) -> float:
        """Tokens a second, from a new prompt of this length to its first token."""
        return tokens / self.first_token(self.new_prompt(tokens))

    def decode(self, tokens: int) -> float:
        """Tokens a second over this many steps of one sequence, after a short prompt."""
        return self.decode_after(self.new_prompt(8), tokens)

    def first_token(self, prompt: list[int]) -> float:
        start = time.perf_counter()
        return self._token_times(prompt, 1)[0] - start

    def decode_after(self, prompt: list[int], tokens: int) -> float:
        times = self._token_times(prompt, tokens + 1)
        return tokens / (times[-1] - times[0])

    def reply(self, prompt: list[int], most_tokens: int) -> tuple[int, float]:
        """The tokens after the first, up to the reply's end, and their seconds."""
        times = self._token_times(prompt, most_tokens, eos_token_id=self._ends)
        return len(times) - 1, times[-1] - times[0]

    def _token_times(self, prompt: list[int], new: int, **settings: Any) -> list[float]:
        ids, clock = torch.tensor([prompt]), Clock(self.interlude if new > 1 else None)
        settings |= {"max_new_tokens": new, "do_sample": False, "streamer": clock}
        output = self.model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        self.latest_text = output[0, len(prompt) :].tolist()
        return clock.times[1:]  # the first is the prompt


class Compiled(Generate):
    """Unoptimized, with a static cache and inductor, as `generate` compiles by itself on a GPU."""

    def __init__(self, name: str, source: str, tokens: int) -> None:
        super().__init__(name, source, torch.bfloat16)
        config = self.model.generation_config
        config.cache_implementation, config.compile_config = "static", CompileConfig(mode="default")
        config.compile_config._compile_all_devices = True
        self.decode(tokens)


class HandedBack(Generate):
    """Unoptimized, in a program that keeps the cache, crops it to what still holds, and passes it in."""

    def __init__(self, name: str, source: str, dtype: torch.dtype) -> None:
        self._cache, self._cached = DynamicCache(), []
        super().__init__(name, source, dtype)

    def _token_times(self, prompt: list[int], new: int, **settings: Any) -> list[float]:
        kept = common_length(self._cached, prompt[:-1])
        self._cache.crop(kept - self._cache.get_seq_length())
        self._cached = prompt
        return super()._token_times(prompt, new, **{CACHE_ARGUMENT: self._cache})
