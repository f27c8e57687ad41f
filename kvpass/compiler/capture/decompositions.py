"""The one table that brings graphs from `optimize` and from `torch.compile` to the same ATen form."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kvpass.upstream.torch_private import OpOverload

aten = torch.ops.aten


def _transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.dim()))
    if order:
        order[first], order[second] = order[second], order[first]
    return aten.permute(x, order)


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    parts, start = [], 0
    for size in sizes:
        parts.append(aten.slice(x, dim, start, start + size))
        start += size
    return parts


def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, start, start + size) for start in range(0, max(x.shape[dim], 1), max(size, 1))]


def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [aten.select(x, dim, index) for index in range(x.shape[dim])]


DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten._unsafe_view.default: lambda x, shape: aten.view(x, shape),
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unbind.int: _unbind,
}
