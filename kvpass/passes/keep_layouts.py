from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from kvpass.passes.graph import Pass, aten, calls, insert, val
from kvpass.upstream.torch_private import OpOverload, same_sizes

_READ_STRIDES = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten.view_as_complex.default,
    aten.view.dtype,
)


class KeepLayouts(Pass):
    """return x  ->  return laid_out(x, the order of its dimensions in memory)

    A fused op may return other strides than the ops that it replaces. Where those can be seen, by the
    graph's caller or by an op that reads them, they are put back. This pass comes first.
    """

    def rewrite_graph(self, graph: Graph) -> None:
        readers = [node for node in graph.nodes if node.op == "output" or calls(node, *_READ_STRIDES)]
        for seen in dict.fromkeys(source for reader in readers for source in reader.all_input_nodes):
            if found := _whole_tensor_under(seen):
                node, order = found
                kept = insert(node.next, val(node), laid_out, node, order)
                node.replace_all_uses_with(kept, lambda user, kept=kept: user is not kept)  # type: ignore[misc]


def laid_out(x: Tensor, order: list[int]) -> Tensor:
    """With no gaps, in memory of its own."""
    if x.permute(order).is_contiguous() and x.untyped_storage().nbytes() == x.nbytes:
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _whole_tensor_under(node: Node) -> tuple[Node, list[int]] | None:
    """The nearest of the views under a node that covers all its memory, unless that is an input's."""
    views: list[Any] = [node]
    while isinstance(views[-1].target, OpOverload) and views[-1].target.is_view:
        views.append(views[-1].args[0])
    base = views[-1].meta.get("val")
    if views[-1].op != "call_function" or calls(views[-1], laid_out) or not isinstance(base, Tensor):
        return None
    for view in views if base.layout == torch.strided else ():
        if same_sizes(val(view).numel(), base.numel()) and (order := _order_in_memory(val(view))):
            return view, order
    return None


def _order_in_memory(x: Tensor) -> list[int] | None:
    """Outermost first, or None if there are gaps."""
    order: list[int] = []
    stride = 1
    while left := [dim for dim in reversed(range(x.dim())) if dim not in order]:
        # A dimension of size 1 fits anywhere.
        fitting = [dim for dim in left if same_sizes(x.stride(dim), stride) or same_sizes(x.shape[dim], 1)]
        if not fitting:
            return None
        order.insert(0, fitting[0])
        stride *= x.shape[fitting[0]]
    return order
