"""Holds back Python's cycle collector while many objects are made that will live on.

It would walk through all that torch and transformers have imported, which takes a third of a load.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """Of several threads, the first resumes it."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
