from collections.abc import Iterator
from contextlib import contextmanager

from kvpass.errors import KVPassError
from kvpass.upstream.torch_private import is_out_of_memory


@contextmanager
def reporting_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise KVPassError(
            "The machine ran out of memory. Free some, use fewer or shorter prompts, or lower cache_memory."
        ) from error
