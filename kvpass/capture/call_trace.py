"""Notes which Python code a model's forward pass runs, for the guards."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

# By the id of each piece of code, as equal ones may lie in different modules: that code, and its globals.
Calls = dict[int, tuple[CodeType, dict[str, Any]]]

_calls: ContextVar[Calls | None] = ContextVar("calls", default=None)


@contextmanager
def collecting_calls() -> Iterator[Calls]:
    """Of all runs within this that are `traced`."""
    calls: Calls = {}
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


@contextmanager
def traced() -> Iterator[None]:
    """For this thread only. A debugger or a coverage tool gets its place back afterwards."""
    if (calls := _calls.get()) is None:
        yield
        return

    def on_call(frame: FrameType, *_: Any) -> None:
        code = frame.f_code
        calls[id(code)] = code, frame.f_globals

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
