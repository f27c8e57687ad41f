"""Runs the costly ops of any torch code on the kernels, with nothing captured or compiled."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvpass.kernels import ops
from kvpass.kernels.single_ops import SingleOps

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LEAST_ATTENTION = 1 << 23  # products; torch is quicker to begin, as on the small windows of some towers
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


class OnKernels(TorchFunctionMode):
    """Linears, attention, layer norms, GELU, and convolutions that are linears on patches."""

    def __init__(self, kernels: SingleOps) -> None:
        super().__init__()
        self._kernels = kernels
        self._own: dict[Any, Any] = {
            F.linear: self._linear,
            F.layer_norm: self._layer_norm,
            F.gelu: self._gelu,
            F.scaled_dot_product_attention: self._attention,
            **dict.fromkeys((torch.conv2d, torch.conv3d), self._convolution),
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if (own := self._own.get(function)) and all(map(_is_plain, (*args, *kwargs.values()))):
            result = own(*args, **kwargs)
        return function(*args, **kwargs) if result is None else result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if (
            weight.dim() != 2
            or input.shape[-1:] != weight.shape[1:]
            or not input.dtype == weight.dtype in _DTYPES
        ):
            return None
        if bias is not None and bias.shape != weight.shape[:1]:
            return None
        rounds = input.dtype != torch.float32
        weights, bias = [weight.detach().contiguous()], bias if bias is None else bias.detach()
        return self._kernels.on_rows(ops.Linear(x=input, weights=weights, bias=bias, round_inputs=rounds))

    def _layer_norm(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if weight is None or bias is None or not input.dtype == weight.dtype in _DTYPES:
            return None
        if not input.shape[-1:] == weight.shape == bias.shape == tuple(normalized_shape):
            return None
        affine = {"weight": weight.detach(), "bias": bias.detach()}
        return self._kernels.on_rows(ops.Norm(x=input, size=len(weight), eps=eps, centred=True, **affine))

    def _gelu(self, input: Tensor, approximate: str = "none") -> Tensor | None:
        if approximate not in _GELUS or not input.dim() or input.dtype not in _DTYPES:
            return None
        return self._kernels.on_rows(ops.Activate(x=input, activation=_GELUS[approximate]))

    def _convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        sizes = weight.shape[2:]
        is_unpadded = padding in (0, "valid", (0,) * len(sizes)) and dilation in (1, (1,) * len(sizes))
        if not is_unpadded or groups != 1 or stride != sizes or input.dim() != weight.dim():
            return None
        for dim, size in enumerate(sizes, 2):
            input = input.unfold(dim, size, size)
        patches = input.movedim(1, 1 + len(sizes))  # [batch, *places, channels, *sizes]
        result = self._linear(patches.flatten(1 + len(sizes)), weight.flatten(1), bias)
        # With its channels last, as a tower goes on to turn them there, and all its layers keep that layout.
        return None if result is None else result.movedim(-1, 1)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        are_alike = query.dim() == 4 and query.shape[:2] == key.shape[:2] and key.shape[:3] == value.shape[:3]
        is_for_all_heads = attn_mask is None or math.prod(attn_mask.shape[-3:-2]) == 1
        if query.numel() * key.shape[-2] < _LEAST_ATTENTION:
            return None
        if dropout_p or not (are_alike and is_for_all_heads and query.dtype in _DTYPES):
            return None
        rounds = query.dtype != torch.float32
        return self._kernels.masked_attention(query, key, value, attn_mask, is_causal, scale, rounds)


def _is_plain(value: Any) -> bool:
    return not isinstance(value, Tensor) or (type(value) in (Tensor, nn.Parameter) and value.is_cpu)
