from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from kvpass.kernels.ops.rowwise import ACTIVATIONS, Activate
from kvpass.passes.graph import FLOAT_DTYPES, Pass, evaluate, is_constant, replace, same_shape_and_dtype, val
from kvpass.upstream.torch_private import OpOverload, with_real_tensors

_MAX_OPS = 16


class RecognizeActivations(Pass):
    """0.5 * x * (1 + tanh(0.798 * (x + 0.0447 * x**3)))  ->  activate(x, "gelu_tanh")

    Models spell one function in many ways, so pointwise ops of one input are identified by their values.
    """

    @with_real_tensors()  # torch.compile runs its backends on fake ones
    def rewrite_graph(self, graph: Graph) -> None:
        # Dense where activations bend, and far out, where a clipped one shows itself.
        near = torch.linspace(-12, 12, 481, dtype=torch.float64, device="cpu")
        far = torch.logspace(1, 9, 17, dtype=torch.float64, device="cpu")
        self._samples = torch.cat([near, far, -far])
        self._known = {name: f(self._samples) for name, f in ACTIVATIONS.items() if name != "identity"}
        # From the end, so that the longest spelling is found before any of its parts.
        for node in reversed(graph.nodes):
            if node.users:
                self.rewrite(node)

    def rewrite(self, node: Node) -> None:
        for x in reversed(list(_sole_inputs(node))):
            if val(x).dtype in FLOAT_DTYPES and same_shape_and_dtype(x, node):
                name = self._identify(evaluate(node, {x: self._samples}))
                if name is not None:
                    replace(node, Activate(x=x, activation=name))
                    return

    def _identify(self, values: Tensor) -> str | None:
        for name, known in self._known.items():
            if torch.allclose(values.double(), known, rtol=1e-7, atol=1e-7):
                return name
        return None


def _sole_inputs(node: Node) -> Iterator[Node]:
    """Each earlier value of which `node` is a pointwise function, nearest first."""
    frontier = {node}
    for _ in range(_MAX_OPS):
        latest = max(frontier)
        if not _is_pointwise(latest):
            return
        frontier = (frontier - {latest}) | set(latest.all_input_nodes)
        if len(frontier) == 1:
            yield from frontier


def _is_pointwise(node: Node) -> bool:
    return (
        isinstance(node.target, OpOverload)
        and torch.Tag.pointwise in node.target.tags
        and not is_constant(node)
        and all(isinstance(n.meta.get("val"), Tensor) for n in node.all_input_nodes)
    )
