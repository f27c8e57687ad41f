"""Weights that are E2M1 floats. Doubled, those are whole numbers, so they are levels like any others."""

import torch
from torch import Tensor

from kvpass.kernels.packed import SLAB, Format, Rounded
from kvpass.weights.checkpoints.checkpoint import Quantised
from kvpass.weights.checkpoints.grouped import Layout, Parts, Settings, fields_of

_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)
_LEVELS = tuple(12 + sign * value for sign in (1, -1) for value in _DOUBLED)
MXFP4 = Format(4, 32, zero=12, levels=_LEVELS, powers=True)
NVFP4 = Format(4, 16, zero=12, levels=_LEVELS, step_bits=8, wide=True, float_steps=True)


def mxfp4(pairs: Tensor, exponents: Tensor) -> Quantised:
    """A byte of `pairs` has two inputs, the first in its low half."""
    return Quantised(MXFP4, _shape(pairs), lambda rows: Rounded(fields_of(pairs[rows], 4), exponents[rows]))


def nvfp4(pairs: Tensor, scales: Tensor, divisor: Tensor) -> Quantised:
    """The scales are E4M3 floats, and the whole matrix has one divisor."""
    shape = _shape(pairs)

    def read(rows: slice) -> Rounded:
        of_slabs = (0.5 / divisor.float()).reshape(1, 1).expand(rows.stop - rows.start, -(-shape[1] // SLAB))
        return Rounded(fields_of(pairs[rows], 4), of_slabs, steps=scales[rows].view(torch.uint8))

    return Quantised(NVFP4, shape, read)


def _shape(pairs: Tensor) -> tuple[int, int]:
    if not pairs.numel():
        raise ValueError(f"a matrix has the shape {list(pairs.shape)}")
    return len(pairs), 2 * pairs.shape[1]


def _of_blocks(parts: Parts, settings: Settings) -> Quantised:
    outputs, groups, *_ = *parts["_blocks"].shape, 0, 0
    blocks = parts.require("_blocks", (outputs, groups, MXFP4.group // 2), torch.uint8)
    parts.require("_scales", (outputs, groups), torch.uint8)
    return mxfp4(blocks.flatten(1), parts["_scales"])


# As gpt-oss has its experts: by outputs, however the model keeps them.
BLOCKS_LAYOUT = Layout(("_blocks", "_scales"), _of_blocks, name="", dimensions=3)
