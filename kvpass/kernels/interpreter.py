"""Runs instructions one at a time with torch."""

import operator
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvpass.kernels import constants
from kvpass.kernels.ops import Op, map_leaves
from kvpass.kernels.plan import Instruction, Var
from kvpass.upstream.torch_private import OpOverload

NARROW_DTYPES = (torch.bfloat16, torch.float16)


class TorchCall(Op):
    """Whatever is not in the op set."""

    name: str  # an ATen op such as "aten.erf.default", "getitem", or a function in `constants`
    args: list[Any]
    kwargs: dict[str, Any]

    def reference(self) -> Any:
        return call(_function_named(self.name), self.args, self.kwargs)


def op_named(name: str, args: list[Any], kwargs: dict[str, Any]) -> Op:
    kind = Op.by_name.get(name)
    return kind(**kwargs) if kind else TorchCall(name=name, args=args, kwargs=kwargs)


def name_of(target: Any) -> str:
    """Of what a graph's node calls."""
    if isinstance(target, OpOverload):
        return str(target)
    return getattr(target, "name", None) or target.__name__


@cache
def _function_named(name: str) -> Any:
    for function in (constants.literal, constants.last_position, constants.guard, operator.getitem):
        if function.__name__ == name:
            return function
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in NARROW_DTYPES else value


def call(target: Any, args: Any, kwargs: Any) -> Any:
    """Computes a node as a plan does: ATen ops compute in fp32, but a view of a weight stays a view."""
    if isinstance(target, OpOverload) and not target.is_view:
        args, kwargs = map_leaves((args, kwargs), Tensor, widen)
    result = target(*args, **kwargs)
    return result.reference() if isinstance(result, Op) else result


def interpret(program: Iterable[Instruction], values: dict[Var, Any], device: torch.device) -> None:
    """Adds each instruction's result to `values`. New tensors are made on `device`."""
    for instruction in program:
        op = instruction.op.map((Var, torch.device), lambda x: values[x] if type(x) is Var else device)
        values[instruction.out] = op.reference()
