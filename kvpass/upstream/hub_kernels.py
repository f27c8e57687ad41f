"""transformers wraps some functions of a model file, so that an optional package's kernel may run instead."""

import inspect
from typing import Any

from torch import nn

_WRAPPERS = ("transformers.integrations.hub_kernels", "kernels.")


def torch_function_in(value: Any) -> Any:
    """What the file itself defines. Any other value comes back as it is."""
    # With the `kernels` package, the outer wrapper is a module whose forward calls the function.
    if issubclass(type(value), nn.Module) and _is_wrapper(forward := type(value).forward):
        value = inspect.getclosurevars(forward).nonlocals.get("func", value)
    return vars(value).get("__wrapped__", value) if _is_wrapper(value) else value


def _is_wrapper(function: Any) -> bool:
    return inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith(_WRAPPERS)
