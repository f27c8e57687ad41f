"""Recurrent layers. A program holds a strip of a head's state in registers, through one sequence's visits."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpass.errors import Unsupported
from kvpass.kernels.ops.recurrent import CausalConv, DeltaRule, Mixer, SelectiveScan, StoreRows
from kvpass.kernels.program import WIDEST_HEAD
from kvpass.kernels.step import CARRIED
from kvpass.kernels.triton.activations import activated
from kvpass.kernels.triton.launch import Context, Kernels, Launch, Rows, power_of_two, require, tiles_of
from kvpass.kernels.triton.primitives import await_inputs, inlined, let_next_start, loop_end, sum_of

_CARRIED = tl.constexpr(CARRIED)
_TILE = 2048  # values of a state, or of a row


class States(NamedTuple):
    """A layer's pool, and the step's visits."""

    pool: Rows
    rows: Any
    columns: Any
    walks: Any
    visits: Any


@inlined
def _strip(
    states: States, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The program's head, rows and columns, the last counted through all heads, and which of them exist."""
    let_next_start(OVERLAP)
    await_inputs(OVERLAP)
    head, rows = tl.program_id(1), tl.arange(0, ROWS)[:, None]
    own = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places = (head * states.rows + rows) * states.columns + own
    return head, rows, head * states.columns + own, places, rows < states.rows, own < states.columns


@inlined
def _walk(states: States) -> tuple[tl.tensor, tl.tensor]:
    walk = states.walks + 2 * tl.program_id(0)
    return loop_end(tl.load(walk)), loop_end(tl.load(walk + 1))


