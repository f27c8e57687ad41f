"""Integers and booleans are held as floats, as far as that is exact.

Such a value becomes a cast of its floats. Ops that have kernels read past the cast, so it stays only for
those that have none.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kvpass.passes.graph import FLOAT_DTYPES, Depends, aten, depends, evaluate, insert, replace, shaped, val
from kvpass.passes.token_ids import are_token_ids, vocabulary

WHOLE_DTYPES = (torch.bool, torch.int32, torch.int64)
# Up to here floats hold every integer, and no quotient of two is rounded up to a whole number.
LARGEST_EXACT = 1 << 23


class Floats(NamedTuple):
    value: Any  # a node or a number
    bound: float | None = None  # of its magnitude, if it stands for integers or booleans


def as_floats(value: Any) -> Floats | None:
    """A node or a number as an operand of the kernels, if it can be one."""
    if isinstance(value, int | float):
        return Floats(value, abs(value) if isinstance(value, int) else None)
    if not isinstance(value, Node):
        return None
    if "bound" in value.meta:
        return Floats(value.args[0], value.meta["bound"])
    like, follows_from = val(value), depends(value)
    if like.dtype == torch.float32:
        return Floats(value)
    if follows_from == Depends.TOKENS:
        return _ids_as_floats(value) if are_token_ids(value) else None
    # As in torch, a float64 with no dimensions does not widen what it meets.
    if like.dtype in FLOAT_DTYPES or (like.dtype == torch.float64 and not like.dim()):
        bound = None
    elif like.dtype not in WHOLE_DTYPES:
        return None
    elif like.dtype == torch.bool:
        bound = 1.0
    else:
        bound = float(evaluate(value).double().abs().max()) if follows_from == Depends.WEIGHTS else math.inf
    cast = insert(_after(value), shaped(like.shape), aten._to_copy.default, value, dtype=torch.float32)
    return Floats(cast, bound)


def _after(node: Node) -> Node:
    """The inputs stay together."""
    while (node := node.next).op == "placeholder":
        pass
    return node


def _ids_as_floats(ids: Node) -> Floats | None:
    """They are looked up, in a table of their own numbers."""
    if not 0 < (count := vocabulary(ids.graph)) <= LARGEST_EXACT:
        return None
    at, shape = _after(ids), val(ids).shape
    numbers = insert(
        at, shaped([count]), aten.arange.default, count, dtype=torch.float32, device=torch.device("cpu")
    )
    table = insert(at, shaped([count, 1]), aten.unsqueeze.default, numbers, 1)
    rows = insert(at, shaped([*shape, 1]), aten.embedding.default, table, ids)
    return Floats(insert(at, shaped(shape), aten.reshape.default, rows, list(shape)), count)


def replace_with_floats(node: Node, floats: Node, bound: float | None = None) -> None:
    if (dtype := val(node).dtype) == torch.float32:
        node.replace_all_uses_with(floats)
    else:
        cast = replace(node, aten._to_copy.default, floats, dtype=dtype)
        cast.meta["bound"] = 1 if dtype == torch.bool else bound
