"""Products with weights, whose bits for a token do not depend on how many tokens there are.

A row's inputs are cut into parts by the weights' shape alone. Each part is summed in order, and then the
parts. A step of few tokens needs more programs at work, so there each takes fewer rows, and multiplies all
parts at once: of [parts x rows] by [parts x tokens] it keeps the blocks on the diagonal.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.triton.activations import activated
from kvpass.kernels.triton.launch import Context, Kernels, Launch, Rows, require, tiles_of
from kvpass.kernels.triton.linear_tiles import choose_tiling, count_parts
from kvpass.kernels.triton.packed_weights import Packing, turned_inputs, unpacked
from kvpass.kernels.triton.primitives import (
    await_inputs,
    dot,
    inlined,
    let_next_start,
    prefetch,
    rounded,
    store,
    sum_of,
    widened,
)

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Factor(NamedTuple):
    """A matrix and its inputs."""

    data: Any
    row_stride: int
    column_stride: int
    x: Tensor
    x_stride: int
    inputs: int
    first_row: int
    rows: int
    first_output: int
    first_tile: int


@inlined
def _choose(factors: "tuple[Factor, ...]", tile: tl.tensor) -> Factor:
    """The matrix that a tile belongs to. All have the same strides, and as many inputs."""
    data, row_stride, column_stride, x, x_stride, inputs, first_row, rows, first_output, first_tile = factors[
        0
    ]
    for index in tl.static_range(1, len(factors)):
        later = factors[index]
        is_later = tile >= later.first_tile
        data, x = tl.where(is_later, later.data, data), tl.where(is_later, later.x, x)
        first_row, rows = tl.where(is_later, later.first_row, first_row), tl.where(is_later, later.rows, rows)
        first_output = tl.where(is_later, later.first_output, first_output)
        first_tile = tl.where(is_later, later.first_tile, first_tile)
    return Factor(
        data, row_stride, column_stride, x, x_stride, inputs, first_row, rows, first_output, first_tile
    )


@inlined
def _load_run(
    rows: tl.tensor, stride: tl.tensor, starts: tl.tensor, end: tl.tensor, exists: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """A tile's depth of each row, from its start on."""
    columns = starts[:, None] + tl.arange(0, S.depth)[None, :]
    exists = exists[:, None]
    if S.ragged:
        exists = exists & (columns < end)
    return tl.load(rows[:, None] + columns * stride, exists, other=0)


