"""Holds back Python's cycle collector while many objects are made that will live on.

It would walk through all that torch and transformers have imported, which takes a third of a load.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from kvpass.system import forks

_is_paused = False


@contextmanager
def collection_paused() -> Iterator[None]:
    """Of several threads, the first resumes it."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


forks.around_fork(after_in_child=_resume)
