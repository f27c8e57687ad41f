"""Paged attention with an online softmax, in the manner of FlashAttention-2.

One compiled kernel serves prefill, decode and drafts, so a query's bits are the same in each. A span of
blocks has a softmax of its own, and spans are merged in order: by the program that computed them all, or,
where a step has few queries and each span gets a program, by a second kernel.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.triton import step_layout
from kvpass.kernels.triton.activations import tanh
from kvpass.kernels.triton.expert_linear import expert_linear
from kvpass.kernels.triton.launch import Context, Kernels, Launch, Rows, require, tiles_of
from kvpass.kernels.triton.pools import (
    BLOCK,
    Pools,
    Rotary,
    keys_of,
    load_rotated,
    pools_of,
    rotary_of,
    values_of,
)
from kvpass.kernels.triton.primitives import (
    await_inputs,
    dot,
    inlined,
    let_next_start,
    loop_end,
    max_of,
    min_of,
    rounded,
    store,
    sum_of,
    widened,
)
from kvpass.kernels.triton.sealing import record_of, unsealed

_SPAN, _TILE_FIELDS = tl.constexpr(step_layout.SPAN_BLOCKS), tl.constexpr(step_layout.TILE_FIELDS)
# Finite, so that a query with no key so far has weights of 0 and not NaN.
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_MERGED_AT_ONCE = tl.constexpr(8)


@dataclass(frozen=True)
class _Scoring:
    group: int  # query heads to a KV head
    queries: int  # of a program: its tokens' heads, one token after another
    scale: float
    window: int
    chunked: bool
    softcap: float
    sloped: bool
    latent: bool  # the values are keys too
    slots: int  # of a block, that are read at a time


class _Softmax(NamedTuple):
    """A row for each query. The sums are of exp(score - highest)."""

    highest: tl.tensor
    weights: tl.tensor
    sums: tl.tensor


class _Queries(NamedTuple):
    q: tl.tensor
    positions: tl.tensor
    horizons: tl.tensor
    rows: tl.tensor
    kv_head: tl.tensor
    # These two are read only if the scoring says so.
    slopes: tl.tensor
    value_q: tl.tensor


@inlined
def _empty(QUERIES: tl.constexpr, H: tl.constexpr) -> _Softmax:
    highest = tl.full((QUERIES,), _LOWEST, tl.float32)
    return _Softmax(
        highest, tl.full((QUERIES,), 0, tl.float32), tl.full((QUERIES, H.value_lanes), 0, tl.float32)
    )


@inlined
def _merged(earlier: _Softmax, later: _Softmax) -> _Softmax:
    """Merging with an empty one changes no bit."""
    highest = tl.maximum(earlier.highest, later.highest)
    old, new = tl.exp(earlier.highest - highest), tl.exp(later.highest - highest)
    values = earlier.sums * old[:, None] + later.sums * new[:, None]
    return _Softmax(highest, earlier.weights * old + later.weights * new, values)


@inlined
def _first_read(positions: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Where there is a window."""
    return positions // S.window * S.window if S.chunked else tl.maximum(positions - S.window + 1, 0)


@inlined
def _result(softmax: _Softmax, sinks: Rows | None, heads: tl.tensor) -> tl.tensor:
    if sinks is not None:
        scores = tl.load(sinks.data + heads)
        ones, zeros = tl.full(scores.shape, 1, tl.float32), tl.full(softmax.sums.shape, 0, tl.float32)
        softmax = _merged(softmax, _Softmax(scores, ones, zeros))
    return softmax.sums * tl.where(softmax.weights == 0, 0.0, 1 / softmax.weights)[:, None]


