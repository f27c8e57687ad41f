"""Spells ATen's pointwise ops as formulas, with the steps that torch's own kernels take."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from kvpass.kernels.ops.rowwise import OPERATIONS
from kvpass.passes.formulas import Expression, insert_formula
from kvpass.passes.graph import arguments, aten, calls, is_constant, val
from kvpass.passes.whole_numbers import LARGEST_EXACT, WHOLE_DTYPES, as_floats, replace_with_floats
from kvpass.upstream.torch_private import OpOverload, named_arguments

# With no keyword and on floats, these have an op of their own.
ARITHMETIC = {
    getattr(getattr(aten, name), overload): name for name in OPERATIONS for overload in ("Tensor", "Scalar")
}
_LARGEST_FLOAT = torch.finfo(torch.float32).max


def _scaled(x: Expression, factor: float) -> Expression:
    return x if factor == 1 else ("mul", x, factor)


def _clamp(x: Expression, least: Expression, most: Expression) -> Expression:
    x = x if least is None else ("maximum", x, least)
    return x if most is None else ("minimum", x, most)


def _ceil(x: Expression) -> Expression:
    return "mul", ("floor", ("mul", x, -1)), -1


def _trunc(x: Expression) -> Expression:
    return "where", ("lt", x, 0), _ceil(x), ("floor", x)


def _softplus(x: Expression, beta: float = 1, threshold: float = 20) -> Expression:
    scaled = _scaled(x, beta)
    curve = "log1p", ("exp", scaled)
    return "where", ("lt", threshold, scaled), x, curve if beta == 1 else ("div", curve, beta)


def _pow(x: Expression, y: Expression) -> Expression:
    square, root = ("mul", x, x), ("sqrt", x)
    by_exponent = {2: square, 3: ("mul", square, x), 0.5: root}
    by_exponent |= {-2: ("div", 1, square), -1: ("div", 1, x), -0.5: ("div", 1, root)}
    return by_exponent.get(y, ("pow", x, y))


def _nan_to_num(x: Expression, nan: float | None, high: float | None, low: float | None) -> Expression:
    x = "where", ("ne", x, x), nan or 0, x
    x = "where", ("eq", x, math.inf), _LARGEST_FLOAT if high is None else high, x
    return "where", ("eq", x, -math.inf), -_LARGEST_FLOAT if low is None else low, x


# Each takes the op's arguments in the order of its schema. These are for results that are floats.
_OF_FLOATS: dict[str, Callable[..., Expression]] = {
    **{name: lambda x, name=name: (name, x) for name in ("exp", "expm1", "log", "log1p", "sqrt")},
    "rsqrt": lambda x: _pow(x, -0.5),
    "reciprocal": lambda x: _pow(x, -1),
    "pow": _pow,
    "div": lambda x, y, rounding=None: None if rounding else ("div", x, y),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: ("sub", ("minimum", x, 0), ("log1p", ("exp", ("mul", ("abs", x), -1)))),
    "mish": lambda x: ("mul", x, ("tanh", ("log1p", ("exp", x)))),
    "leaky_relu": lambda x, slope: ("where", ("lt", 0, x), x, ("mul", x, slope)),
    "hardswish": lambda x: ("div", ("mul", x, _clamp(("add", x, 3), 0, 6)), 6),
    "hardsigmoid": lambda x: ("div", _clamp(("add", x, 3), 0, 6), 6),
    "elu": lambda x, alpha, scale, inner: (
        ("where", ("lt", 0, x), _scaled(x, scale), _scaled(("expm1", _scaled(x, inner)), alpha * scale))
    ),
    "addcmul": lambda x, y, z, factor: ("add", x, ("mul", _scaled(y, factor), z)),
    "nan_to_num": _nan_to_num,
}
_OF_INTEGERS: dict[str, Callable[..., Expression]] = {
    "floor_divide": lambda x, y: ("floor", ("div", x, y)),
    "div": lambda x, y, rounding: ("floor", ("div", x, y)) if rounding == "floor" else _trunc(("div", x, y)),
    "remainder": lambda x, y: ("sub", x, ("mul", y, ("floor", ("div", x, y)))),
}
_LOGIC: dict[str, Callable[..., Expression]] = {
    "not": lambda x: ("eq", x, 0),
    "and": lambda x, y: ("where", x, ("ne", y, 0), 0),
    "or": lambda x, y: ("where", x, 1, ("ne", y, 0)),
    "xor": lambda x, y: ("ne", ("ne", x, 0), ("ne", y, 0)),
}
_OF_BOOLEANS: dict[str, Callable[..., Expression]] = {
    **{name: lambda x, y, name=name: (name, x, y) for name in ("lt", "le", "eq", "ne")},
    "gt": lambda x, y: ("lt", y, x),
    "ge": lambda x, y: ("le", y, x),
    "isnan": lambda x: ("ne", x, x),
    "isinf": lambda x: ("eq", ("abs", x), math.inf),
    "add": lambda x, y, alpha: ("maximum", x, _scaled(y, alpha)),
    "_to_copy": lambda x, *_: ("ne", x, 0),
    **{f"{kind}_{name}": spell for kind in ("logical", "bitwise") for name, spell in _LOGIC.items()},
}
_OF_ANY: dict[str, Callable[..., Expression]] = {
    "add": lambda x, y, alpha: ("add", x, _scaled(y, alpha)),
    "sub": lambda x, y, alpha: ("sub", x, _scaled(y, alpha)),
    "rsub": lambda x, y, alpha: ("sub", y, _scaled(x, alpha)),
    "mul": lambda x, y: ("mul", x, y),
    "neg": lambda x: ("mul", x, -1),
    "abs": lambda x: ("abs", x),
    "sign": lambda x: ("sub", ("lt", 0, x), ("lt", x, 0)),
    "floor": lambda x: ("floor", x),
    "ceil": _ceil,
    "trunc": _trunc,
    "minimum": lambda x, y: ("minimum", x, y),
    "maximum": lambda x, y: ("maximum", x, y),
    "clamp": _clamp,
    "hardtanh": _clamp,
    "clamp_min": lambda x, least: _clamp(x, least, None),
    "clamp_max": lambda x, most: _clamp(x, None, most),
    "where": lambda condition, x, y: ("where", condition, x, y),
    "masked_fill": lambda x, mask, value: ("where", mask, value, x),
    "zeros_like": lambda *_: 0,
    "ones_like": lambda *_: 1,
    "full_like": lambda x, value, *_: value,
    "fill": lambda x, value: value,
}
_BY_RESULT = {torch.float32: _OF_FLOATS, torch.bool: _OF_BOOLEANS, torch.int32: _OF_INTEGERS}
_BY_RESULT[torch.int64] = _OF_INTEGERS
SPELLED = {*_OF_FLOATS, *_OF_INTEGERS, *_OF_BOOLEANS, *_OF_ANY}


def recognize_pointwise(node: Node) -> None:
    is_part = calls(node, operator.getitem) and node.args[1] == 0
    call, dtype = arguments(node)[0] if is_part else node, getattr(val(node), "dtype", None)
    if not isinstance(call.target, OpOverload) or dtype not in _BY_RESULT or _is_plain_arithmetic(node):
        return
    name = str(call.target).removeprefix("aten.").partition(".")[0]
    if name == "_to_copy" and dtype != torch.bool:
        _cast(node)
        return
    if not (spell := _BY_RESULT[dtype].get(name) or _OF_ANY.get(name)):
        return
    given = list(named_arguments(call).values())
    operands = {i: as_floats(value) for i, value in enumerate(given) if isinstance(value, Node | int | float)}
    floats = {i: operand for i, operand in operands.items() if operand}
    if len(floats) < len(operands):
        return
    values = [floats[i].value if i in floats else value for i, value in enumerate(given)]
    if (expression := spell(*values)) is None:
        return
    bounds, bound = [operand.bound for operand in floats.values()], None
    if dtype in WHOLE_DTYPES and None not in bounds:
        if (bound := _bound(name, bounds)) > LARGEST_EXACT:
            return
    elif dtype in (torch.int32, torch.int64):
        return
    if dtype in (torch.int32, torch.int64):
        expression = "add", expression, 0  # an integer is never -0
    elif dtype == torch.bool and name not in _OF_BOOLEANS:
        expression = "ne", expression, 0  # it may be filled with any number
    varying = [value for value in values if isinstance(value, Node) and not is_constant(value)]
    replace_with_floats(node, insert_formula(node, expression, val(node).shape, varying), bound)


def _bound(name: str, bounds: list[Any]) -> float:
    """Of the magnitude of an op's result, and of all on the way to it."""
    if name in ("add", "sub", "rsub"):
        return (bounds[0] + bounds[1]) * max(1, bounds[2])
    return math.prod(max(1, bound) for bound in bounds) if name == "mul" else max(1, *bounds)


def _is_plain_arithmetic(node: Node) -> bool:
    is_plain = calls(node, aten.neg.default) or (node.target in ARITHMETIC and len(node.args) == 2)
    varying = [n for n in (node, *node.all_input_nodes) if not is_constant(n)]
    return is_plain and not node.kwargs and all(val(n).dtype == torch.float32 for n in varying)


def _cast(node: Node) -> None:
    if (x := as_floats(node.args[0])) is None:
        return
    if val(node).dtype == torch.float32 or (x.bound is not None and x.bound <= LARGEST_EXACT):
        replace_with_floats(node, x.value, x.bound)
    elif val(node).dtype == torch.int64:
        # Each result is a float still, but its neighbours need not be.
        whole = insert_formula(node, ("add", _trunc(x.value), 0), val(node).shape)
        replace_with_floats(node, whole, math.inf)
