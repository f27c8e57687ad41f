from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from torch import Tensor

from kvpass.weights.file_matrix import FileMatrix

_RUNS_AT_ONCE = 16
Run = TypeVar("Run")


class Origin(NamedTuple):
    """Where a model's weights came from, as far as packing and streaming them need to know."""

    identity: str | None = None  # with one, the packed weights are stored for the next process
    release: Callable[[], None] = lambda: None  # gives back the memory of what has been read so far
    find: Callable[[Tensor], FileMatrix | None] = lambda rows: None  # where its files hold these very rows


def releasing(runs: Iterable[Run], release: Callable[[], None]) -> Iterator[Run]:
    """For reading a checkpoint bit by bit. Even one stack of experts can be a large part of it."""
    for count, run in enumerate(runs, 1):
        yield run
        if count % _RUNS_AT_ONCE == 0:
            release()
    release()
