"""One chain while it grows, and its call in the graph."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node

from kvpass.kernels import ops
from kvpass.kernels.chain import Chain, Heads, Link, Matrices, Part, Result, Rows, Value
from kvpass.kernels.ops.dense_attention import AppendRow, WriteRow
from kvpass.kernels.program import Program
from kvpass.passes.chains.columns import ColumnSources
from kvpass.passes.graph import val
from kvpass.upstream.torch_private import with_real_tensors


class ChainBuilder:
    def __init__(self, first: Node, takes_small_ops: bool) -> None:
        self.rows = rows = val(first).shape[:-1]
        is_flat = (
            takes_small_ops and len(rows) > 0 and all(type(size) is int and size == 1 for size in rows[1:])
        )
        self.members: dict[Node, int] = {}  # and their links
        # What reads their results, and only moves values. What is still needed then runs after the call.
        self.deferred: dict[Node, None] = {}
        self.columns = (
            ColumnSources(rows[0], val(first).device, self.deferred.__contains__) if is_flat else None
        )
        self._links: list[Link] = []
        self._inputs: dict[Any, int] = {}  # nodes, and calls to make before the chain's
        self._gathered: dict[tuple[int, ...], Value] = {}

    def computes(self, node: Any) -> bool:
        return isinstance(node, Node) and (node in self.members or node in self.deferred)

    def add(self, node: Node, op: ops.Op) -> None:
        shape = val(node).shape
        has_rows = self.columns is not None and self.columns.has_rows(node) and len(shape) > 1
        has_rows &= not isinstance(op, AppendRow)
        width = shape[1:].numel() if has_rows else shape[-1] if isinstance(shape[-1], int) else None
        self.members[node] = len(self._links)
        self._links.append(Link(op, width, sizes=tuple(shape[1:]) if has_rows else None))

    def whole(self, node: Node, width: int | None = None) -> Rows | Result:
        return Result(self.members[node]) if node in self.members else Rows(self._number(node), width)

    def heads(self, node: Node) -> Heads:
        return Heads(self._number(node))

    def matrices(self, read: Callable[..., Any], weights: list[Node]) -> Matrices:
        return Matrices(self._number((read, (tuple(weights),))))

    def computed(self, function: Callable[..., Tensor], *arguments: Any) -> Rows:
        """By torch, before the call."""
        return Rows(self._number((function, arguments)))

    def at(self, columns: Tensor) -> Value:
        """The values that have these numbers in `self.columns`."""
        assert self.columns is not None
        with with_real_tensors():
            numbers = tuple(columns.flatten().tolist())
        if numbers not in self._gathered:
            sources, own = self.columns.split(list(numbers))
            wholes = [self.whole(node, width) for node, width in sources]
            if len(wholes) == 1 and own == list(range(own[0], own[0] + len(own))):
                self._gathered[numbers] = Part(wholes[0], own[0], len(own))
            else:
                self._gathered[numbers] = Result(len(self._links))
                self._links.append(Link(ops.Gather(sources=wholes, columns=own), len(own)))
        return self._gathered[numbers]

    def emit(self, before: Node, make_program: Callable[[], Program]) -> None:
        graph, needed = before.graph, set[Node]()
        for node in (*reversed(self.deferred), *self.members):
            if any(
                user not in self.members and (user in needed or user not in self.deferred)
                for user in node.users
            ):
                needed.add(node)
        writes = {node for node, link in self.members.items() if isinstance(self._links[link].op, WriteRow)}
        for node in needed.intersection(self.members) - writes:
            self._links[self.members[node]] = self._links[self.members[node]]._replace(dtype=val(node).dtype)
        chain = Chain(self._links, make_program)

        def run_chain(inputs: list[Any]) -> Any:  # FX needs a name
            return chain(inputs)

        with graph.inserting_before(before):
            inputs = [key if isinstance(key, Node) else graph.call_function(*key) for key in self._inputs]
            results = graph.call_function(run_chain, (inputs,))
            for node, link in self.members.items():
                if node in writes:
                    node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
                elif node in needed:
                    node.replace_all_uses_with(
                        result := graph.call_function(operator.getitem, (results, link))
                    )
                    result.meta = node.meta
        for node in filter(needed.__contains__, self.deferred):
            before.prepend(node)
        for node in sorted({*self.members, *self.deferred.keys() - needed}, reverse=True):
            graph.erase_node(node)

    def _number(self, key: Any) -> int:
        return self._inputs.setdefault(key, len(self._inputs))
