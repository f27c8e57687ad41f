from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from kvpass.errors import Unsupported
from kvpass.kernels.interpreter import NARROW_DTYPES
from kvpass.passes.graph import Pass, arguments, aten, calls, shaped, val


class WidenActivations(Pass):
    """to(x, bfloat16), to(x, float32)  ->  x

    A 16-bit model rounds after every op to save memory traffic that fused kernels do not have. Here
    only its weights and KV stay 16-bit.
    """

    preserves_computation = False

    def rewrite_graph(self, graph: Graph) -> None:
        self._stored = {val(node).dtype for node in graph.find_nodes(op="placeholder")}
        super().rewrite_graph(graph)

    def rewrite(self, node: Node) -> None:
        if node.kwargs.get("dtype") in NARROW_DTYPES:
            if node.kwargs["dtype"] not in self._stored:
                raise Unsupported(
                    f"the model rounds to {node.kwargs['dtype']}, which is not its weights' dtype"
                )
            node.update_kwarg("dtype", torch.float32)
        node.meta["val"] = map_aggregate(node.meta["val"], _widened)
        if calls(node, aten._to_copy.default) and _widened(val(arguments(node)[0])).dtype == val(node).dtype:
            node.replace_all_uses_with(arguments(node)[0])


def _widened(value: Any) -> Any:
    return shaped(value.shape) if isinstance(value, Tensor) and value.dtype in NARROW_DTYPES else value
