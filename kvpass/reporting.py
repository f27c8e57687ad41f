"""What `report` returns."""

import dataclasses
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvpass.runtime.cache.reuse import Reuse
from kvpass.system.sizes import format_size

_NEXT_LINE = "\n" + " " * 13
_MAX_LINES = 8


@dataclass(frozen=True)
class Call:
    """One finished `generate` call. Token counts are summed over the batch, without padding.

    For a call that ran on the original code, `new_tokens` includes padding, `tokens_per_s` is over
    the whole call, and `steps` and `ttft_s` are None.
    """

    accelerated: bool
    prompt_tokens: int
    reused_tokens: int
    new_tokens: int
    steps: int | None  # passes over the weights after prefill
    ttft_s: float | None  # from the call's entry
    tokens_per_s: float  # after the first token
    reuse: list[Reuse] = field(default_factory=list)  # for each row of the batch
    tokens_per_step: float | None = None  # of the longest row; over 1 where drafts were right
    approximate_tokens: int = 0  # how many of the reused tokens have KV that a cold run would not give

    @staticmethod
    def on_original_code(prompt_tokens: int, new_tokens: int, started: float) -> "Call":
        """One that ends now. `started` is by `time.perf_counter`."""
        speed = new_tokens / (time.perf_counter() - started)
        return Call(False, prompt_tokens, 0, new_tokens, None, None, speed)

    def __str__(self) -> str:
        text = f"{self.prompt_tokens} prompt tokens, {self.new_tokens} new"
        if not self.accelerated:
            return f"on the original code: {text}, {self.tokens_per_s:.1f} tokens/s"
        speed = f"first token in {self.ttft_s:.3f} s, then {self.tokens_per_s:.1f} tokens/s"
        steps = f"{self.steps} steps" + (f" ({self.tokens_per_step:.2f} tokens a step)" if self.steps else "")
        return f"{text} in {steps}, {speed}"


@dataclass(frozen=True)
class Report:
    backend: str  # "transformers" if the whole model falls back
    fallbacks: list[str]
    weight_bytes: int
    kv_bytes_per_token: int
    last: Call | None
    streamed_bytes: int = 0  # of the weights, which every step reads again
    state_bytes: int = 0  # of one text, in its recurrent layers
    draft_bytes: int = 0  # of the 4-bit copy that drafts by default, while there is one

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        streamed = f", of which each step streams {format_size(self.streamed_bytes)}"
        reuse = Counter(map(str, self.last.reuse if self.last else []))
        lines = [f"{count} rows, each {text}" if count > 1 else text for text, count in reuse.items()]
        rows = {
            "backend": self.backend,
            "weights": format_size(self.weight_bytes) + streamed * bool(self.streamed_bytes),
            "drafts": self.draft_bytes and f"{format_size(self.draft_bytes)} for a 4-bit copy",
            "KV cache": f"{format_size(self.kv_bytes_per_token)} a token",
            "state": self.state_bytes and f"{format_size(self.state_bytes)} a text",
            "fallbacks": "\n".join(self.fallbacks) or "none",
            "last call": self.last or "none yet",
            "reused": "\n".join(lines[:_MAX_LINES] + ["..."] * (len(lines) > _MAX_LINES)),
        }
        return format_table("kvpass", rows)


def format_table(title: str, rows: Mapping[str, object]) -> str:
    """A row whose value is empty is left out, and one of several lines is indented."""
    shown = (f"  {name:<11}{value}".replace("\n", _NEXT_LINE) for name, value in rows.items() if value)
    return "\n".join([title, *shown])
