from collections.abc import Iterator
from contextlib import contextmanager

from kvpass.errors import KVPassError
from kvpass.upstream.torch_private import is_out_of_memory


def explain_if_out_of_memory(error: MemoryError | RuntimeError) -> None:
    if is_out_of_memory(error):
        raise KVPassError(
            "The machine ran out of memory. Free some, use fewer or shorter prompts, or lower cache_memory."
        ) from error


@contextmanager
def reporting_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        explain_if_out_of_memory(error)
        raise
