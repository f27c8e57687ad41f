import time
from dataclasses import dataclass

from kvpass.runtime.request import Request


@dataclass
class Progress:
    """What one call has done so far."""

    prompts: list[Request]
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
