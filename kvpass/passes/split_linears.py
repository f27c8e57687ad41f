from typing import Any

from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.graph import Pass, aten, calls, insert, is_last_dim, replace, val
from kvpass.passes.linears import plain_linear
from kvpass.upstream.torch_private import named_arguments


class SplitLinears(Pass):
    """linear(x, [w])[..., a:b]  ->  linear(x, [w[a:b]])

    Some checkpoints store gate and up as one matrix. Split, they look like any other model's, and
    what is not fused is merged again later.
    """

    def rewrite(self, node: Node) -> None:
        if not (linear := plain_linear(node)) or not all(map(_slices_columns, node.users)):
            return
        if sum(val(user).shape[-1] for user in node.users) > val(node).shape[-1]:
            return
        for user in list(node.users):
            named = named_arguments(user)
            rows = slice(named["start"], named["end"])
            weight, bias = (
                whole and insert(user, val(whole)[rows], aten.slice.Tensor, whole, 0, rows.start, rows.stop)
                for whole in (linear.weights[0], linear.bias)
            )
            replace(user, ops.changed(linear, weights=[weight], bias=bias))


def _slices_columns(node: Any) -> bool:
    if not calls(node, aten.slice.Tensor) or len(node.all_input_nodes) > 1:
        return False
    named = named_arguments(node)
    return is_last_dim(node, named["dim"]) and named["step"] == 1
