"""What the int4 layouts in safetensors have in common: codes in words, and a scale for each group."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from kvpass.kernels.packed import CHUNK, SLAB, Format, Rounded
from kvpass.weights.checkpoints.checkpoint import Quantised


def fields_of(words: Tensor, bits: int) -> Tensor:
    """The fields of each word of a matrix, from the lowest up, as bytes."""
    data = words.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def require_shape(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> None:
    """Without a dtype, any float will do."""
    if tensor.shape != shape or not (tensor.dtype == dtype if dtype else tensor.is_floating_point()):
        raise ValueError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, but should be {dtype or 'float'} {list(shape)}"
        )


def grouped(
    shape: tuple[int, int],
    bits: int,
    group: int,
    read_codes: Callable[[slice], Tensor],
    scales: Tensor,  # [outputs, groups], as are the zero points
    read_zero_points: Callable[[slice], Tensor] | None,
    order: Tensor | None = None,
) -> Quantised:
    """weight = scale * (code - zero point), where the zero point is the middle code unless it is given."""
    if not all(shape):
        raise ValueError(f"a matrix has the shape {list(shape)}")
    own_group = SLAB if group >= shape[1] else math.gcd(group, SLAB)
    if own_group < (CHUNK // 2 if bits == 4 else CHUNK):
        raise ValueError(
            f"groups of {group} are not supported, only multiples of {16 if bits == 4 else CHUNK}"
        )
    form = Format(
        bits=bits if own_group >= CHUNK else 6,  # the narrowest codes that have groups of 16
        group=own_group,
        zero=0 if read_zero_points else 1 << bits - 1,
        offsets="zero_point" if read_zero_points else "none",
        wide=scales.dtype != torch.float16 and not torch.equal(scales.half().to(scales.dtype), scales),
        reordered=order is not None,
    )
    groups = torch.arange(0, shape[1], own_group, device="cpu") // group

    def read(rows: slice) -> Rounded:
        codes = read_codes(rows) if order is None else read_codes(rows)[:, order]
        zero_points = read_zero_points(rows)[:, groups] if read_zero_points else None
        return Rounded(codes, scales[rows][:, groups], offset_steps=zero_points)

    return Quantised(form, shape, read, order)
