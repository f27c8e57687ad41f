from typing import Any

from torch.fx import Graph, Node

from kvpass.passes.graph import Pass, arguments, aten, calls, insert, replace, shaped, val
from kvpass.passes.layouts import MOVES

_Parts = tuple[Node, Node]  # real and imaginary


class SplitComplex(Pass):
    """view_as_real(view_as_complex(x) * polar(1, angle))  ->  stack(a * cos - b * sin, a * sin + b * cos)

    A rotary embedding in complex numbers then looks like any other.
    """

    def rewrite_graph(self, graph: Graph) -> None:
        self._parts: dict[Node, _Parts] = {}
        super().rewrite_graph(graph)

    def rewrite(self, node: Node) -> None:
        if calls(node, aten.view_as_real.default) and (parts := self._parts.get(arguments(node)[0])):
            replace(node, aten.stack.default, list(parts), -1)
        elif getattr(getattr(node.meta.get("val"), "dtype", None), "is_complex", False) and (
            parts := self._split(node)
        ):
            self._parts[node] = parts

    def _split(self, node: Node) -> _Parts | None:
        def real(target: Any, *args: Any) -> Node:
            return insert(node, shaped(val(node).shape, val(node).dtype.to_real()), target, *args)

        def times(x: Any, y: Any) -> Node:
            return real(aten.mul.Tensor, x, y)

        x, *others = arguments(node)
        if calls(node, aten.view_as_complex.default):
            return real(aten.select.int, x, -1, 0), real(aten.select.int, x, -1, 1)
        if calls(node, aten.polar.default) and val(others[0]).shape == val(node).shape:
            return times(x, real(aten.cos.default, *others)), times(x, real(aten.sin.default, *others))
        if not isinstance(x, Node) or x not in self._parts:
            return None
        a, b = self._parts[x]
        if calls(node, aten.view.default, *MOVES) and node.all_input_nodes == [x]:
            return real(node.target, a, *others), real(node.target, b, *others)
        if calls(node, aten.mul.Tensor) and isinstance(y := others[0], int | float):
            return times(a, y), times(b, y)
        if calls(node, aten.mul.Tensor) and others[0] in self._parts:
            c, d = self._parts[others[0]]
            return real(aten.sub.Tensor, times(a, c), times(b, d)), real(
                aten.add.Tensor, times(b, c), times(a, d)
            )
        return None
