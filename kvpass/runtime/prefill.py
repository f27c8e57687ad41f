"""Where a prompt that is not computed token by token meets the scheduler."""

from typing import NamedTuple, Protocol

from kvpass.kernels.step import Watch


class Rows(NamedTuple):
    """What a prefill puts into one step. The positions rise, and may have gaps."""

    token_ids: list[int]
    positions: list[int]
    watch: Watch | None = None  # whose rows count from the first of these


class Prefill(Protocol):
    """Takes a request towards its last token, in blocks that it has already, and then removes itself.

    If the request loses its KV, the prefill is dropped wherever it has got to.
    """

    @property
    def pending(self) -> int:
        """How many of a step's tokens it could use now."""

    def schedule(self, count: int) -> Rows:
        """Up to so many. Work that it does itself takes their place, so there may be none."""

    def commit(self, rows: Rows) -> None:
        """After their step. Without this call, the same rows come again."""
