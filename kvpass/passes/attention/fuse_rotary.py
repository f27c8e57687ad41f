from typing import NamedTuple

import numpy as np
import torch
from torch.fx import Graph, Node

from kvpass.kernels import ops
from kvpass.passes.attention.columns import selection
from kvpass.passes.graph import (
    Depends,
    Pass,
    ancestors,
    calls,
    depends,
    evaluate,
    insert,
    insert_literal,
    is_constant,
    match,
    op_of,
    val,
)
from kvpass.passes.layouts import insert_columns, width

_NO_FACTOR = -1


class _Terms(NamedTuple):
    """Column j sums token column inputs[i, j] * position column factors[i, j] * scales[i, j] over i."""

    inputs: np.ndarray
    factors: np.ndarray
    scales: np.ndarray

    @property
    def rotates(self) -> bool:
        return bool((self.factors != _NO_FACTOR).any())

    def padded(self, count: int) -> "_Terms":
        """With terms of scale 0 added, up to `count`."""
        more = ((0, count - len(self.scales)), (0, 0))
        return _Terms(
            np.pad(self.inputs, more, "edge"), np.pad(self.factors, more, "edge"), np.pad(self.scales, more)
        )


class FuseRotary(Pass):
    """store_kv(k * cos + rotate_half(k) * sin)  ->  store_kv(k, cos, sin), and so for attend's queries

    Whatever its spelling, a rotary embedding makes each column of a head from two columns of that head,
    weighted by position, and alike in all heads. That is what is matched.
    """

    def rewrite_graph(self, graph: Graph) -> None:
        self._first_column: dict[Node, int] = {}  # numbers the columns of the values met, consecutively
        self._columns = 0
        super().rewrite_graph(graph)

    def rewrite(self, node: Node) -> None:
        if not isinstance(op := op_of(node), ops.StoreKV | ops.Attend):
            return
        terms = self._expand(op.k if isinstance(op, ops.StoreKV) else op.q)
        if not terms.rotates or len(terms.scales) > 2:
            return
        size = val(op.keys).shape[2]
        inputs, factors, scales = (
            array.reshape(2, -1, size) for array in terms.padded(2)
        )  # [2, heads, size]
        head_starts = inputs.min(axis=(0, 2))[:, None]
        within = inputs - head_starts
        alike_in_all_heads = all((array == array[:, :1]).all() for array in (within, factors, scales))
        if not alike_in_all_heads or within.max() != size - 1:
            return
        cos, sin = (self._table(node, factors[i, 0], scales[i, 0]) for i in range(2))
        heads = self._take(node, (head_starts + np.arange(size)).flatten())
        op = ops.changed(op, k=heads) if isinstance(op, ops.StoreKV) else ops.changed(op, q=heads)
        first, second = within[:, 0].tolist()
        node.kwargs = vars(ops.changed(op, cos=cos, sin=sin, first=first, second=second))

    def _expand(self, node: Node) -> _Terms:
        """A token value in terms of the values before its rotation, as far back as this pass can follow."""
        if calls(node, ops.Narrow, ops.Gather):
            sources, columns = selection(node)
            if all(depends(source) == Depends.TOKENS for source in sources):
                parts = [self._expand(source) for source in sources]
                count = max(len(part.scales) for part in parts)
                joined = zip(*(part.padded(count) for part in parts), strict=True)
                return _Terms(*(np.hstack(arrays)[:, columns] for arrays in joined))
        elif (op := match(node, ops.Arithmetic)) and (
            terms := self._expand_arithmetic(op.x, op.y, op.operation)
        ):
            return terms
        columns = self._numbered(node)[None]
        return _Terms(columns, np.full_like(columns, _NO_FACTOR), np.ones(columns.shape))

    def _expand_arithmetic(self, x: Node, y: Node, operation: str) -> _Terms | None:
        if operation == "mul":
            factor, x = sorted((x, y), key=depends)
            if depends(factor) == Depends.POSITION and not (terms := self._expand(x)).rotates:
                return terms._replace(
                    factors=np.broadcast_to(self._position_columns(factor), terms.inputs.shape)
                )
            # Only numbers in the code may enter the table's literals: weights change under a stored plan.
            if is_constant(factor) and all(n.op != "placeholder" for n in ancestors([factor])):
                terms = self._expand(x)
                return terms._replace(scales=terms.scales * evaluate(factor).numpy())
        elif operation in ("add", "sub") and depends(x) == depends(y) == Depends.TOKENS:
            left, right = self._expand(x), self._expand(y)
            if left.rotates and right.rotates:
                right = right._replace(scales=-right.scales) if operation == "sub" else right
                return _Terms(*map(np.vstack, zip(left, right, strict=True)))
        return None

    def _position_columns(self, node: Node) -> np.ndarray:
        if calls(node, ops.Narrow, ops.Gather):
            sources, columns = selection(node)
            return np.hstack([self._position_columns(source) for source in sources])[columns]
        return self._numbered(node)

    def _numbered(self, node: Node) -> np.ndarray:
        if node not in self._first_column:
            self._first_column[node] = self._columns
            self._columns += width(node)
        return self._first_column[node] + np.arange(width(node))

    def _table(self, before: Node, factors: np.ndarray, scales: np.ndarray) -> Node:
        if (factors == _NO_FACTOR).any():
            ones = insert_literal(before, torch.ones(1, 1, dtype=torch.float32, device="cpu"))
            factors = np.where(factors == _NO_FACTOR, self._numbered(ones), factors)
        taken = self._take(before, factors)
        row = insert_literal(before, torch.from_numpy(scales[None]).float())
        return insert(before, val(taken), ops.Arithmetic(x=taken, y=row, operation="mul"))

    def _take(self, before: Node, numbers: np.ndarray) -> Node:
        """A value that holds the numbered columns."""
        sources = [
            node
            for node, first in self._first_column.items()
            if ((first <= numbers) & (numbers < first + width(node))).any()
        ]
        columns = np.searchsorted(np.hstack([self._numbered(source) for source in sources]), numbers)
        return insert_columns(before, sources, columns)
