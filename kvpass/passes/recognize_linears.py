import torch
from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.graph import FLOAT_DTYPES, Pass, arguments, aten, calls, insert, is_constant, replace, val
from kvpass.upstream.torch_private import same_sizes


class RecognizeLinears(Pass):
    """reshape(addmm(bias, reshape(x), weight.T))  ->  linear(x, [weight], bias)

    Any product with a matrix made from weights is a linear, however the matrix is stored.
    """

    def rewrite(self, node: Node) -> None:
        if not calls(node, aten.mm.default, aten.addmm.default) or node.kwargs:
            return
        *biases, x, matrix = arguments(node)
        if is_constant(x) or not is_constant(matrix) or val(node).dtype not in FLOAT_DTYPES:
            return
        if not all(is_constant(bias) and same_sizes(val(bias).shape, val(node).shape[1:]) for bias in biases):
            return
        if calls(matrix, aten.permute.default):
            weight = matrix.args[0]
        else:
            weight = insert(node, val(matrix).T, aten.permute.default, matrix, [1, 0])

        result = node
        if calls(x, aten.reshape.default) and len(node.users) == 1:
            unfolded, restored = x.args[0], next(iter(node.users))
            if calls(restored, aten.reshape.default) and _only_folds(unfolded, x, restored):
                x, result = unfolded, restored
        bias, is_narrow = biases[0] if biases else None, val(node).dtype != torch.float32
        replace(result, ops.Linear(x=x, weights=[weight], bias=bias, round_inputs=is_narrow))


def _only_folds(unfolded: Node, folded: Node, restored: Node) -> bool:
    """Whether the two reshapes merge the leading dimensions and split them again."""
    before, after = val(unfolded).shape, val(restored).shape
    return same_sizes(before[-1:], val(folded).shape[-1:]) and same_sizes(before[:-1], after[:-1])
