"""Spells ATen's reductions as sums and rankings along the last dimension, with formulas around them."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from kvpass.kernels import ops
from kvpass.kernels.program import WIDEST_NORM
from kvpass.passes.formulas import Expression, insert_formula, sum_of
from kvpass.passes.graph import arguments, aten, calls, insert, insert_op, shaped, val
from kvpass.passes.whole_numbers import LARGEST_EXACT, WHOLE_DTYPES, as_floats, replace_with_floats
from kvpass.upstream.torch_private import named_arguments

# Up to this many values that lie apart, such as a token's streams, are added where they are.
_FEW = 8


class _Runs:
    """The values that an op reduces, with the reduced dimensions last and as one."""

    def __init__(self, node: Node, x: Node, dims: list[int]) -> None:
        self._node = node
        shape = val(x).shape
        kept = [dim for dim in range(len(shape)) if dim not in dims]
        self.size = math.prod(shape[dim] for dim in dims)
        self._leading = [shape[dim] for dim in kept]
        self._lie_apart = kept != list(range(len(kept)))
        if self._lie_apart:
            x = insert(node, val(x).permute(kept + dims), aten.permute.default, x, kept + dims)
        self.x = x if len(dims) == 1 else _reshaped(node, x, [*self._leading, self.size])

    def each(self, expression: Expression) -> Node:
        return self._computed(expression, self.size)

    def result(self, expression: Expression) -> Node:
        return self._computed(expression, 1)

    def _computed(self, expression: Expression, size: int) -> Node:
        is_done = isinstance(expression, Node)
        return expression if is_done else insert_formula(self._node, expression, [*self._leading, size])

    def sum(self, expression: Expression) -> Expression:
        x, one = self.each(expression), shaped([*self._leading, 1])
        if not self._lie_apart or self.size > _FEW:
            return insert_op(self._node, ops.SumRuns(x=x, size=self.size))
        parts = [insert(self._node, one, aten.slice.Tensor, x, -1, i, i + 1) for i in range(self.size)]
        return sum_of(parts)

    def mean(self) -> Expression:
        return "div", self.sum(self.x), self.size

    def variance(self, correction: float | None) -> Expression:
        deviation = "sub", self.x, self.result(self.mean())
        count = max(0, self.size - (1 if correction is None else correction))
        return "div", self.sum(("mul", deviation, deviation)), count

    def norm(self, order: float) -> Expression:
        if order == 2:
            return "sqrt", self.sum(("mul", self.x, self.x))
        return self.sum(("abs", self.x)) if order == 1 else None

    def top(self, largest: bool, count: int = 1) -> tuple[Node, Node]:
        """The values and their places."""
        ranked = self.x if largest else self.each(("mul", self.x, -1))
        places = insert_op(self._node, ops.TopPlaces(x=ranked, size=self.size, count=count))
        return insert(self._node, val(places), ops.Take(x=self.x, places=places, size=self.size)), places


# Each is given the runs and the op's arguments. Its result has one value for each run.
_REDUCTIONS: dict[Any, Callable[[_Runs, dict[str, Any]], Expression]] = {
    aten.sum.dim_IntList: lambda runs, _: runs.sum(runs.x),
    aten.mean.dim: lambda runs, _: runs.mean(),
    aten.var.correction: lambda runs, given: runs.variance(given["correction"]),
    aten.std.correction: lambda runs, given: ("sqrt", runs.variance(given["correction"])),
    aten.linalg_vector_norm.default: lambda runs, given: runs.norm(given["ord"]),
    aten.any.dim: lambda runs, _: ("ne", runs.sum(("ne", runs.x, 0)), 0),
    aten.all.dim: lambda runs, _: ("eq", runs.sum(("eq", runs.x, 0)), 0),
    aten.amax.default: lambda runs, _: runs.top(True)[0],
    aten.amin.default: lambda runs, _: runs.top(False)[0],
    aten.argmax.default: lambda runs, _: runs.top(True)[1],
    aten.argmin.default: lambda runs, _: runs.top(False)[1],
}
# These yield values and their places.
_RANKINGS: dict[Any, Callable[[_Runs, dict[str, Any]], tuple[Node, Node]]] = {
    aten.max.dim: lambda runs, _: runs.top(True),
    aten.min.dim: lambda runs, _: runs.top(False),
    aten.topk.default: lambda runs, given: runs.top(given["largest"], given["k"]),
}
REDUCTIONS = {aten._softmax.default, *_REDUCTIONS, *_RANKINGS}


def recognize_reduction(node: Node) -> None:
    given = named_arguments(node)
    x, dims = (
        as_floats(given["self"]),
        given["dim"] if isinstance(given["dim"], list | tuple) else [given["dim"]],
    )
    if x is None or not val(x.value).dim() or not val(x.value).numel() or not dims or None in dims:
        return
    dims = sorted(dim % val(x.value).dim() for dim in dims)
    runs = _Runs(node, x.value, dims)
    bound = runs.size * max(1, x.bound or 0)  # of a sum, and of a place
    if bound > LARGEST_EXACT or given.get("dtype") not in (None, torch.float32):
        return
    if runs.size > WIDEST_NORM and not calls(node, aten.sum.dim_IntList, aten._softmax.default):
        return
    if node.target in _RANKINGS:
        if given.get("k") != 0 and all(calls(item, operator.getitem) for item in node.users):
            results = _RANKINGS[node.target](runs, given)
            for item in list(node.users):
                _put_back(item, results[arguments(item)[1]], dims[0], bound)
    elif calls(node, aten._softmax.default):
        _put_back(node, insert_op(node, ops.Softmax(x=runs.x, size=runs.size)), dims[0], bound)
    elif val(node).dtype in (torch.float32, *WHOLE_DTYPES) and (
        expression := _REDUCTIONS[node.target](runs, given)
    ):
        replace_with_floats(node, _reshaped(node, runs.result(expression), val(node).shape), bound)


def _put_back(node: Node, result: Node, dim: int, bound: float) -> None:
    """Its last dimension goes to where the reduced one was."""
    if dim != (last := val(result).dim() - 1):
        order = [*range(dim), last, *range(dim, last)]
        result = insert(node, val(result).permute(order), aten.permute.default, result, order)
    replace_with_floats(node, _reshaped(node, result, val(node).shape), bound)


def _reshaped(before: Node, x: Node, shape: Any) -> Node:
    is_same = list(val(x).shape) == list(shape)
    return x if is_same else insert(before, shaped(shape), aten.reshape.default, x, list(shape))
