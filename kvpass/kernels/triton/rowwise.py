"""The ops that do little for each value. A program takes a run of a wide row, or several narrow rows."""

from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from kvpass.errors import Unsupported
from kvpass.kernels import ops
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.program import WIDEST_NORM
from kvpass.kernels.triton.activations import activated
from kvpass.kernels.triton.launch import Context, Kernels, Launch, Rows, power_of_two, require, tiles_of
from kvpass.kernels.triton.packed_weights import look_up_packed
from kvpass.kernels.triton.primitives import (
    await_inputs,
    inlined,
    let_next_start,
    store,
    sum_of,
    widened,
)

TILE = 1024  # values


@inlined
def begin(
    count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, RUN: tl.constexpr, OVERLAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's rows, its columns, and which of them exist."""
    let_next_start(OVERLAP)
    await_inputs(OVERLAP)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * RUN + tl.arange(0, RUN)[None, :]
    return rows, columns, (rows < count) & (columns < width)


def by_tiles(kernel: triton.JITFunction, ctx: Context, out: Tensor, *arguments: object) -> list[Launch]:
    width = out.shape[1]
    run = min(power_of_two(width), TILE)
    grid = tiles_of(ctx.rows, TILE // run), tiles_of(width, run)
    return [Launch(kernel, grid, ctx.operand(out, width), ctx.rows, width, *arguments, TILE // run, run)]


@triton.jit(do_not_specialize=["count"])
def _take_rows(
    out: Rows,
    count: tl.tensor,
    width: tl.tensor,
    x: Rows,
    indices: tl.tensor,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows, columns, exists = begin(count, width, ROWS, RUN, OVERLAP)
    values = tl.load(x.data + tl.load(indices + rows, rows < count).to(tl.int64) * x.stride + columns, exists)
    store(out.data + rows * out.stride + columns, values, exists)


def embedding(ctx: Context, op: ops.Embedding, out: Tensor) -> list[Launch]:
    table, indices = op.table, ctx.step.table_rows if op.indices == "table_rows" else ctx.step.token_ids
    if isinstance(table, PackedMatrix):
        return [look_up_packed(ctx, out, table, indices)]
    return by_tiles(_take_rows, ctx, out, ctx.operand(table, out.shape[1], 1), indices)


def select_rows(ctx: Context, op: ops.SelectRows, out: Tensor) -> list[Launch]:
    x = ctx.operand(op.x, out.shape[1], ctx.shape.tokens)
    return by_tiles(_take_rows, ctx, out, x, ctx.step.wanted)


@triton.jit(do_not_specialize=["count"])
def _activate(
    out: Rows,
    count: tl.tensor,
    width: tl.tensor,
    x: Rows,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows, columns, exists = begin(count, width, ROWS, RUN, OVERLAP)
    values = widened(tl.load(x.data + rows * x.stride + columns, exists))
    store(out.data + rows * out.stride + columns, activated(values, ACTIVATION), exists)


def activate(ctx: Context, op: ops.Activate, out: Tensor) -> list[Launch]:
    return by_tiles(_activate, ctx, out, ctx.operand(op.x, out.shape[1]), op.activation)


@triton.jit(do_not_specialize=["count"])
def _arithmetic(
    out: Rows,
    count: tl.tensor,
    width: tl.tensor,
    x: Rows,
    y: Rows,
    OPERATION: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows, columns, exists = begin(count, width, ROWS, RUN, OVERLAP)
    left = widened(tl.load(x.data + rows * x.stride + columns, exists))
    right = widened(tl.load(y.data + rows * y.stride + columns, exists))
    if OPERATION == "add":
        result = left + right
    elif OPERATION == "sub":
        result = left - right
    elif OPERATION == "mul":
        result = left * right
    else:
        tl.static_assert(OPERATION == "div")
        result = tl.div_rn(left, right)
    store(out.data + rows * out.stride + columns, result, exists)


def arithmetic(ctx: Context, op: ops.Arithmetic, out: Tensor) -> list[Launch]:
    x, y = (ctx.repeatable(side, out.shape[1]) for side in (op.x, op.y))
    return by_tiles(_arithmetic, ctx, out, x, y, op.operation)


@triton.jit(do_not_specialize=["count"])
def _gather(
    out: Rows,
    count: tl.tensor,
    width: tl.tensor,
    x: Rows,
    wanted: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows, columns, exists = begin(count, width, ROWS, RUN, OVERLAP)
    source = tl.load(wanted + columns, columns < width)
    is_mine = exists & (source >= start) & (source < end)
    values = tl.load(x.data + rows * x.stride + (source - start), is_mine)
    store(out.data + rows * out.stride + columns, values, is_mine)


def gather(ctx: Context, op: ops.Gather, out: Tensor) -> list[Launch]:
    columns, ends = op.columns, list(accumulate(source.shape[1] for source in op.sources))
    require(len(columns) == out.shape[1], "gather has not one column for each result")
    require(0 <= min(columns) <= max(columns) < ends[-1], "a column lies outside the sources")
    wanted = ctx.workspace.indices(columns)
    return [
        launch
        for x, end in zip(op.sources, ends, strict=True)
        for launch in by_tiles(
            _gather, ctx, out, ctx.repeatable(x, x.shape[1]), wanted, end - x.shape[1], end
        )
    ]


@triton.jit(do_not_specialize=["count"])
def _norm(
    out: Rows,
    x: Rows,
    weight: Rows | None,
    bias: Rows | None,
    count: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    RUNS: tl.constexpr,  # in a row
    AT_ONCE: tl.constexpr,
    PADDED: tl.constexpr,
    CENTRED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    runs, lanes = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, PADDED)[None, :]
    rows, columns = (runs // RUNS).to(tl.int64), runs % RUNS * SIZE + lanes
    exists = (rows < count) & (lanes < SIZE)
    if weight is not None:
        factors = widened(tl.load(weight.data + lanes, lanes < SIZE))
    await_inputs(OVERLAP)
    y = widened(tl.load(x.data + rows * x.stride + columns, exists, other=0))
    if CENTRED:
        y = tl.where(exists, y - sum_of(y, 1)[:, None] / SIZE, 0.0)
    y = y * tl.rsqrt(sum_of(y * y, 1)[:, None] / SIZE + eps)
    if weight is not None:
        y = y * factors
    if bias is not None:
        y = y + widened(tl.load(bias.data + lanes, lanes < SIZE))
    store(out.data + rows * out.stride + columns, y, exists)


def norm(ctx: Context, op: ops.Norm, out: Tensor) -> list[Launch]:
    width, size, padded = out.shape[1], op.size, power_of_two(op.size)
    require(size > 0 and width % size == 0, "a norm's size does not divide its width")
    if size > WIDEST_NORM:
        raise Unsupported(f"it has a norm over {size} values, and the Triton kernel takes {WIDEST_NORM}")
    operands = (
        ctx.operand(out, width),
        ctx.operand(op.x, width),
        *(ctx.optional(t, size, 1) for t in (op.weight, op.bias)),
    )
    runs, at_once = width // size, max(1, TILE // padded)
    grid, sizes = (tiles_of(ctx.rows * runs, at_once),), (size, runs, at_once, padded)
    warps = min(max(padded // 512, 4), 16)
    return [Launch(_norm, grid, *operands, ctx.rows, float(op.eps), *sizes, op.centred, num_warps=warps)]


KERNELS: Kernels = {
    ops.Embedding: embedding,
    ops.Norm: norm,
    ops.Activate: activate,
    ops.Arithmetic: arithmetic,
    ops.Gather: gather,
    ops.SelectRows: select_rows,
}
