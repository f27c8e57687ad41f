"""Models whose rotary frequencies switch once a text passes their stable length.

Their second position table lies behind the first, and a text that takes it has a salt of its own.
"""

from dataclasses import dataclass
from typing import Any

from kvpass.kernels.plan import Plan
from kvpass.runtime.cache.prefix import refined
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.position_table import second_table_start
from kvpass.runtime.request import Request


@dataclass(eq=False)
class LongRopeRequest(Request):
    switch: int = 0  # the first position that takes the second table
    second_table: int = 0  # its first row
    starts_over: bool = True  # at the switch, all its KV is computed again with that table

    def table_rows(self, positions: list[int]) -> list[int]:
        rows = zip(self.overlay.rows_for(positions), positions, strict=True)
        return [row + self.second_table * (position >= self.switch) for row, position in rows]

    def draft_limit(self) -> int:
        return min(self.max_length, self.switch) if len(self.tokens) <= self.switch else self.max_length

    def before_scheduling(self, cache: PrefixCache) -> None:
        if self.starts_over and 0 < self.switch < len(self.tokens):
            cache.release(self)
            self.take_second_table()

    def take_second_table(self) -> None:
        self.switch, self.salt = 0, refined(self.salt, b"past the stable length")


def request_for(
    plan: Plan, tokens: list[int], switch: int | None = None, starts_over: bool = True, **fields: Any
) -> Request:
    """For any model. `switch` is the stable length, unless a longer row of its batch comes to that sooner."""
    if not (second_table := second_table_start(plan)):
        return Request(tokens, **fields)
    switch = plan.stable_length or 0 if switch is None else switch
    request = LongRopeRequest(
        tokens, **fields, switch=switch, second_table=second_table, starts_over=starts_over
    )
    if not starts_over:  # no prompt would ever have KV from both tables
        request.shared_tokens = min(request.shared_tokens, switch)
    elif switch < len(tokens):
        request.take_second_table()
    return request
