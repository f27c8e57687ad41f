"""Runs instructions one at a time with torch."""

import operator
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from kvpass.kernels import constants, placement_ops, reference, routing
from kvpass.kernels.plan import Instruction, Slot
from kvpass.upstream.torch_private import OpOverload

STEP_OPS = (*reference.STEP_OPS, *routing.STEP_OPS)
_NAMED_OPS: dict[str, Any] = {
    op.__name__: op
    for op in (
        *STEP_OPS,
        constants.literal,
        constants.last_position,
        constants.guard,
        placement_ops.outside,
        placement_ops.join,
        operator.getitem,
    )
}
NARROW_DTYPES = (torch.bfloat16, torch.float16)


def name_of(op: Any) -> str:
    return str(op) if isinstance(op, OpOverload) else op.__name__


@cache
def find_op(name: str) -> Callable[..., Any]:
    if name in _NAMED_OPS:
        return _NAMED_OPS[name]
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in NARROW_DTYPES else value


def call(op: Any, args: Any, kwargs: Any) -> Any:
    """Calls an op as a plan does: ATen ops compute in fp32, but a view of a weight stays a view."""
    if isinstance(op, OpOverload) and not op.is_view:
        args, kwargs = map_aggregate((args, kwargs), widen)
    return op(*args, **kwargs)


def interpret(program: Iterable[Instruction], values: dict[Slot, Any], device: torch.device) -> None:
    """Adds each instruction's result to `values`. New tensors are made on `device`."""

    def bound(argument: Any) -> Any:
        if isinstance(argument, Slot):
            return values[argument]
        return device if isinstance(argument, torch.device) else argument

    for instruction in program:
        args, kwargs = map_aggregate((instruction.args, instruction.kwargs), bound)
        values[instruction.out] = call(find_op(instruction.op), args, kwargs)
