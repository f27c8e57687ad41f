"""Holds back Python's cycle collector while many objects are made that will live on.

It would walk through all that torch and transformers have imported, which takes a third of a load.
"""

import atexit
import gc
import sys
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


def freeze() -> None:
    """For a command's process: the collector leaves all present objects alone, also as Python exits."""
    gc.freeze()
    atexit.register(_unfreeze_for_triton)


def _unfreeze_for_triton() -> None:
    """Newer Tritons are bound by nanobind, which prints each of their types that is left as a leak."""
    bindings = getattr(sys.modules.get("triton._C.libtriton"), "__dict__", {})
    if any(type(value).__module__ == "nanobind" for value in bindings.values()):
        gc.unfreeze()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


forks.around_fork(after_in_child=_resume)
