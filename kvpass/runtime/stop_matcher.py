from collections.abc import Callable, Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class StopMatcher:
    """Decides where a reply ends, and why."""

    end_tokens: Collection[int]
    max_tokens: float
    # It is given each token but an end token, and says whether the text has now reached a stop string.
    add_to_text: Callable[[int], bool] | None = None

    def finish_reason(self, token: int, count: int) -> str | None:
        """After the latest of so many tokens."""
        if token in self.end_tokens or (self.add_to_text and self.add_to_text(token)):
            return "stop"
        return "length" if count >= self.max_tokens else None
