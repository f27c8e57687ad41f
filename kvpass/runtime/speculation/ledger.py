"""What a call's drafts have really saved, against what they cost. Where that is nothing, drafting rests."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from kvpass.runtime.request import Request

# Planning costs time too. After _PATIENCE steps that saved none, only one in _REST is planned.
_PATIENCE, _REST = 12, 6
# The balance fades with each planned step. It must outlast a run of bad luck, and a good text repays it soon.
_FADING, _MOST_DEBT = 0.98, 3.0


class Ledger:
    def __init__(self, waits_for_all: bool) -> None:
        """A call that `waits_for_all` its rows gains only what its slowest does."""
        self._joint: Callable[[Iterable[float]], float] = min if waits_for_all else fmean
        self._at_first: dict[Request, int] = {}  # how many of each one's tokens had taken no step
        self._free_tokens = 0.0  # since then
        self._balance = 0.0  # in plain steps
        self._fruitless_steps = 0
        self.cost: float | None = None  # of the latest step, if it was planned and timed

    def should_plan(self, requests: Sequence[Request]) -> bool:
        """Once before each step."""
        free = {request: len(request.tokens) - request.steps for request in requests}
        if free.keys() != self._at_first.keys():
            self._at_first, self._free_tokens = free, 0.0
        before, self._free_tokens = self._free_tokens, self._joint(free[r] - self._at_first[r] for r in free)
        gain = self._free_tokens - before
        if self.cost is not None or gain:
            self._balance = max(-_MOST_DEBT, _FADING * self._balance + gain - max(0.0, (self.cost or 1) - 1))
        self.cost = None
        self._fruitless_steps = 1 if gain > 0 and self._balance > 0 else self._fruitless_steps + 1
        return self._fruitless_steps <= _PATIENCE or self._fruitless_steps % _REST == 0
