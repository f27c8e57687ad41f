"""Notes which Python code a model's forward pass runs, for the guards and the self-check."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from kvpass.system.garbage import collection_paused

# What models are made of. `transformers_modules` holds the code that comes with a checkpoint.
_LIBRARIES = {"torch", "transformers", "transformers_modules", "kernels", "accelerate", "peft", "kvpass"}
_LIBRARIES |= {"numpy", "einops", "optree", "typing_extensions", "huggingface_hub"}
# In a copy of a file's globals: the file's own, which are the ones to guard.
COPY_OF = "__copy_of__"


class Called(NamedTuple):
    code: CodeType
    globals: dict[str, Any]
    is_patch: bool  # it was handed a tensor, and is the program's own or an unknown library's


# By the id of each piece of code, as equal ones may lie in different modules.
Calls = dict[int, Called]

_calls: ContextVar[Calls | None] = ContextVar("calls", default=None)


@contextmanager
def collecting_calls() -> Iterator[Calls]:
    """Of all runs within this that are `traced`. An outer collection gets them too."""
    calls: Calls = {}
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)
        if (outer := _calls.get()) is not None:
            outer |= calls


@contextmanager
def traced() -> Iterator[None]:
    """For this thread only. A debugger or a coverage tool gets its place back afterwards."""
    if (calls := _calls.get()) is None:
        yield
        return

    def on_call(frame: FrameType, *_: Any) -> None:
        if id(code := frame.f_code) not in calls:
            is_patch = not is_library(frame.f_globals.get("__name__")) and _has_tensor(frame)
            calls[id(code)] = Called(code, frame.f_globals.get(COPY_OF, frame.f_globals), is_patch)

    before = sys.gettrace()
    # A collection would run others' callbacks and finalizers, as if the model had called them.
    with collection_paused():
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_library(module: Any) -> bool:
    package = package_of(module)
    return package in _LIBRARIES or package in sys.stdlib_module_names or package.startswith("namedtuple_")


def _has_tensor(frame: FrameType) -> bool:
    arguments = list(frame.f_locals.values())
    for value in arguments.copy():
        arguments += value.values() if type(value) is dict else value if type(value) is tuple else ()
    return any(issubclass(type(value), Tensor) for value in arguments)
