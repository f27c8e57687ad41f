from dataclasses import dataclass

_STOPS = {
    "whole": "the whole prompt was cached",
    "new": "nothing was cached past token {}",
    "parted": "the prompt parted from what is cached at token {}",
    "evicted": "what followed token {} was evicted",
    "off": "reuse is off",
}


@dataclass(frozen=True)
class Reuse:
    """How much of one prompt did not have to be computed, and why no more."""

    tokens: int
    disk_tokens: int  # how many of them came from the disk
    stop: str  # a key of _STOPS
    stop_token: int  # the first, counting from 0, that the cache did not know

    def __str__(self) -> str:
        origin = f" ({self.disk_tokens} from disk)" if self.disk_tokens else ""
        return f"{self.tokens} tokens{origin}: {_STOPS[self.stop].format(self.stop_token)}"