@inlined
def _with_keys(
    softmax: _Softmax,
    queries: _Queries,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    bias: Rows | None,
    IS_OWN: tl.constexpr,
    S: tl.constexpr,
) -> _Softmax:
    scores = dot(queries.q, keys, tl.full((S.queries, S.slots), 0, tl.float32))
    if S.latent:
        scores = dot(queries.value_q, tl.trans(values), scores)
    scores *= S.scale
    if S.softcap > 0:
        scores = tanh(scores * (1 / S.softcap)) * S.softcap
    columns = positions[None, :]
    ages, is_read = queries.positions[:, None] - columns, columns <= queries.horizons[:, None]
    if bias is not None:
        scores += widened(
            tl.load(bias.data + queries.rows[:, None] * bias.stride + columns, is_read, other=0)
        )
    if S.sloped:
        scores -= queries.slopes[:, None] * ages.to(tl.float32)
    if IS_OWN:
        scores = tl.where(is_read, scores, float("-inf"))
    if S.window > 0:
        scores = tl.where(columns >= _first_read(queries.positions, S)[:, None], scores, float("-inf"))

    highest = tl.maximum(softmax.highest, max_of(scores, 1))
    fading, weights = tl.exp(softmax.highest - highest), tl.exp(scores - highest[:, None])
    sums = dot(rounded(weights, values.dtype), values, softmax.sums * fading[:, None])
    return _Softmax(highest, softmax.weights * fading + sum_of(weights, 1), sums)


@inlined
def _with_exact_block(
    softmax: _Softmax,
    queries: _Queries,
    pools: Pools,
    block: tl.tensor,
    index: tl.tensor,
    path: tl.tensor | None,  # the slot of each position, if those differ
    filled: tl.tensor | None,  # how many positions it has, if it is the queries' own
    bias: Rows | None,
    H: tl.constexpr,
    S: tl.constexpr,
) -> _Softmax:
    channels, lanes = tl.arange(0, H.key_lanes)[:, None], tl.arange(0, H.value_lanes)[None, :]
    SLOTS: tl.constexpr = S.slots
    for start in range(0, BLOCK, SLOTS):
        places = start + tl.arange(0, SLOTS)
        slots = places if path is None else tl.load(path + places)
        keys = keys_of(pools, block, queries.kv_head, H) + channels * BLOCK + slots[None, :]
        values = values_of(pools, block, queries.kv_head, H) + slots[:, None] * H.value_size + lanes
        # Values that are not yet written read as 0, since a weight of 0 would not hide a NaN.
        exists = (places[:, None] < (BLOCK if filled is None else filled)) & (lanes < H.value_size)
        k, v = tl.load(keys, channels < H.key_size, other=0), tl.load(values, exists, other=0)
        softmax = _with_keys(softmax, queries, k, v, places + index * BLOCK, bias, filled is not None, S)
    return softmax


@inlined
def _with_sealed_block(
    softmax: _Softmax,
    queries: _Queries,
    record: tl.tensor,
    index: tl.tensor,
    bias: Rows | None,
    H: tl.constexpr,
    S: tl.constexpr,
) -> _Softmax:
    SLOTS: tl.constexpr = S.slots
    for start in range(0, BLOCK, SLOTS):
        places = start + tl.arange(0, SLOTS)
        keys, values = unsealed(record, places, H)
        k, v = rounded(keys, queries.q.dtype), rounded(values, queries.q.dtype)
        softmax = _with_keys(softmax, queries, k, v, places + index * BLOCK, bias, False, S)
    return softmax


