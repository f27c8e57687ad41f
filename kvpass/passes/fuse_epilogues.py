from torch.fx import Node

from kvpass.kernels import reference
from kvpass.passes.graph import (
    Pass,
    aten,
    both_orders,
    calls,
    is_constant,
    keywords,
    replace,
    same_shape_and_dtype,
)
from kvpass.passes.linears import is_plain_linear


class FuseEpilogues(Pass):
    """act(linear(x)) + residual  ->  linear(x, activation=act, residual=residual)

    The sums are finished while they are still in the cache.
    """

    def rewrite(self, node: Node) -> None:
        if calls(node, reference.activate):
            linear = keywords(node)["x"]
            if is_plain_linear(linear) and len(linear.users) == 1:
                replace(node, reference.linear, **keywords(linear), activation=node.kwargs["activation"])
        elif calls(node, aten.add.Tensor):
            # The later operand first, so that the product moves as little as possible.
            for linear, residual in sorted(filter(_can_fuse, both_orders(node)), reverse=True)[:1]:
                replace(node, reference.linear, **keywords(linear), residual=residual)


def _can_fuse(operands: tuple[Node, Node]) -> bool:
    linear, residual = operands
    return (
        calls(linear, reference.linear)
        and "residual" not in linear.kwargs
        and len(linear.users) == 1
        and isinstance(residual, Node)
        and residual is not linear
        and not is_constant(residual)
        and hasattr(residual.meta["val"], "shape")
        and same_shape_and_dtype(linear, residual)
    )
