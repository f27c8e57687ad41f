"""Gives a replica's modules other functions than those of their model file, which stays as it is."""

import inspect
from collections.abc import Callable, Collection, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from kvpass.compiler.capture.call_trace import COPY_OF
from kvpass.upstream.hub_kernels import torch_function_in


def rebind(replica: nn.Module, names: Collection[str], stand_ins: Mapping[str, Callable[..., Any]]) -> None:
    """In each file that has one of the `names`. Its other functions run as torch, whatever is installed."""
    copies: dict[int, dict[str, Any]] = {}
    for module in replica.modules():
        forward = type(module).forward
        namespace = getattr(inspect.unwrap(forward), "__globals__", {})
        if "forward" not in vars(module) and any(name in namespace for name in names):
            if id(namespace) not in copies:
                copies[id(namespace)] = copy = namespace | {COPY_OF: namespace}
                copy |= {
                    name: _rebound(torch_function_in(f), namespace, copy) for name, f in namespace.items()
                }
                copy |= {name: function for name, function in stand_ins.items() if name in namespace}
            vars(module)["forward"] = MethodType(_rebound(forward, namespace, copies[id(namespace)]), module)


def _rebound(function: Any, namespace: dict[str, Any], copy: dict[str, Any]) -> Any:
    """A function of the namespace reads the copy instead. A decorator's wrapper calls such a one."""
    if type(function) is not FunctionType:
        return function
    cells, wrapped = function.__closure__, vars(function).get("__wrapped__")
    if function.__globals__ is not namespace:
        if wrapped is None or (inner := _rebound(wrapped, namespace, copy)) is wrapped:
            return function
        cells = tuple(CellType(inner) if cell == CellType(wrapped) else cell for cell in cells or ())
    own = copy if function.__globals__ is namespace else function.__globals__
    rebound = FunctionType(function.__code__, own, function.__name__, function.__defaults__, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update(vars(function))  # for its signature
    return rebound
