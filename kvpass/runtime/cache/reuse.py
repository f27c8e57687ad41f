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
    stop: str  # why exact reuse did, as a key of _STOPS
    stop_token: int  # the first, counting from 0, that the cache did not know
    approximate_tokens: int = 0  # how many of them have KV that a cold run would not give
    recomputed_tokens: int = 0  # how many of those were computed again, to repair the rest

    def __str__(self) -> str:
        origin = f" ({self.disk_tokens} from disk)" if self.disk_tokens else ""
        approximate, stop = self.approximate_tokens, _STOPS[self.stop].format(self.stop_token)
        then = f"; then {approximate} approximately, {self.recomputed_tokens} of them recomputed"
        return f"{self.tokens - approximate} tokens{origin}: {stop}{then * bool(approximate)}"
