"""How a product is shared out among programs. Of all this, only the parts change a result's bits."""

from dataclasses import dataclass

import triton.language as tl

from kvpass.kernels.packed import SLAB, round_up
from kvpass.kernels.program import FEW_ROWS
from kvpass.kernels.triton.launch import Context, tiles_of

# L2 must still hold what was read ahead when it is needed.
_AHEAD_BYTES = 12 << 20


@dataclass(frozen=True)
class Tiling:
    parts: int
    part: int  # inputs in each
    ragged: bool  # the parts reach past the inputs
    dtype: tl.dtype  # of the factors; sums are fp32
    turned: bool  # gate and up each have inputs of their own
    together: int  # parts that are multiplied at once
    outputs: int  # of a program, as are the tokens
    tokens: int
    depth: int  # inputs of a part that are loaded at once
    warps: int
    stages: int
    ahead: int  # inputs of each part whose weights are fetched before the kernel's turn


def count_parts(rows: int, inputs: int) -> int:
    return 4 if rows <= FEW_ROWS and inputs >= 512 else 1


def can_pipeline(ctx: Context, gated: bool, input_size: int, dtype: tl.dtype) -> bool:
    """For sm_100's tensor memory, Triton 3.6 fails on two products that share inputs which it converts."""
    return not (ctx.target.capability // 20 == 5 and gated and 8 * input_size != dtype.primitive_bitwidth)


def choose_tiling(
    ctx: Context,
    outputs: int,
    inputs: set[int],  # gate and up may be padded differently
    parts: int,
    dtype: tl.dtype,
    weight_size: int,  # 0 if packed
    input_size: int,
    gated: bool,
    turned: bool,
    aligned: bool,
) -> Tiling:
    part = round_up(tiles_of(max(inputs), parts), SLAB // 2)
    together, warps = 1, 4
    if dtype == tl.float32:
        rows, tokens, depth, stages = (16, 16, 64, 3) if ctx.rows <= 32 else (64, 64, 32, 2)
    elif ctx.rows <= 32:
        together = parts
        rows, tokens, depth, stages = 64 // parts, 16 // parts if ctx.rows <= 4 else 16, 128, 4
        if gated or not weight_size:
            depth = 64
    elif ctx.rows <= 128 or not weight_size or (gated and parts > 1):
        rows, tokens, depth, stages = 64, 64, 64, 4
    else:
        rows, tokens, depth, stages, warps = (128, 128, 64, 4, 8) if parts == 1 else (64, 128, 64, 4, 4)

    matrices = 1 + gated
    weights = together * rows * depth * matrices * (weight_size or 2)
    x = together * tokens * depth * (1 + turned) * input_size
    # One stage's room is kept for converting the operands.
    stages = max(1, min(stages, ctx.target.shared_bytes // (weights + x) - 1))
    stages = stages if can_pipeline(ctx, gated, input_size, dtype) else 1

    ahead = 0
    if ctx.target.overlaps and ctx.rows <= 32 and weight_size and aligned:
        share = _AHEAD_BYTES // (outputs * matrices * together * weight_size)
        ahead = min(share, part, *inputs) // 64 * 64
    return Tiling(
        parts,
        part,
        inputs != {parts * part},
        dtype,
        turned,
        together,
        rows,
        tokens,
        depth,
        warps,
        stages,
        ahead,
    )
