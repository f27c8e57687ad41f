"""Shrinks a team of threads while others want its cores, and lets it grow back. Plain numbers throughout.

Threads meet after every op, so one that waits for a core holds up all. Fewer threads are then faster.
"""

import math

_SHORTEST_REST, _LONGEST_REST = 0.1, 1.6  # seconds until more threads are tried
# A thread that shares its core waits half of the time. Wake-ups and background chores add up to much less.
_USUAL_WAITING = 0.35


class Contention:
    def __init__(self) -> None:
        self.limit = math.inf
        self._growth = 1
        self._rest, self._rests_until = _SHORTEST_REST, 0.0

    def observe(self, now: float, threads: int, waiting: float, most: int) -> None:
        """Of so many threads, `waiting` have on average been ready to run, but had no core."""
        if threads > 1 and (surplus := math.ceil(waiting - _USUAL_WAITING)) > 0:
            self.limit, self._growth = max(1, threads - surplus), 1
            self._rests_until, self._rest = now + self._rest, min(2 * self._rest, _LONGEST_REST)
        elif threads >= most:
            self.limit, self._rest = math.inf, _SHORTEST_REST
        elif now >= self._rests_until:
            self.limit += self._growth
            self._growth *= 2