@inlined
def _before(
    states: States, visit: tl.tensor, carried: tl.tensor, places: tl.tensor, exists: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The visit's row, and the state before it."""
    row, block = tl.load(states.visits + visit).to(tl.int64), tl.load(states.visits + visit + 1).to(tl.int64)
    if block != _CARRIED:
        tl.debug_barrier()  # another thread may have stored these values
        carried = tl.load(states.pool.data + block * states.pool.stride + places, exists & (block >= 0), 0.0)
    return row, carried


@inlined
def _keep(states: States, visit: tl.tensor, state: tl.tensor, places: tl.tensor, exists: tl.tensor) -> None:
    block = tl.load(states.visits + visit + 2).to(tl.int64)
    if block >= 0:
        tl.debug_barrier()  # another thread may not have loaded these values yet
        tl.store(states.pool.data + block * states.pool.stride + places, state, exists)


@inlined
def _read(operand: Rows, row: tl.tensor, columns: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.load(operand.data + row * operand.stride + columns, exists, 0.0)


@triton.jit
def _causal_conv(
    out: Rows,
    states: States,
    x: Rows,
    weight: Rows,
    bias: Rows,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    _, rows, columns, places, has_row, has_column = _strip(states, ROWS, COLUMNS, OVERLAP)
    exists, state = has_row & has_column, tl.full((ROWS, COLUMNS), 0, tl.float32)
    weights = _read(weight, rows, columns, exists)
    is_next = (rows + 1 == tl.arange(0, ROWS)[None, :])[:, :, None]
    first, end = _walk(states)
    for visit in range(first, end, 3):
        row, state = _before(states, visit, state, places, exists)
        shifted = sum_of(tl.where(is_next, state[None, :, :], 0.0), 1)
        state = tl.where(rows == states.rows - 1, _read(x, row, columns, has_column), shifted)
        y = sum_of(state * weights, 0)[None, :]
        if bias is not None:
            y += _read(bias, 0, columns, has_column)
        tl.store(out.data + row * out.stride + columns, activated(y, ACTIVATION), has_column)
        _keep(states, visit, state, places, exists)


@triton.jit
def _delta_rule(
    out: Rows,
    states: States,
    q: Rows,
    k: Rows,
    v: Rows,
    gate: Rows,
    beta: Rows,
    heads_a_key: tl.tensor,
    ONE_GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, rows, columns, places, has_row, has_column = _strip(states, ROWS, COLUMNS, OVERLAP)
    exists, state = has_row & has_column, tl.full((ROWS, COLUMNS), 0, tl.float32)
    keys, gates = (
        head // heads_a_key * states.rows + rows,
        head + 0 * rows if ONE_GATE else head * states.rows + rows,
    )
    first, end = _walk(states)
    for visit in range(first, end, 3):
        row, state = _before(states, visit, state, places, exists)
        key, state = _read(k, row, keys, has_row), state * tl.exp(_read(gate, row, gates, has_row))
        change = _read(v, row, columns, has_column) - sum_of(key * state, 0)[None, :]
        state += key * (change * tl.load(beta.data + row * beta.stride + head))
        y = sum_of(_read(q, row, keys, has_row) * state, 0)[None, :]
        tl.store(out.data + row * out.stride + columns, y, has_column)
        _keep(states, visit, state, places, exists)


@triton.jit
def _selective_scan(
    out: Rows,
    states: States,
    x: Rows,
    dt: Rows,
    a: Rows,
    b: Rows,
    c: Rows,
    skip: Rows,
    heads_a_key: tl.tensor,
    BY_HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, rows, columns, places, has_row, has_column = _strip(states, ROWS, COLUMNS, OVERLAP)
    exists, state = has_row & has_column, tl.full((ROWS, COLUMNS), 0, tl.float32)
    keys, own = head // heads_a_key * states.rows + rows, head + 0 * columns if BY_HEAD else columns
    rates = _read(a, 0, own, has_column) if BY_HEAD else _read(a, rows, own, exists)
    first, end = _walk(states)
    for visit in range(first, end, 3):
        row, state = _before(states, visit, state, places, exists)
        inputs, step = _read(x, row, columns, has_column), _read(dt, row, own, has_column)
        state = state * tl.exp(step * rates) + _read(b, row, keys, has_row) * (step * inputs)
        y = sum_of(_read(c, row, keys, has_row) * state, 0)[None, :]
        if skip is not None:
            y += _read(skip, 0, columns, has_column) * inputs
        tl.store(out.data + row * out.stride + columns, y, has_column)
        _keep(states, visit, state, places, exists)


def _by_strips(
    kernel: triton.JITFunction, ctx: Context, op: Mixer, out: Tensor, *arguments: object
) -> list[Launch]:
    heads, rows, columns = op.shape
    if rows > WIDEST_HEAD:
        raise Unsupported(
            f"a recurrent layer's state is {rows} deep, and the GPU's kernels take {WIDEST_HEAD}"
        )
    is_dense = op.state.dtype == torch.float32 and op.state[0].is_contiguous()
    require(is_dense and op.state.shape[1:] == (heads, rows, columns), "a pool has states of another shape")
    states = States(Rows(op.state, op.state.stride(0)), rows, columns, ctx.step.walks, ctx.step.tables)
    strip = min(power_of_two(columns), _TILE // max(16, power_of_two(rows)))
    grid, result = (ctx.shape.walks, heads, tiles_of(columns, strip)), ctx.operand(out, heads * columns)
    return [Launch(kernel, grid, result, states, *arguments, power_of_two(rows), strip)]


def _heads_a_key(op: Mixer, keys: Tensor) -> int:
    require(
        op.shape[0] * op.shape[1] % keys.shape[1] == keys.shape[1] % op.shape[1] == 0, "heads have no keys"
    )
    return op.shape[0] * op.shape[1] // keys.shape[1]


def causal_conv(ctx: Context, op: CausalConv, out: Tensor) -> list[Launch]:
    require(op.shape[0] == 1, "a convolution's state has one head")
    _, taps, width = op.shape
    operands = ctx.operand(op.x, width), ctx.operand(op.weight, width, taps), ctx.optional(op.bias, width, 1)
    return _by_strips(_causal_conv, ctx, op, out, *operands, op.activation)


def delta_rule(ctx: Context, op: DeltaRule, out: Tensor) -> list[Launch]:
    (heads, rows, _), has_one_gate = op.shape, op.gate.shape[1] == op.shape[0]
    q, k, v = (
        ctx.operand(op.q, op.k.shape[1]),
        ctx.operand(op.k, op.k.shape[1]),
        ctx.operand(op.v, op.out_width()),
    )
    gate, beta = ctx.operand(op.gate, heads if has_one_gate else heads * rows), ctx.operand(op.beta, heads)
    return _by_strips(_delta_rule, ctx, op, out, q, k, v, gate, beta, _heads_a_key(op, op.k), has_one_gate)


def selective_scan(ctx: Context, op: SelectiveScan, out: Tensor) -> list[Launch]:
    (heads, rows, _), width, keys = op.shape, op.out_width(), op.b.shape[1]
    by_head = op.a.shape == (1, heads)
    a = ctx.operand(op.a, heads, 1) if by_head else ctx.operand(op.a, width, rows)
    x, dt, skip = ctx.operand(op.x, width), ctx.operand(op.dt, op.a.shape[1]), ctx.optional(op.skip, width, 1)
    operands = x, dt, a, ctx.operand(op.b, keys), ctx.operand(op.c, keys), skip
    return _by_strips(_selective_scan, ctx, op, out, *operands, _heads_a_key(op, op.b), by_head)


@triton.jit
def _store_rows(
    log: Rows,
    logs: tl.tensor,
    sources: tl.tuple,
    starts: tl.tuple,
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    await_inputs(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
    block = tl.load(logs + row).to(tl.int64)
    for i in tl.static_range(len(sources)):
        is_own = (block >= 0) & (columns >= starts[i]) & (columns < starts[i + 1])
        tl.store(
            log.data + block * log.stride + columns,
            _read(sources[i], row, columns - starts[i], is_own),
            is_own,
        )


def store_rows(ctx: Context, op: StoreRows, _: None) -> list[Launch]:
    starts = tuple(accumulate((source.shape[1] for source in op.sources), initial=0))
    sources = tuple(ctx.operand(source, source.shape[1]) for source in op.sources)
    log, grid = ctx.operand(op.log, starts[-1], 1), (ctx.rows, tiles_of(starts[-1], _TILE))
    return [Launch(_store_rows, grid, log, ctx.step.logs, sources, starts, _TILE)]


KERNELS: Kernels = {
    CausalConv: causal_conv,
    DeltaRule: delta_rule,
    SelectiveScan: selective_scan,
    StoreRows: store_rows,
}
