"""Runs any code in fp32 or fp64, whatever dtypes it asks for, and keeps no upcast copy of a matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from kvpass.passes.graph import aten
from kvpass.upstream.torch_private import GROUPED_MM, TO_COPY, OpOverload, TorchDispatchMode, is_composite
from kvpass.weights.packed_tensor import PackedTensor, grouped_mm, product_by_runs
from kvpass.weights.read_only import unpacked

# These take a few rows of a matrix, which are upcast afterwards.
_LOOKUPS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default)


class UpcastMode(TorchDispatchMode):
    """Every result is upcast, so a 16-bit or packed matrix is a weight. It stays so until an op reads it.

    Use it in inference mode, where an op arrives before torch compares its arguments' dtypes.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view and not is_composite(op):
            return op(_exact(args[0]), *args[1:], **kwargs or {})
        args, kwargs = map_aggregate((args, kwargs or {}), self._unless_weight)
        if op in (aten.linear.default, aten.matmul.default) and self._is_weight(args[1]):
            # Or torch would give each row of the batch a copy of the weight.
            args = args[0].contiguous(), *args[1:]
        if op is GROUPED_MM or is_composite(op):
            with self:
                return (grouped_mm if op is GROUPED_MM else op.decompose)(*args, **kwargs)
        if op is TO_COPY and self._is_weight(args[0]) and kwargs.get("dtype") == self._dtype:
            return args[0]
        if op in _LOOKUPS:
            return self._upcast(op(_exact(args[0]), *args[1:], **kwargs))
        if op in (aten.mm.default, aten.addmm.default) and self._is_weight(args[-1]) and not kwargs:
            *bias, x = map(self._upcast, args[:-1])
            return self._product(x, args[-1], bias[0] if bias else None)
        args, kwargs = map_aggregate((args, kwargs), self._upcast)
        return map_aggregate(op(*args, **kwargs), self._upcast)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not isinstance(weight, PackedTensor):
            weight = PackedTensor(unpacked(weight).T, torch.float32, transposed=True)
        if weight.transposed:
            return product_by_runs(x, weight, bias)
        return x @ self._upcast(weight) + (0 if bias is None else bias)

    def _is_weight(self, value: Any) -> bool:
        is_matrix = isinstance(value, Tensor) and value.dim() > 1 and value.is_floating_point()
        return is_matrix and (value.dtype != self._dtype or isinstance(value, PackedTensor))

    def _unless_weight(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return self._upcast_dtype(value)
        return value if self._is_weight(value) else self._upcast(value)

    def _upcast(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dtype, value = self._upcast_dtype(value.dtype), unpacked(_exact(value))
        return value if value.dtype == dtype else value.to(dtype)

    def _upcast_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype.is_complex:
            return self._dtype.to_complex()
        return self._dtype if dtype.is_floating_point else dtype


def _exact(tensor: Tensor) -> Tensor:
    """A packed tensor rounds what it unpacks to its own dtype."""
    return tensor.float() if isinstance(tensor, PackedTensor) else tensor
