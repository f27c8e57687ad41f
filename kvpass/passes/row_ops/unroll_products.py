import torch
from torch.fx import Node

from kvpass.passes.formulas import insert_formula, sum_of
from kvpass.passes.graph import Depends, Pass, arguments, aten, calls, depends, insert, replace, val

_LONGEST_SUM = 8


class UnrollProducts(Pass):
    """bmm(a, b)  ->  a[..., :1] * b[:, :1] + a[..., 1:2] * b[:, 1:2] + ...

    For short sums of two activations, as where a token's few streams are mixed by factors of its own.
    """

    def rewrite(self, node: Node) -> None:
        if not calls(node, aten.bmm.default) or val(node).dtype != torch.float32:
            return
        a, b = arguments(node)
        if min(depends(a), depends(b)) != Depends.TOKENS or not 0 < val(a).shape[2] <= _LONGEST_SUM:
            return

        def turned(x: Node) -> Node:
            return insert(node, val(x).mT, aten.permute.default, x, [0, 2, 1])

        def part(x: Node, dim: int, i: int) -> Node:
            return insert(node, val(x).narrow(dim, i, 1), aten.slice.Tensor, x, dim, i, i + 1)

        # The kernels are quickest along long runs of columns.
        is_tall = val(node).shape[1] > val(node).shape[2]
        a, b = (turned(b), turned(a)) if is_tall else (a, b)
        products = [("mul", part(a, 2, i), part(b, 1, i)) for i in range(val(a).shape[2])]
        result = insert_formula(node, sum_of(products), (val(node).mT if is_tall else val(node)).shape)
        replace(node, aten.permute.default, result, [0, 2, 1] if is_tall else [0, 1, 2])
