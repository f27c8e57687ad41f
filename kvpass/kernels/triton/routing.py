"""The ops that choose a token's experts, and mix what they yield."""

import triton
import triton.language as tl
from torch import Tensor

from kvpass.errors import Unsupported
from kvpass.kernels import ops
from kvpass.kernels.program import WIDEST_NORM
from kvpass.kernels.triton.launch import Context, Kernels, Launch, Rows, power_of_two, require, tiles_of
from kvpass.kernels.triton.primitives import (
    await_inputs,
    let_next_start,
    max_of,
    min_of,
    store,
    sum_of,
    widened,
)
from kvpass.kernels.triton.rowwise import TILE, begin, by_tiles


@triton.jit(do_not_specialize=["count"])
def _by_runs(
    out: Rows,
    x: Rows,
    count: tl.tensor,
    OP: tl.constexpr,
    SIZE: tl.constexpr,
    RESULTS: tl.constexpr,  # of a run
    RUNS: tl.constexpr,  # in a row
    AT_ONCE: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    await_inputs(OVERLAP)
    runs, lanes = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, PADDED)[None, :]
    rows = (runs // RUNS).to(tl.int64)
    exists, results = (rows < count) & (lanes < SIZE), out.data + rows * out.stride + runs % RUNS * RESULTS
    values = widened(tl.load(x.data + rows * x.stride + runs % RUNS * SIZE + lanes, exists, other=0))
    if OP == "sum":
        store(results, sum_of(values, 1)[:, None], rows < count)
    elif OP == "softmax":
        values = tl.where(lanes < SIZE, values, float("-inf"))
        powers = tl.exp(values - max_of(values, 1)[:, None])
        store(results + lanes, tl.div_rn(powers, sum_of(powers, 1)[:, None] + 0 * powers), exists)
    else:
        # Integers in the order of the floats. As for torch, a NaN is the largest of all.
        bits = (values + 0.0).to(tl.int32, bitcast=True)
        keys, is_left = tl.where(values != values, 0x7FFFFFFF, bits ^ (bits >> 31 & 0x7FFFFFFF)), exists
        for rank in range(RESULTS):
            most = max_of(tl.where(is_left, keys, -0x7FFFFFFF), 1)[:, None]
            place = min_of(tl.where(is_left & (keys == most), lanes, PADDED), 1)[:, None]
            store(results + rank, place.to(tl.float32), rows < count)
            is_left = is_left & (lanes != place)


def _launch_by_runs(op: str, ctx: Context, out: Tensor, x: Tensor, size: int, results: int) -> list[Launch]:
    require(0 < results <= size and x.shape[1] % size == 0, "a run's size does not fit its input")
    if size > WIDEST_NORM:
        raise Unsupported(f"it has a {op} over {size} values, and the Triton kernel takes {WIDEST_NORM}")
    runs, padded = x.shape[1] // size, power_of_two(size)
    at_once = max(1, TILE // padded)
    operands = ctx.operand(out, runs * results), ctx.operand(x, runs * size), ctx.rows
    grid = (tiles_of(ctx.rows * runs, at_once),)
    return [Launch(_by_runs, grid, *operands, op, size, results, runs, at_once, padded)]


def softmax(ctx: Context, op: ops.Softmax, out: Tensor) -> list[Launch]:
    return _launch_by_runs("softmax", ctx, out, op.x, op.size, op.size)


def sum_runs(ctx: Context, op: ops.SumRuns, out: Tensor) -> list[Launch]:
    return _launch_by_runs("sum", ctx, out, op.x, op.size, 1)


def top_places(ctx: Context, op: ops.TopPlaces, out: Tensor) -> list[Launch]:
    return _launch_by_runs("ranking", ctx, out, op.x, op.size, op.count)


@triton.jit(do_not_specialize=["count"])
def _take(
    out: Rows,
    count: tl.tensor,
    width: tl.tensor,
    x: Rows,
    places: Rows,
    SIZE: tl.constexpr,
    RESULTS: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows, columns, exists = begin(count, width, ROWS, RUN, OVERLAP)
    place = tl.load(places.data + rows * places.stride + columns, exists, other=0)
    is_valid = (place >= 0) & (place < SIZE)
    source = columns // RESULTS * SIZE + tl.where(is_valid, place, 0).to(tl.int32)
    values = widened(tl.load(x.data + rows * x.stride + source, exists))
    store(out.data + rows * out.stride + columns, tl.where(is_valid, values, float("nan")), exists)


def take(ctx: Context, op: ops.Take, out: Tensor) -> list[Launch]:
    runs, width = op.x.shape[1] // max(1, op.size), out.shape[1]
    require(runs > 0 and width % runs == 0, "the places do not divide among the runs")
    operands = ctx.repeatable(op.x, runs * op.size), ctx.operand(op.places, width)
    return by_tiles(_take, ctx, out, *operands, op.size, width // runs)


@triton.jit(do_not_specialize=["count"])
def _look_up_places(
    out: Rows,
    count: tl.tensor,
    width: tl.tensor,
    table: Rows,
    places: Rows,
    LENGTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows, columns, exists = begin(count, width, ROWS, RUN, OVERLAP)
    place = tl.load(places.data + rows * places.stride + columns // SIZE, exists, other=0)
    is_valid = (place >= 0) & (place < LENGTH)
    source = tl.where(is_valid, place, 0).to(tl.int64) * table.stride + columns % SIZE
    values = widened(tl.load(table.data + source, exists))
    store(out.data + rows * out.stride + columns, tl.where(is_valid, values, float("nan")), exists)


def look_up(ctx: Context, op: ops.LookUp, out: Tensor) -> list[Launch]:
    length, size = op.table.shape
    require(op.places.shape[1] * size == out.shape[1], "the result has not one row for each place")
    operands = ctx.operand(op.table, size, 1), ctx.operand(op.places, op.places.shape[1])
    return by_tiles(_look_up_places, ctx, out, *operands, length, size)


@triton.jit(do_not_specialize=["count"])
def _mix(
    out: Rows,
    count: tl.tensor,
    width: tl.tensor,
    x: Rows,
    shares: Rows,
    SHARES: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows, columns, exists = begin(count, width, ROWS, RUN, OVERLAP)
    total = tl.full((ROWS, RUN), 0, tl.float32)
    for run in range(SHARES):
        values = widened(tl.load(x.data + rows * x.stride + run * width + columns, exists))
        share = widened(tl.load(shares.data + rows * shares.stride + run + 0 * columns, exists))
        total = tl.fma(values, share, total)
    store(out.data + rows * out.stride + columns, total, exists)


def mix(ctx: Context, op: ops.Mix, out: Tensor) -> list[Launch]:
    count = op.shares.shape[1]
    operands = ctx.operand(op.x, count * out.shape[1]), ctx.operand(op.shares, count)
    return by_tiles(_mix, ctx, out, *operands, count)


KERNELS: Kernels = {
    ops.LookUp: look_up,
    ops.Mix: mix,
    ops.Softmax: softmax,
    ops.SumRuns: sum_runs,
    ops.TopPlaces: top_places,
    ops.Take: take,
}
