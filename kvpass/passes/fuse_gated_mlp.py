from torch.fx import Node

from kvpass.kernels import reference
from kvpass.passes.graph import Pass, aten, both_orders, calls, replace, same_shape_and_dtype
from kvpass.passes.linears import combination_key, combined_arguments, is_plain_linear


class FuseGatedMLP(Pass):
    """act(x @ gate) * (x @ up)  ->  gated_linear(x, [gate, up], act)

    Both products read x once, and neither is written to memory.
    """

    def rewrite(self, node: Node) -> None:
        if not calls(node, aten.mul.Tensor):
            return
        for activated, up in both_orders(node):
            if not calls(activated, reference.activate):
                continue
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
