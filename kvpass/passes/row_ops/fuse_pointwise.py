from typing import Any

import numpy as np
from torch.fx import Graph, Node

from kvpass.kernels import constants, ops
from kvpass.kernels.ops.pointwise import MAX_TERMS, Read
from kvpass.passes.formulas import Terms
from kvpass.passes.graph import Depends, Pass, aten, calls, depends, is_constant, op_of, replace
from kvpass.passes.layouts import width

_FEW = 32  # values, that cost less to compute again than an instruction does
# What makes a row of a number.
_SPREADS = (aten.expand.default, aten.select.int, aten.reshape.default, aten._to_copy.default)


class FusePointwise(Pass):
    """(clamp(gather(y)) + 1) * act(clamp(gather(y)))  ->  pointwise(y)

    One instruction, and one pass over memory, in place of seven. Each term is rounded as it was.
    """

    def rewrite_graph(self, graph: Graph) -> None:
        # Without a formula there is little to gain, and a plan's text names the KV that users have cached.
        if graph.find_nodes(op="call_function", target=ops.Pointwise):
            super().rewrite_graph(graph)

    def rewrite(self, node: Node) -> None:
        while _is_pointwise(node):
            candidates = (_Fusion(node, n).formula() for n in node.all_input_nodes if _may_inline(n))
            if (formula := next(filter(None, candidates), None)) is None:
                return
            old, node = node, replace(node, formula)
            _erase_unused(old)


def _is_pointwise(node: Node) -> bool:
    return calls(node, ops.Pointwise, ops.Arithmetic, ops.Activate) and depends(node) == Depends.TOKENS


def _may_inline(source: Node) -> bool:
    if calls(source, ops.Narrow):
        # It costs nothing, but may hide what does. The embeddings are where `inputs_embeds` are written.
        whole = op_of(source).x
        return not source.meta.get("is_embeddings") and (_is_pointwise(whole) or calls(whole, ops.Gather))
    return (calls(source, ops.Gather) and not is_constant(source)) or (
        _is_pointwise(source) and len(source.users) == 1
    )


def _erase_unused(node: Node) -> None:
    """At once, as what has one reader left may be inlined next."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for source in inputs:
        if not source.users and (_is_pointwise(source) or calls(source, ops.Narrow, ops.Gather)):
            _erase_unused(source)


class _NotEvenlySpaced(Exception):
    pass


class _Fusion:
    """A node's formula, in which what it read of `inlined` is computed in place."""

    def __init__(self, node: Node, inlined: Node) -> None:
        self._node, self._inlined = node, inlined
        self._terms = Terms()
        self._wanted: set[bytes] = set()  # the lists of columns that are read of `inlined`

    def formula(self) -> ops.Pointwise | None:
        outputs = width(self._node)
        try:
            last = self._computed(self._node, np.arange(outputs))
        except _NotEvenlySpaced:
            return None
        sources, terms = self._terms.sources, self._terms.terms
        repeats_work = _is_pointwise(self._inlined) and len(self._wanted) * outputs > max(
            _FEW, width(self._inlined)
        )
        has_rows = any(depends(source) == Depends.TOKENS for source in sources)
        if not self._wanted or repeats_work or not has_rows or not last + 1 == len(terms) <= MAX_TERMS:
            return None
        return ops.Pointwise(sources=sources, terms=terms, outputs=outputs)

    def _computed(self, node: Node, columns: np.ndarray) -> int:
        """The place of the term that is these columns of the node."""
        op = op_of(node)
        if isinstance(op, ops.Narrow):
            return self._read(op.x, columns + op.start)
        if isinstance(op, ops.Gather):
            columns = np.array(op.columns)[columns]
            for source in op.sources:
                if columns.min() >= 0 and columns.max() < width(source):
                    return self._read(source, columns)
                columns = columns - width(source)
            raise _NotEvenlySpaced
        if isinstance(op, ops.Activate):
            return self._terms.term(op.activation, self._read(op.x, columns))
        if isinstance(op, ops.Arithmetic):
            return self._terms.term(op.operation, self._read(op.x, columns), self._read(op.y, columns))
        places: list[int] = []
        for function, *arguments in op.terms:
            if function == "read":
                read = Read(*arguments)
                places.append(self._read(op.sources[read.source], read.of(columns)))
            else:
                given = arguments if function == "number" else [places[place] for place in arguments]
                places.append(self._terms.term(function, *given))
        return places[-1]

    def _read(self, node: Node, columns: np.ndarray) -> int:
        if node is self._inlined:
            self._wanted.add(columns.tobytes())
            return self._computed(node, columns)
        if (number := _number_in(node)) is not None:
            return self._terms.term("number", float(number))
        return self._terms.term("read", *_spacing(self._terms.source(node), columns))


def _number_in(row: Any) -> float | None:
    while calls(row, *_SPREADS):
        row = row.args[0]
    return (
        row.kwargs["values"][0] if calls(row, constants.literal) and len(row.kwargs["values"]) == 1 else None
    )


def _spacing(source: int, columns: np.ndarray) -> Read:
    start, steps = int(columns[0]), np.diff(columns)
    stride = int(steps[0]) if len(steps) else 0
    run = int(np.append(steps != stride, True).argmax()) + 1
    read = Read(source, start, run, int(columns[run % len(columns)]) - start, stride)
    if min(read) < 0 or len(columns) % run or not np.array_equal(read.of(np.arange(len(columns))), columns):
        raise _NotEvenlySpaced
    return read
