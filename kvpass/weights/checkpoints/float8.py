"""Weights that are E4M3 floats, with a scale for the tensor, for each output or for each block."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kvpass.kernels.packed import CHUNK, SLAB, Format, Rounded, powers_of_two
from kvpass.weights.checkpoints.checkpoint import Quantised
from kvpass.weights.checkpoints.grouped import Layout, Parts, Settings

# Whatever its name says, a weight is its code times the scale.
_SCALES = ("_scale_inv", "_scale")


def check_settings(settings: Settings) -> None:
    for key, wanted in {"fmt": "e4m3", "expert_dtype": "fp8"}.items():
        if (settings.get(key) or wanted) != wanted:
            raise ValueError(f"its {key} is {settings[key]}, and only {wanted} is supported")
    check_block(_block_of(settings))


def check_block(block: Sequence[int]) -> None:
    if len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block) or block[1] % 16:
        raise ValueError(f"its blocks are {block}, not so many outputs by a multiple of {CHUNK // 2} inputs")


def _block_of(settings: Settings) -> Sequence[int]:
    return settings.get("weight_block_size") or (128, 128)


def matrix(parts: Parts, blocks: Sequence[Sequence[int]]) -> Quantised:
    """`blocks` has the outputs and inputs of each kind of block. A matrix's last blocks may be smaller."""
    codes, suffix = parts[""], next((each for each in _SCALES if each in parts.tensors), _SCALES[0])
    if codes.dim() != 2 or not codes.numel():
        raise ValueError(f"{parts.stem} has the shape {list(codes.shape)}")
    if (zeros := parts.tensors.get("_zero_point")) is not None and zeros.float().any():
        raise ValueError(f"{parts.stem} has zero points")
    codes = (codes.T if parts.transposed else codes).view(torch.uint8)
    (outputs, inputs), stored = codes.shape, parts[suffix]
    scales = stored.reshape(-1, 1) if stored.dim() < 2 else stored
    # Of a transposed matrix, some writers transpose the scales too.
    ways = (scales.mT, scales) if parts.transposed else (scales,)
    sizes = {
        (-(-outputs // r), -(-inputs // c)): (r, c) for r, c in (*blocks, (1, inputs), (outputs, inputs))
    }
    scales = next((way for way in ways if way.shape in sizes), scales)
    if scales.shape not in sizes or not (scales.is_floating_point() or scales.dtype == torch.uint8):
        raise ValueError(
            f"{parts.stem}{suffix} is {stored.dtype} {list(stored.shape)}, but should be float "
            f"{' or '.join(str(list(shape)) for shape in sizes)}"
        )
    height, width = sizes[len(scales), scales.shape[1]]
    group = SLAB if width >= inputs else math.gcd(width, SLAB)

    def read(rows: slice) -> Rounded:
        own = scales[rows.start // height : (rows.stop - 1) // height + 1]
        of_rows = torch.arange(rows.start, rows.stop, device="cpu") // height - rows.start // height
        return Rounded(
            codes[rows], _values(own)[:, torch.arange(0, inputs, group, device="cpu") // width][of_rows]
        )

    return Quantised(
        Format(8, group, wide=True, float_codes=True), (outputs, inputs), read, reading=f"{height}x{width} "
    )


def _values(scales: Tensor) -> Tensor:
    return powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()


LAYOUT = Layout(
    ("", *_SCALES, "_zero_point"),
    lambda parts, settings: matrix(parts, [_block_of(settings)]),
    name="",
    dtype=torch.float8_e4m3fn,
)
