"""GGUF's block types, as the kernels' formats. Every stored code and scale is kept as it is."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from gguf.quants import IQ4_NL
from torch import Tensor

from kvpass.kernels.packed import Format, Rounded
from kvpass.weights.checkpoints.float4 import MXFP4
from kvpass.weights.checkpoints.gguf.grid_blocks import GRID_TYPES

_IQ4_LEVELS = tuple(128 + value for value in IQ4_NL.kvalues)


class BlockType(NamedTuple):
    format: Format
    sizes: tuple[int, ...]  # the bytes of a block's parts
    parse: Callable[..., Rounded]  # from those parts, each [rows, blocks, bytes]

    def rounded(self, rows: Tensor) -> Rounded:
        parsed = self.parse(*rows.unflatten(1, (-1, sum(self.sizes))).split(list(self.sizes), -1))
        return Rounded(*(None if field is None else field.flatten(1) for field in parsed))  # type: ignore[arg-type]


def _f16(pairs: Tensor) -> Tensor:
    return pairs.flatten().view(torch.float16).view(len(pairs), -1)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes holds its first values in the lowest bits, the next values above them, and so on."""
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -2).flatten(-3)


def _q4_0(scale: Tensor, codes: Tensor) -> Rounded:
    return Rounded(_fields(codes, 4, 16), _f16(scale))


def _q4_1(scale: Tensor, minimum: Tensor, codes: Tensor) -> Rounded:
    return Rounded(_fields(codes, 4, 16), _f16(scale), _f16(minimum))


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> Rounded:
    return Rounded(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, _f16(scale))


def _q5_1(scale: Tensor, minimum: Tensor, high: Tensor, low: Tensor) -> Rounded:
    return _q5_0(scale, high, low)._replace(minimums=_f16(minimum))


def _q8_0(scale: Tensor, codes: Tensor) -> Rounded:
    return Rounded(codes ^ 128, _f16(scale))


def _q2_k(steps: Tensor, codes: Tensor, scale: Tensor, minimum: Tensor) -> Rounded:
    return Rounded(_fields(codes, 2, 32), _f16(scale), -_f16(minimum), steps)


def _q3_k(high: Tensor, low: Tensor, low_steps: Tensor, high_steps: Tensor, scale: Tensor) -> Rounded:
    steps = _fields(low_steps, 4, 8) | _fields(high_steps, 2, 4) << 4
    return Rounded(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, _f16(scale), steps=steps - 32)


def _q4_k(
    scale: Tensor, minimum: Tensor, of_scales: Tensor, of_minimums: Tensor, rest: Tensor, codes: Tensor
) -> Rounded:
    # Of the eight 6-bit steps, the last four have their top two bits above the first four.
    steps = torch.cat([of_scales & 63, rest & 15 | of_scales >> 6 << 4], -1)
    offset_steps = torch.cat([of_minimums & 63, rest >> 4 | of_minimums >> 6 << 4], -1)
    return Rounded(_fields(codes, 4, 32), _f16(scale), -_f16(minimum), steps, offset_steps)


def _q5_k(*parts: Tensor) -> Rounded:
    *header, high, low = parts
    rounded = _q4_k(*header, low)  # type: ignore[call-arg]
    return rounded._replace(codes=rounded.codes | _fields(high, 1, 32) << 4)


def _q6_k(low: Tensor, high: Tensor, steps: Tensor, scale: Tensor) -> Rounded:
    return Rounded(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, _f16(scale), steps=steps)


def _iq4_xs(scale: Tensor, high_steps: Tensor, low_steps: Tensor, codes: Tensor) -> Rounded:
    steps = _fields(low_steps, 4, 1) | _fields(high_steps, 2, 1) << 4
    return Rounded(_fields(codes, 4, 16), _f16(scale), steps=steps - 32)


def _tq1_0(first: Tensor, second: Tensor, last: Tensor, scale: Tensor) -> Rounded:
    # A byte is a fraction of 256, whose first digits in base 3 are the codes.
    shifted = [
        run * 3**digit for run, digits in ((first, 5), (second, 5), (last, 4)) for digit in range(digits)
    ]
    return Rounded((torch.cat(shifted, -1).short() * 3 >> 8).byte(), _f16(scale))


def _tq2_0(codes: Tensor, scale: Tensor) -> Rounded:
    return Rounded(_fields(codes, 2, 32), _f16(scale))


def _mxfp4(exponent: Tensor, codes: Tensor) -> Rounded:
    return Rounded(_fields(codes, 4, 16), exponent)


BLOCK_TYPES = {
    "Q4_0": BlockType(Format(4, 32, zero=8), (2, 16), _q4_0),
    "Q4_1": BlockType(Format(4, 32, offsets="minimum"), (2, 2, 16), _q4_1),
    "Q5_0": BlockType(Format(5, 32, zero=16), (2, 4, 16), _q5_0),
    "Q5_1": BlockType(Format(5, 32, offsets="minimum"), (2, 2, 4, 16), _q5_1),
    "Q8_0": BlockType(Format(8, 32, zero=128), (2, 32), _q8_0),
    "Q2_K": BlockType(Format(2, 16, step_bits=4, offsets="minimum"), (16, 64, 2, 2), _q2_k),
    "Q3_K": BlockType(Format(3, 16, zero=4, step_bits=8), (32, 64, 8, 4, 2), _q3_k),
    "Q4_K": BlockType(Format(4, 32, step_bits=8, offsets="minimum"), (2, 2, 4, 4, 4, 128), _q4_k),
    "Q5_K": BlockType(Format(5, 32, step_bits=8, offsets="minimum"), (2, 2, 4, 4, 4, 32, 128), _q5_k),
    "Q6_K": BlockType(Format(6, 16, zero=32, step_bits=8), (128, 64, 16, 2), _q6_k),
    "IQ4_NL": BlockType(Format(4, 32, zero=128, levels=_IQ4_LEVELS), (2, 16), _q4_0),
    "MXFP4": BlockType(MXFP4, (1, 16), _mxfp4),
    "IQ4_XS": BlockType(Format(4, 32, zero=128, levels=_IQ4_LEVELS, step_bits=8), (2, 2, 4, 128), _iq4_xs),
    "TQ1_0": BlockType(Format(2, 256, zero=1), (32, 16, 4, 2), _tq1_0),
    "TQ2_0": BlockType(Format(2, 256, zero=1), (64, 2), _tq2_0),
    **{name: BlockType(*description) for name, description in GRID_TYPES.items()},
}