@inlined
def _partial_sums(
    partials: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    span: tl.tensor,
    spans: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Where a span's softmax lies for each query: its values, then its highest score and its weights."""
    return partials + ((rows * spans + span) * (H.kv_heads * S.group) + heads) * (H.value_lanes + 4)


@triton.jit(do_not_specialize=["parts", "spans"])
def _attend(
    out: Rows,
    q: Rows,
    pools: Pools,
    rotary: Rotary | None,
    bias: Rows | None,
    slopes: Rows | None,
    sinks: Rows | None,
    value_q: Rows | None,
    partials: tl.tensor,
    positions: tl.tensor,
    horizons: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    parts: tl.tensor,  # programs to a tile
    spans: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    # Later tiles read more blocks, so they start first.
    number, kv_head, span = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tile = tiles + number // parts * _TILE_FIELDS
    first_row, count, path = tl.load(tile), tl.load(tile + 1), tl.load(tile + 6)
    blocks, sealed_blocks = tables + tl.load(tile + 2), tables + tl.load(tile + 3)
    begin, end = tl.load(tile + 4), tl.load(tile + 5)

    lanes = number % parts * S.queries + tl.arange(0, S.queries)
    rows, heads = (first_row + lanes // S.group).to(tl.int64), kv_head * S.group + lanes % S.group
    exists = lanes < count * S.group
    at = tl.load(positions + rows, exists, other=-1)
    ends = tl.load(horizons + rows, exists, other=-1)
    last = max_of(ends)
    own, columns = last // BLOCK, tl.arange(0, H.value_lanes)[None, :]
    if spans > 1:
        begin, end = tl.maximum(begin, span * _SPAN), tl.minimum(end, (span + 1) * _SPAN)
    if S.window > 0:
        begin = tl.maximum(begin, _first_read(min_of(tl.where(exists, at, last)), S) // BLOCK)
    own_block = tl.load(blocks + own, last >= 0, other=0)
    await_inputs(OVERLAP)
    if (last < 0) | (begin >= end):
        return

    DTYPE: tl.constexpr = pools.k.data.dtype.element_ty
    addresses = q.data + rows * q.stride + heads * H.key_size
    rotated = load_rotated(addresses[:, None], rows[:, None], exists[:, None], rotary, H)
    own_slopes = tl.full((S.queries,), 0, tl.float32) if slopes is None else tl.load(slopes.data + heads)
    of_values = rotated
    if value_q is not None:
        addresses = value_q.data + rows * value_q.stride + heads * H.value_size
        of_values = tl.load(addresses[:, None] + columns, exists[:, None] & (columns < H.value_size), other=0)
    queries = _Queries(
        rounded(rotated, DTYPE), at, ends, rows, kv_head, own_slopes, rounded(of_values, DTYPE)
    )
    total, softmax = _empty(S.queries, H), _empty(S.queries, H)
    if H.bits > 0:  # noqa: SIM102 (the first is decided when compiling)
        if (begin == 0) & (own > 0):
            softmax = _with_exact_block(
                softmax, queries, pools, tl.load(blocks), begin, None, None, bias, H, S
            )
            begin += 1
    for index in range(loop_end(begin), loop_end(tl.minimum(end, own))):
        if H.bits > 0:
            record = record_of(pools, tl.load(sealed_blocks + index), kv_head, H)
            softmax = _with_sealed_block(softmax, queries, record, index, bias, H, S)
        else:
            block = tl.load(blocks + index)
            softmax = _with_exact_block(softmax, queries, pools, block, index, None, None, bias, H, S)
        if (index + 1) // _SPAN * _SPAN == index + 1:
            total, softmax = _merged(total, softmax), _empty(S.queries, H)
    if own < end:
        filled = last % BLOCK + 1
        if path < 0:
            softmax = _with_exact_block(softmax, queries, pools, own_block, own, None, filled, bias, H, S)
        else:
            softmax = _with_exact_block(
                softmax, queries, pools, own_block, own, tables + path, filled, bias, H, S
            )
    total = _merged(total, softmax)

    if spans > 1:
        sums = _partial_sums(partials, rows, heads, span, spans, H, S)
        tl.store(sums[:, None] + columns, total.sums, exists[:, None])
        tl.store(sums + H.value_lanes, total.highest, exists)
        tl.store(sums + H.value_lanes + 1, total.weights, exists)
    else:
        results = out.data + rows * out.stride + heads * H.value_size
        store(
            results[:, None] + columns,
            _result(total, sinks, heads),
            exists[:, None] & (columns < H.value_size),
        )


@triton.jit(do_not_specialize=["spans"])
def _merge_spans(
    out: Rows,
    sinks: Rows | None,
    partials: tl.tensor,
    positions: tl.tensor,
    horizons: tl.tensor,
    spans: tl.tensor,
    H: tl.constexpr,
    S: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) + tl.arange(0, 1)
    at, columns = tl.load(positions + row), tl.arange(0, H.value_lanes)[None, :]
    begin = _first_read(at, S) // (_SPAN * BLOCK) if S.window > 0 else 0
    end = tl.load(horizons + row) // (_SPAN * BLOCK) + 1
    await_inputs(OVERLAP)

    total = _empty(1, H)
    for first in range(loop_end(begin), loop_end(end), _MERGED_AT_ONCE):
        # Unrolled, so that the loads do not wait for one another.
        for later in tl.static_range(_MERGED_AT_ONCE):
            sums, exists = _partial_sums(partials, row, head, first + later, spans, H, S), first + later < end
            highest = tl.load(sums + H.value_lanes, exists, other=_LOWEST)
            weights = tl.load(sums + H.value_lanes + 1, exists, other=0)
            total = _merged(
                total, _Softmax(highest, weights, tl.load(sums[:, None] + columns, exists, other=0))
            )
    results = out.data + row * out.stride + head * H.value_size
    store(results[:, None] + columns, _result(total, sinks, head), columns < H.value_size)


def attend(ctx: Context, op: ops.Attend, out: Tensor) -> list[Launch]:
    """It multiplies in the KV's dtype, whatever `round_inputs` says."""
    q, keys, bias, window = op.q, op.keys, op.bias, op.window
    pools, heads = pools_of(op)
    per_kv_head = q.shape[1] // (heads.kv_heads * heads.key_size)
    require(per_kv_head > 0 and window >= op.chunked, "attention has no queries, or a window out of range")
    count, shape, step = per_kv_head * heads.kv_heads, ctx.shape, ctx.step
    results, queries = ctx.operand(out, count * heads.value_size), ctx.operand(q, count * heads.key_size)
    slopes, sinks = (ctx.optional(row, count, 1) for row in (op.slopes, op.sinks))
    operands = (
        pools,
        rotary_of(ctx, op, heads.key_size),
        None if bias is None else ctx.operand(bias, bias.shape[1]),
        slopes,
        sinks,
        ctx.optional(op.value_q, count * heads.value_size),
    )

    is_wide = max(heads.key_lanes, heads.value_lanes) > 256
    slot_bytes = (heads.key_lanes + heads.value_lanes) * keys.element_size()
    slots, block_bytes = BLOCK.value // (keys.element_size() if is_wide else 1), slot_bytes * BLOCK.value
    # A third of shared memory is left for the queries and their weights.
    while slots > 16 and 3 * slots * slot_bytes > 2 * ctx.target.shared_bytes:
        slots //= 2
    is_small = keys.dtype != torch.float32 and heads.value_lanes <= 128
    scoring = _Scoring(
        per_kv_head,
        64 if is_small else 16,
        float(op.scale),
        min(window, 1 << 30),
        op.chunked,
        float(op.softcap),
        slopes is not None,
        op.value_q is not None,
        slots,
    )
    stages = 1 if op.sealed is not None else max(1, min(3, ctx.target.shared_bytes // block_bytes - 2))
    warps = 8 if keys.dtype == torch.float32 or is_wide else 4

    parts = tiles_of(shape.tile_rows * per_kv_head, scoring.queries)
    size = ctx.rows * shape.spans * count * (heads.value_lanes + 4) if shape.spans > 1 else 4
    partials = ctx.workspace.scratch("spans", [size], torch.float32)
    arguments = (
        results,
        queries,
        *operands,
        partials,
        step.positions,
        step.horizons,
        step.tiles[op.group],
        step.tables,
        parts,
        shape.spans,
    )
    grid = shape.tiles * parts, heads.kv_heads, shape.spans
    launches = [Launch(_attend, grid, *arguments, heads, scoring, num_warps=warps, num_stages=stages)]
    if shape.spans > 1:
        merging = results, sinks, partials, step.positions, step.horizons, shape.spans, heads, scoring
        launches.append(Launch(_merge_spans, (ctx.rows, count), *merging, num_warps=1, num_stages=1))
    return launches


KERNELS: Kernels = {ops.Attend: attend, ops.HeadLinear: expert_linear}
