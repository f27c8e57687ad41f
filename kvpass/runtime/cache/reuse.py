from dataclasses import dataclass

_STOPS = {
    "whole": "the whole prompt was cached",
    "new": "nothing was cached past token {}",
    "parted": "the prompt parted from what is cached at token {}",
    "evicted": "what followed token {} was evicted",
    "state": "no recurrent state was kept past token {}",
    "off": "reuse is off",
}


@dataclass(frozen=True)
class Reuse:
    """How much of one prompt did not have to be computed, and why no more."""

    tokens: int
    disk_tokens: int  # how many of them came from the disk
    stop: str  # why reuse of the prefix did, as a key of _STOPS
    stop_token: int  # the first, counting from 0, that the cache did not know
    approximate_tokens: int = 0  # how many of them have KV that a cold run would not give
    recomputed_tokens: int = 0  # how many of those were computed again, to repair the rest
    restored_tokens: int = 0  # how many of the approximate ones lie in the prefix, which was compact once

    def __str__(self) -> str:
        borrowed = self.approximate_tokens - self.restored_tokens
        # Borrowed tokens may have come from the disk too.
        kinds = {"from disk": self.disk_tokens * (not borrowed), "approximately": self.restored_tokens}
        origin = ", ".join(f"{count} {kind}" for kind, count in kinds.items() if count)
        stop = _STOPS[self.stop].format(self.stop_token)
        parts = [f"{self.tokens - borrowed} tokens{f' ({origin})' * bool(origin)}: {stop}"]
        if borrowed:
            parts.append(f"then {borrowed} approximately, {self.recomputed_tokens} of them recomputed")
            parts += [f"{self.disk_tokens} of all from disk"] * bool(self.disk_tokens)
        return "; ".join(parts)
