"""Lets a Python object pass through a compiled graph, as a tensor that stands for it.

dynamo compiles again whenever a list that it has seen changes its length, but never looks into a handle.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

# By storage, since torch may wrap the same memory in a new tensor on its way out of a graph.
_held: WeakKeyDictionary[torch.UntypedStorage, Any] = WeakKeyDictionary()


def empty() -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def wrap(value: Any) -> Tensor:
    """The value must never change, and is kept as long as its handle."""
    handle = empty()
    _held[handle.untyped_storage()] = value
    return handle


def unwrap(handle: Tensor) -> Any:
    return _held[handle.untyped_storage()]
