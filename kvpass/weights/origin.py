from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from kvpass.weights.file_matrix import FileMatrix


class Origin(NamedTuple):
    """Where a model's weights came from, as far as packing and streaming them need to know."""

    identity: str | None = None  # with one, the packed weights are stored for the next process
    release: Callable[[], None] = lambda: None  # gives back the memory of what has been read so far
    find: Callable[[Tensor], FileMatrix | None] = lambda rows: None  # where its files hold these very rows
