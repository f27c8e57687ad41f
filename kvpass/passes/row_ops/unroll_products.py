import torch
from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.formulas import insert_formula, sum_of
from kvpass.passes.graph import (
    Depends,
    Pass,
    arguments,
    aten,
    calls,
    depends,
    find_input,
    insert,
    insert_op,
    is_constant,
    replace,
    shaped,
    val,
)

_LONGEST_SUM, _MOST_HEADS = 8, 32


class UnrollProducts(Pass):
    """bmm(x, weights)  ->  stack([linear(x[0], [weights[0].T]), ...])
    bmm(a, b)  ->  a[..., :1] * b[:, :1] + a[..., 1:2] * b[:, 1:2] + ...

    The first is for a matrix for each head. The second is for short sums of two activations, as where a
    token's few streams are mixed by factors of its own.
    """

    def rewrite(self, node: Node) -> None:
        if not calls(node, aten.bmm.default, aten.baddbmm.default) or node.kwargs:
            return
        if depends(node) != Depends.TOKENS or val(node).dtype != torch.float32:
            return
        *terms, a, b = arguments(node)
        batch, tokens = len(val(node)), val(find_input(node.graph, "token_ids")).numel()
        if min(depends(a), depends(b)) == Depends.TOKENS and 0 < val(a).shape[2] <= _LONGEST_SUM:
            # The kernels are quickest along long runs of columns.
            unrolled, is_turned = _by_terms, val(node).shape[1] > val(node).shape[2]
        elif is_constant(a) != is_constant(b) and batch <= _MOST_HEADS and batch % tokens:
            unrolled, is_turned = _by_heads, is_constant(a)
        else:
            return
        a, b = (_turned(node, b), _turned(node, a)) if is_turned else (a, b)
        product = _turned(node, unrolled(node, a, b)) if is_turned else unrolled(node, a, b)
        if terms:
            replace(node, aten.add.Tensor, product, *terms)
        else:
            node.replace_all_uses_with(product)


def _turned(before: Node, x: Node) -> Node:
    order = [*range(val(x).dim() - 2), -1, -2]
    return insert(before, shaped(val(x).shape).mT, aten.permute.default, x, order)


def _by_terms(before: Node, a: Node, b: Node, /) -> Node:
    def part(x: Node, dim: int, i: int) -> Node:
        return insert(before, val(x).narrow(dim, i, 1), aten.slice.Tensor, x, dim, i, i + 1)

    products = [("mul", part(a, 2, i), part(b, 1, i)) for i in range(val(a).shape[2])]
    return insert_formula(before, sum_of(products), [*val(a).shape[:2], val(b).shape[2]])


def _by_heads(before: Node, x: Node, weights: Node, /) -> Node:
    def head(whole: Node, i: int) -> Node:
        return insert(before, shaped(val(whole).shape[1:]), aten.select.int, whole, 0, i)

    heads = range(len(val(x)))
    parts = [
        insert_op(before, ops.Linear(x=head(x, i), weights=[_turned(before, head(weights, i))]))
        for i in heads
    ]
    return insert(before, shaped([len(parts), *val(parts[0]).shape]), aten.stack.default, parts)
