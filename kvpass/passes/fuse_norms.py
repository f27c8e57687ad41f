import operator
from typing import Any

import torch
from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.graph import (
    FLOAT_DTYPES,
    Pass,
    arguments,
    aten,
    both_orders,
    calls,
    is_constant,
    is_last_dim,
    match,
    replace,
    val,
)
from kvpass.upstream.torch_private import FUSED_RMS_NORM, named_arguments, same_sizes


class FuseNorms(Pass):
    """x * rsqrt(mean(x**2) + eps) * weight + bias  ->  norm(x, weight, bias)

    One read of x in place of six. If x is y - mean(y), it is a layer norm of y.
    """

    def rewrite(self, node: Node) -> None:
        if calls(node, operator.getitem) and node.args[1] == 0:
            _fuse_whole_norm(node, arguments(node)[0])
        elif _is_cast(node):
            _drop_casts(node)
        elif calls(node, aten.mul.Tensor):
            for x, factor in both_orders(node):
                if _fuse_scaling(node, x, factor) or _absorb(node, x, factor, is_weight=True):
                    return
        elif calls(node, aten.add.Tensor):
            for x, term in both_orders(node):
                if _absorb(node, x, term, is_weight=False):
                    return


def _fuse_whole_norm(node: Node, call: Node) -> None:
    """One that is a single ATen op already."""
    if not calls(call, aten.native_layer_norm.default, FUSED_RMS_NORM):
        return
    x, shape, *parameters, eps = arguments(call)
    if len(shape) == 1 and all(p is None or is_constant(p) for p in parameters):
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        affine = dict(zip(("weight", "bias"), parameters, strict=False))
        _replace_with_norm(node, x, eps, centred=call.target is not FUSED_RMS_NORM, **affine)


def _is_cast(node: Any) -> bool:
    return calls(node, aten._to_copy.default) and node.kwargs.keys() == {"dtype"}


def _drop_casts(node: Node) -> None:
    """Those to fp32 and back, around a norm. It computes in fp32 anyway."""
    normed = arguments(node)[0]
    if (norm := match(normed, ops.Norm)) and len(normed.users) == 1 and _is_cast(widened := norm.x):
        x = widened.args[0]
        if val(widened).dtype == torch.float32 and val(x).dtype == val(node).dtype in FLOAT_DTYPES:
            replace(node, ops.changed(norm, x=x))


def _fuse_scaling(node: Node, x: Any, factor: Any) -> bool:
    if (eps := squares_under_root(x, factor, aten.mean.dim)) is None:
        return False
    centred = calls(x, aten.sub.Tensor) and not x.kwargs and _reduced(x.args[1], aten.mean.dim) is x.args[0]
    return _replace_with_norm(node, x.args[0] if centred else x, eps, centred)


def squares_under_root(x: Any, factor: Any, reduction: Any) -> float | None:
    """The eps of rsqrt(reduction(x**2) + eps), if the factor is that."""
    is_power = calls(factor, aten.pow.Tensor_Scalar) and factor.args[1] == -0.5
    padded: Any = factor.args[0] if is_power or calls(factor, aten.rsqrt.default) else None
    for squares, eps in both_orders(padded) if calls(padded, aten.add.Tensor, aten.add.Scalar) else ():
        if isinstance(eps, float) and _is_square(_reduced(squares, reduction), x):
            return eps
    return None


def _replace_with_norm(node: Node, x: Node, eps: float, centred: bool, **affine: Node | None) -> bool:
    size = val(x).shape[-1] if val(x).dim() else None
    if not isinstance(size, int) or val(x).dtype not in FLOAT_DTYPES or is_constant(x):
        return False
    replace(node, ops.Norm(x=x, size=size, eps=eps, centred=centred, **affine))
    return True


def _reduced(node: Any, reduction: Any) -> Node | None:
    """The x of reduction(x, -1, keepdim=True)."""
    if not calls(node, reduction):
        return None
    named = named_arguments(node)
    dims = named["dim"] or []
    return named["self"] if named["keepdim"] and len(dims) == 1 and is_last_dim(node, dims[0]) else None


def _is_square(node: Any, x: Any) -> bool:
    if calls(node, aten.pow.Tensor_Scalar):
        return node.args == (x, 2)
    return calls(node, aten.mul.Tensor) and node.args == (x, x)


def _absorb(node: Node, normed: Any, vector: Any, is_weight: bool) -> bool:
    if not ((norm := match(normed, ops.Norm)) and len(normed.users) == 1 and is_constant(vector)):
        return False
    is_taken = norm.bias is not None or (is_weight and norm.weight is not None)
    if is_taken or not same_sizes(val(vector).shape, (norm.size,)) or val(node).dtype != val(normed).dtype:
        return False
    replace(node, ops.changed(norm, weight=vector) if is_weight else ops.changed(norm, bias=vector))
    return True
