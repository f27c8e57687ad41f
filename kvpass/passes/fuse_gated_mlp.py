from typing import Any

from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.graph import Pass, aten, both_orders, calls, match, replace, same_shape_and_dtype
from kvpass.passes.linears import combination_key, combined, plain_linear


def gatings(node: Node) -> list[tuple[ops.Activate, Node, Any]]:
    """The ways to read a node as an activation, in its node, times something."""
    operands = both_orders(node) if calls(node, aten.mul.Tensor) else ()
    return [(op, left, right) for left, right in operands if (op := match(left, ops.Activate))]


class FuseGatedMLP(Pass):
    """act(x @ gate) * (x @ up)  ->  gated_linear(x, [gate, up], act)

    Both products read x once, and neither is written to memory.
    """

    def rewrite(self, node: Node) -> None:
        for activate, activated, up in gatings(node):
            gate = activate.x
            if (
                plain_linear(gate)
                and plain_linear(up)
                and all(len(part.users) == 1 for part in (activated, gate, up))
                and same_shape_and_dtype(gate, up)
                and combination_key(gate) == combination_key(up)
            ):
                both = vars(combined([gate, up], node))
                replace(node, ops.GatedLinear(**both, activation=activate.activation))
                return
