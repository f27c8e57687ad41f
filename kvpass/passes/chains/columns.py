"""Where each value of a tensor comes from, if the tensor has a row for each of a chain's rows.

Views, slices and concatenations only move values about, so they are run on the numbers of the columns.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from kvpass.passes.graph import FLOAT_DTYPES, arguments, aten, calls, val
from kvpass.passes.keep_layouts import laid_out
from kvpass.upstream.torch_private import same_sizes, with_real_tensors

_MAX_COLUMNS = 1 << 16
_RESHAPES = aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim, aten.clone.default, laid_out


class ColumnSources:
    """Its sources' columns are numbered on, from one source to the next."""

    def __init__(self, rows: Any, device: torch.device, is_deferred: Callable[[Node], bool]) -> None:
        self._rows, self._device, self._is_deferred = rows, device, is_deferred
        self._sources: list[tuple[Node, int]] = []  # with their widths
        self._starts = [0]
        self._known: dict[tuple[Node, bool], Tensor] = {}

    def has_rows(self, node: Any) -> bool:
        """Whether its first size is the chain's rows, and the others are fixed."""
        shape = self._shape_of(node)
        return bool(shape) and same_sizes(shape[0], self._rows) and _are_fixed(shape[1:])

    def is_fixed(self, node: Any) -> bool:
        return (shape := self._shape_of(node)) is not None and _are_fixed(shape)

    def of_rows(self, node: Node) -> Tensor:
        """[1, *its other sizes]. A node that moves no values is a source."""
        if (node, True) not in self._known:
            # An earlier copy may be of values that have been written over since.
            is_clear = self._is_deferred(node) or getattr(node.target, "is_view", False)
            with with_real_tensors():
                moved = self._moved(node) if is_clear and self.only_moves(node) else None
                self._known[node, True] = (
                    self._added(node, (1, *val(node).shape[1:])) if moved is None else moved
                )
        return self._known[node, True]

    def of_constant(self, node: Node) -> Tensor:
        """For one that is the same for all rows."""
        if (node, False) not in self._known:
            with with_real_tensors():
                self._known[node, False] = self._added(node, tuple(val(node).shape))
        return self._known[node, False]

    def only_moves(self, node: Node) -> bool:
        """The values of tensors that have the rows, each within its row."""
        if not (node.op == "call_function" and self.has_rows(node) and node.args):
            return False
        first, *rest = arguments(node)
        if calls(node, aten.cat.default):
            are_alike = all(self.has_rows(part) and val(part).dtype == val(node).dtype for part in first)
            return are_alike and bool(rest) and rest[0] % val(node).dim() != 0
        if not self.has_rows(first):
            return False
        if calls(node, aten.slice.Tensor, aten.select.int):
            return bool(rest) and _are_fixed(rest, math.inf) and rest[0] % val(first).dim() != 0
        if calls(node, aten.permute.default):
            return rest[0][0] % val(first).dim() == 0
        return calls(node, *_RESHAPES) or (
            calls(node, aten.expand.default) and val(first).dim() == val(node).dim()
        )

    def split(self, columns: list[int]) -> tuple[list[tuple[Node, int]], list[int]]:
        """The sources of these, with their widths, and the columns' numbers in just those side by side."""
        owners = [bisect_right(self._starts, column) - 1 for column in columns]
        shifts, width = {}, 0
        for owner in dict.fromkeys(owners):
            shifts[owner], width = width - self._starts[owner], width + self._sources[owner][1]
        moved = [column + shifts[owner] for column, owner in zip(columns, owners, strict=True)]
        return [self._sources[owner] for owner in shifts], moved

    def _moved(self, node: Node) -> Tensor:
        (first, *rest), shape = arguments(node), (1, *val(node).shape[1:])
        if calls(node, aten.cat.default):
            return torch.cat(list(map(self.of_rows, first)), *rest)
        if calls(node, *_RESHAPES):
            return self.of_rows(first).reshape(shape)
        if calls(node, aten.expand.default):
            return self.of_rows(first).expand(shape)
        return node.target(self.of_rows(first), *rest)  # type: ignore[operator]

    def _added(self, node: Node, shape: tuple[int, ...]) -> Tensor:
        self._sources.append((node, math.prod(shape)))
        self._starts.append(self._starts[-1] + math.prod(shape))
        return torch.arange(*self._starts[-2:], device="cpu").view(shape)

    def _shape_of(self, node: Any) -> Any:
        value = node.meta.get("val") if isinstance(node, Node) else None
        is_plain = isinstance(value, Tensor) and value.dtype in FLOAT_DTYPES and value.layout == torch.strided
        return value.shape if is_plain and value.device == self._device else None  # type: ignore[union-attr]


def _are_fixed(sizes: Any, most: float = _MAX_COLUMNS) -> bool:
    return all(type(size) is int for size in sizes) and math.prod(sizes) <= most
