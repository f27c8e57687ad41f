import torch
from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.fuse_norms import squares_under_root
from kvpass.passes.graph import Depends, Pass, aten, both_orders, calls, depends, insert_literal, replace, val


class FuseUnitNorms(Pass):
    """x * rsqrt(sum(x**2) + eps)  ->  norm(x, eps / size, weight=size**-0.5)

    Scaling to a length of one is an RMS norm, but for a factor.
    """

    def rewrite(self, node: Node) -> None:
        if not calls(node, aten.mul.Tensor) or depends(node) != Depends.TOKENS:
            return
        for x, factor in both_orders(node):
            eps = squares_under_root(x, factor, aten.sum.dim_IntList)
            if eps is not None and val(x).dtype == val(node).dtype == torch.float32:
                size = val(x).shape[-1]
                weight = insert_literal(
                    node, torch.full([size], size**-0.5, dtype=torch.float32, device="cpu")
                )
                replace(node, ops.Norm(x=x, size=size, eps=eps / size, centred=False, weight=weight))
                return