@inlined
def load_weights(
    factor: Factor, rows: tl.tensor, starts: tl.tensor, S: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    if P is None:
        addresses, everywhere = (
            factor.data + rows.to(tl.int64) * factor.row_stride,
            tl.full(rows.shape, 1, tl.int1),
        )
        weights = _load_run(addresses, factor.column_stride, starts, factor.inputs, everywhere, S)
    else:
        weights = unpacked(factor.data, factor.first_row + rows, starts, S.depth, P)
    return rounded(weights, S.dtype)


@inlined
def load_inputs(
    factor: Factor, tokens: tl.tensor, count: tl.tensor, starts: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    x = _load_run(
        factor.x + tokens.to(tl.int64) * factor.x_stride, 1, starts, factor.inputs, tokens < count, S
    )
    return tl.trans(rounded(x, S.dtype))


@inlined
def _add_parts(total: tl.tensor, sums: tl.tensor, S: tl.constexpr) -> tl.tensor:
    # A plain addition could be moved to the start of the product's own sum.
    if S.together == 1:
        total = tl.fma(sums, 1.0, total)
    else:
        parts = tl.arange(0, S.together)
        # Not the sums themselves: where a choice is between them and 0, ptxas 12.8 drops the whole product.
        blocks = tl.reshape(tl.fma(sums, 1.0, 0.0), (S.together, S.outputs, S.together, S.tokens))
        diagonal = sum_of(tl.where(parts[:, None, None, None] == parts[None, None, :, None], blocks, 0.0), 0)
        for part in tl.static_range(parts.shape[0]):
            total = tl.fma(sum_of(tl.where(parts[None, :, None] == part, diagonal, 0.0), 1), 1.0, total)
    return total


@inlined
def _read_ahead(factor: Factor, rows: tl.tensor, starts: tl.tensor, S: tl.constexpr) -> None:
    """Keeps the memory busy while earlier kernels finish."""
    BYTES: tl.constexpr = S.ahead * factor.data.dtype.element_ty.primitive_bitwidth // 8
    prefetch(
        factor.data + rows.to(tl.int64) * factor.row_stride + tl.minimum(starts, factor.inputs - S.ahead),
        BYTES,
    )


@triton.jit(do_not_specialize=["count"])
def _linear(
    out: Rows,
    factors: "tuple[Factor, ...]",
    up: Factor | None,
    bias: Rows | None,
    residual: Rows | None,
    count: tl.tensor,
    ACTIVATION: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
    P_UP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    factor = _choose(factors, tl.program_id(1))
    first_row, first_token = (tl.program_id(1) - factor.first_tile) * S.outputs, tl.program_id(0) * S.tokens
    row_lanes, token_lanes = tl.arange(0, S.together * S.outputs), tl.arange(0, S.together * S.tokens)
    rows, row_starts = (
        tl.minimum(first_row + row_lanes % S.outputs, factor.rows - 1),
        row_lanes // S.outputs * S.part,
    )
    tokens, token_starts = first_token + token_lanes % S.tokens, token_lanes // S.tokens * S.part
    if S.ahead > 0:
        _read_ahead(factor, rows, row_starts, S)
        if up is not None:
            _read_ahead(up, rows, row_starts, S)
    await_inputs(OVERLAP)

    total = tl.full((S.outputs, S.tokens), 0, tl.float32)
    up_total = total
    for part in range(0, S.parts, S.together):
        sums = tl.full((S.together * S.outputs, S.together * S.tokens), 0, tl.float32)
        up_sums = sums
        for run in range(S.part // S.depth):
            at = part * S.part + run * S.depth
            x = load_inputs(factor, tokens, count, at + token_starts, S)
            sums = dot(load_weights(factor, rows, at + row_starts, S, P), x, sums)
            if up is not None:
                if S.turned:
                    x = load_inputs(up, tokens, count, at + token_starts, S)
                up_sums = dot(load_weights(up, rows, at + row_starts, S, P_UP), x, up_sums)
        total = _add_parts(total, sums, S)
        if up is not None:
            up_total = _add_parts(up_total, up_sums, S)

    outputs = first_row + tl.arange(0, S.outputs)[:, None]
    results = (first_token + tl.arange(0, S.tokens)).to(tl.int64)[None, :]
    exists = (outputs < factor.rows) & (results < count)
    if bias is not None:
        total += widened(tl.load(bias.data + factor.first_output + outputs, outputs < factor.rows))
        if up is not None:
            up_total += widened(tl.load(bias.data + up.first_output + outputs, outputs < factor.rows))
    y = activated(total, ACTIVATION)
    if up is not None:
        y = y * up_total
    if residual is not None:
        y = y + widened(
            tl.load(residual.data + results * residual.stride + factor.first_output + outputs, exists)
        )
    store(out.data + results * out.stride + factor.first_output + outputs, y, exists)


class _Operands(NamedTuple):
    factor: Factor
    packing: Packing | None

    @property
    def kind(self) -> object:
        """One launch takes matrices of one kind."""
        data, row_stride, column_stride, x, x_stride = self.factor[:5]
        return data.dtype, row_stride, column_stride, x.dtype, x_stride, self.packing


def linear(ctx: Context, op: ops.Linear, out: Tensor) -> list[Launch]:
    x, weights, gated = op.x, op.weights, op.gated
    outputs = sum(map(len, weights))
    require(not gated or (len(weights) == 2 and len(weights[0]) == len(weights[1])), "gate and up differ")
    width = op.out_width()
    ends = ctx.operand(out, width), ctx.optional(op.bias, outputs, 1), ctx.optional(op.residual, width)
    matrices, launches = with_inputs(ctx, x, weights)
    require(not any(m.packing and m.packing.orders for m in matrices), "only experts may have several orders")
    parts = count_parts(outputs, x.shape[1])

    def launch(own: list[_Operands], up: _Operands | None) -> Launch:
        both = [own[0], up] if up else [own[0]]
        is_packed = any(matrix.packing for matrix in both)
        dtype = (
            torch.bfloat16 if is_packed else own[0].factor.data.dtype if op.round_inputs else torch.float32
        )
        tiling = choose_tiling(
            ctx,
            outputs=width,
            inputs={matrix.factor.inputs for matrix in both},
            parts=parts if dtype != torch.float32 else 1,
            dtype=DTYPES[dtype],
            weight_size=0 if is_packed else max(matrix.factor.data.element_size() for matrix in both),
            input_size=max(matrix.factor.x.element_size() for matrix in both),
            gated=gated,
            turned=both[0].factor.x is not both[-1].factor.x,
            aligned=all(_is_aligned(matrix) for matrix in (*own, *both)),
        )
        starts = list(itertools.accumulate((tiles_of(m.factor.rows, tiling.outputs) for m in own), initial=0))
        factors = tuple(m.factor._replace(first_tile=start) for m, start in zip(own, starts, strict=False))
        grid = tiles_of(ctx.rows, tiling.tokens), starts[-1]
        operands = ends[0], factors, up and up.factor, *ends[1:], ctx.rows
        constants = op.activation, tiling, own[0].packing, up and up.packing
        return Launch(_linear, grid, *operands, *constants, num_warps=tiling.warps, num_stages=tiling.stages)

    if gated:
        return [*launches, launch(matrices[:1], matrices[1])]
    return launches + [launch(list(own), None) for _, own in itertools.groupby(matrices, lambda m: m.kind)]


def with_inputs(
    ctx: Context, x: Tensor, weights: Sequence[Tensor | PackedMatrix]
) -> tuple[list[_Operands], list[Launch]]:
    matrices, launches, first_output = [], [], 0
    for index, matrix in enumerate(weights):
        require(len(matrix) > 0 and x.shape[1] > 0, "a matrix is empty")
        ctx.operand(x, matrix.shape[1])
        if isinstance(matrix, PackedMatrix):
            turned, turning = turned_inputs(ctx, x, matrix, ("inputs", index))
            launches += turning
            stored, packing = (matrix.data, 0, 0), Packing.of(matrix)
        else:
            require(matrix.shape[1] * matrix.stride(1) < 1 << 31, "a transposed matrix is too large")
            stored, packing, turned = (matrix, matrix.stride(0), matrix.stride(1)), None, x
        rows = getattr(matrix, "first_row", 0), len(matrix), first_output, 0
        matrices.append(_Operands(Factor(*stored, turned, turned.stride(0), turned.shape[1], *rows), packing))
        first_output += len(matrix)
    return matrices, launches


def _is_aligned(matrix: _Operands) -> bool:
    data, row_stride, column_stride = matrix.factor[:3]
    return column_stride == 1 and not (data.data_ptr() % 16 or row_stride % 8 or matrix.factor.inputs % 8)


KERNELS: Kernels = {ops.Linear: linear, ops.GatedLinear: linear}
