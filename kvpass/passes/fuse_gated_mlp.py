from typing import Any

from torch.fx import Node

from kvpass.kernels import reference
from kvpass.passes.graph import Pass, aten, both_orders, calls, replace, same_shape_and_dtype
from kvpass.passes.linears import combination_key, combined_arguments, is_plain_linear


def gatings(node: Node) -> list[tuple[Any, Any]]:
    """The ways to read a node as an activation times something."""
    operands = both_orders(node) if calls(node, aten.mul.Tensor) else ()
    return [pair for pair in operands if calls(pair[0], reference.activate)]


class FuseGatedMLP(Pass):
    """act(x @ gate) * (x @ up)  ->  gated_linear(x, [gate, up], act)

    Both products read x once, and neither is written to memory.
    """

    def rewrite(self, node: Node) -> None:
        for activated, up in gatings(node):
            gate = activated.kwargs["x"]
            if (
                is_plain_linear(gate)
                and is_plain_linear(up)
                and all(len(part.users) == 1 for part in (activated, gate, up))
                and same_shape_and_dtype(gate, up)
                and combination_key(gate) == combination_key(up)
            ):
                both = combined_arguments([gate, up], node)
                replace(node, reference.gated_linear, **both, activation=activated.kwargs["activation"])
                return
