import time
from collections.abc import Sequence
from dataclasses import dataclass

from kvpass.reporting import Call
from kvpass.runtime.batching.batcher import Job
from kvpass.runtime.request import Request


@dataclass
class Progress:
    """What one call has done so far."""

    prompts: Sequence[Request | Job]
    prompt_tokens: int
    new_tokens: int = 0
    rounds: int = 0  # after the first; each gives every row a token
    steps: int = 0
    first_tokens: int = 0
    first_token_at: float = 0.0

    def add_tokens(self, count: int) -> None:
        self.new_tokens += count
        if not self.first_tokens:
            self.first_tokens, self.first_token_at = count, time.perf_counter()

    def call(self, started: float, tokens_per_step: float) -> Call:
        """Its figures, if it ends now."""
        reuse = [prompt.reuse for prompt in self.prompts if prompt.reuse]
        later = self.new_tokens - self.first_tokens
        tokens, since = (later, self.first_token_at) if later else (self.new_tokens, started)
        return Call(
            accelerated=True,
            prompt_tokens=self.prompt_tokens,
            reused_tokens=sum(row.tokens for row in reuse),
            new_tokens=self.new_tokens,
            steps=self.steps,
            ttft_s=self.first_token_at - started,
            tokens_per_s=tokens / (time.perf_counter() - since),
            reuse=reuse,
            tokens_per_step=tokens_per_step if self.steps else None,
            approximate_tokens=sum(row.approximate_tokens for row in reuse),
        )
