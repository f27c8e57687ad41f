from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.graph import (
    Pass,
    aten,
    both_orders,
    calls,
    is_constant,
    match,
    replace,
    same_shape_and_dtype,
)
from kvpass.passes.linears import plain_linear


class FuseEpilogues(Pass):
    """act(linear(x)) + residual  ->  linear(x, activation=act, residual=residual)

    The sums are finished while they are still in the cache.
    """

    def rewrite(self, node: Node) -> None:
        if activate := match(node, ops.Activate):
            if (linear := plain_linear(activate.x)) and len(activate.x.users) == 1:
                replace(node, ops.changed(linear, activation=activate.activation))
        elif calls(node, aten.add.Tensor):
            # The later operand first, so that the product moves as little as possible.
            for product, residual in sorted(filter(_can_fuse, both_orders(node)), reverse=True):
                if (linear := match(product, ops.Linear)) and linear.residual is None:
                    replace(node, ops.changed(linear, residual=residual))
                    return


def _can_fuse(operands: tuple[Node, Node]) -> bool:
    linear, residual = operands
    return (
        calls(linear, ops.Linear)
        and len(linear.users) == 1
        and isinstance(residual, Node)
        and residual is not linear
        and not is_constant(residual)
        and hasattr(residual.meta["val"], "shape")
        and same_shape_and_dtype(linear, residual)
    )
