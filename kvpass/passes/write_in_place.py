from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from kvpass.passes.graph import Pass, arguments, aten, calls, replace
from kvpass.upstream.torch_private import OpOverload


def _write_slice(whole: Tensor, part: Tensor, *where: Any, **named: Any) -> Tensor:
    aten.slice(whole, *where, **named).copy_(part)
    return whole


def _write_row(whole: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    whole.select(dim, index).copy_(part)
    return whole


_IN_PLACE: dict[Any, Callable[..., Tensor]] = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.slice_scatter.default: _write_slice,
    aten.select_scatter.default: _write_row,
}


class WriteInPlace(Pass):
    """cache.copy_(index_put(cache, ...))  ->  cache.index_put_(...)

    torch hands over a graph in which a write to a static cache copies all of it, twice. This pass comes
    last, as the others take it that no value changes.
    """

    def transform(self, graph_module: Any) -> Any:
        # Without the base's sweep, which would drop a write whose result nothing reads.
        self.rewrite_graph(graph_module.graph)
        return graph_module

    def rewrite_graph(self, graph: Graph) -> None:
        for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
            cache, new = arguments(copy)[:2]
            if calls(new, *_IN_PLACE) and new.args[0] is cache and _is_last_to_read(new, cache, copy):
                replace(new, _IN_PLACE[new.target], *new.args, **new.kwargs)
                copy.replace_all_uses_with(cache)
                graph.erase_node(copy)
                graph.erase_node(new)


def _is_last_to_read(write: Node, cache: Node, copy: Node) -> bool:
    """Whether the old contents are done with by then, under any view of them."""
    readers = [user for user in cache.users if user not in (write, copy)]
    for reader in readers:
        if not reader < write:
            return False
        if not isinstance(reader.target, OpOverload) or reader.target.is_view:
            readers += reader.users
    return True
