import functools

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
        if calls(node, aten.bmm.default):
            _rewrite_batch_of_one(node)
        if not calls(node, aten.mm.default, aten.addmm.default) or node.kwargs:
            return
        *biases, x, matrix = arguments(node)
        if is_constant(x) or not is_constant(matrix) or val(node).dtype not in FLOAT_DTYPES:
            return
        if not all(is_constant(bias) and same_sizes(val(bias).shape, val(node).shape[1:]) for bias in biases):
            return
        weight = _transposed(matrix, node)

        result = node
        if calls(x, aten.reshape.default) and len(node.users) == 1:
            unfolded, restored = x.args[0], next(iter(node.users))
            if calls(restored, aten.reshape.default) and _only_folds(unfolded, x, restored):
                x, result = unfolded, restored
        bias, is_narrow = biases[0] if biases else None, val(node).dtype != torch.float32
        replace(result, ops.Linear(x=x, weights=[weight], bias=bias, round_inputs=is_narrow))


def _rewrite_batch_of_one(node: Node) -> None:
    """bmm(x, weight.T[None]), bmm(weight[None], x.mT).mT  ->  linear(x, [weight])

    torch multiplies so if a weight needs no gradient, and `x` is not contiguous.
    """
    is_left, (left, right) = is_constant(node.args[0]), arguments(node)
    matrix, x = (left, right) if is_left else (right, left)
    if is_constant(x) or not is_constant(matrix) or not same_sizes(val(node).shape[:1], [1]):
        return
    shape = val(matrix).shape[1:]
    while val(matrix).dim() > 2 and calls(matrix, aten.reshape.default, aten.expand.default):
        matrix = arguments(matrix)[0]
    if not same_sizes(val(matrix).shape, shape) or val(node).dtype not in FLOAT_DTYPES:
        return
    linear = functools.partial(ops.Linear, bias=None, round_inputs=val(node).dtype != torch.float32)
    if is_left:
        rows = insert(node, val(x).mT, aten.permute.default, x, [0, 2, 1])
        replace(
            node,
            aten.permute.default,
            insert(node, val(node).mT, linear(x=rows, weights=[matrix])),
            [0, 2, 1],
        )
    else:
        replace(node, linear(x=x, weights=[_transposed(matrix, node)]))


def _transposed(matrix: Node, before: Node) -> Node:
    if calls(matrix, aten.permute.default):
        return arguments(matrix)[0]
    return insert(before, val(matrix).T, aten.permute.default, matrix, [1, 0])


def _only_folds(unfolded: Node, folded: Node, restored: Node) -> bool:
    """Whether the two reshapes merge the leading dimensions and split them again."""
    before, after = val(unfolded).shape, val(restored).shape
    return same_sizes(before[-1:], val(folded).shape[-1:]) and same_sizes(before[:-1], after[:-1])
