"""Writes and reads the records of `kernels/sealed.py`."""

import triton
import triton.language as tl

from kvpass.kernels import ops
from kvpass.kernels import sealed as form
from kvpass.kernels.triton.launch import Context, Kernels, Launch
from kvpass.kernels.triton.pools import BLOCK, Pools, keys_of, pools_of, values_of
from kvpass.kernels.triton.primitives import (
    await_inputs,
    inlined,
    let_next_start,
    max_of,
    min_of,
    rounded,
    store,
    sum_of,
    widened,
)

_SHIFT, _LEAST, _GREATEST = map(tl.constexpr, (form.RANK_SHIFT, form.MIN_RANK, form.GREATEST_RANK))
_REFINABLE = tl.constexpr(form.REFINABLE)
_TINY = tl.constexpr(2.0**-126)


@inlined
def record_of(pools: Pools, block: tl.tensor, head: tl.tensor, H: tl.constexpr) -> tl.tensor:
    return pools.sealed.data + block.to(tl.int64) * pools.sealed.stride + head * H.record_bytes  # type: ignore[union-attr]


@inlined
def _step(steps: tl.tensor, base: tl.tensor) -> tl.tensor:
    return ((steps.to(tl.int32) + 8 * base.to(tl.int32)) << _SHIFT).to(tl.float32, bitcast=True)


@inlined
def _centres_and_steps(
    record: tl.tensor, channels: tl.tensor, exists: tl.tensor, OF_VALUES: tl.constexpr, H: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at = channels + OF_VALUES * H.key_size
    centres = widened(tl.load(record.to(tl.pointer_type(tl.bfloat16)) + at, exists, other=0))
    return centres, _step(
        tl.load(record + H.steps + at, exists, other=0), tl.load(record + H.bases + OF_VALUES)
    )


@inlined
def _levels(
    field: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    exists: tl.tensor,
    WIDTH: tl.constexpr,
    H: tl.constexpr,
) -> tl.tensor:
    """Codes less their middle, and 0 where there is none."""
    first, at = field + rows * H.bits // 8 * WIDTH + columns, rows * H.bits % 8
    codes = tl.load(first, exists, other=0).to(tl.int32)
    if 8 % H.bits:
        codes |= tl.load(first + WIDTH, exists & (at + H.bits > 8), other=0).to(tl.int32) << 8
    if H.bits < 8:
        codes = codes >> at & ((1 << H.bits) - 1)
    return tl.where(exists, codes.to(tl.float32) - ((1 << H.bits) - 1) / 2, 0.0)


@inlined
def unsealed(record: tl.tensor, slots: tl.tensor, H: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Keys [key_lanes, slots] and values [slots, value_lanes], in fp32."""
    channels = tl.arange(0, H.key_lanes)[:, None]
    levels = _levels(record + H.key_codes, channels, slots[None, :], channels < H.key_size, BLOCK, H)
    if H.refined > 0:
        finer = tl.full(channels.shape, -1, tl.int32)
        REFINED: tl.constexpr = H.refined
        for index in tl.static_range(REFINED):
            finer = tl.where(channels == tl.load(record + H.chosen + index).to(tl.int32), index, finer)
        levels += _levels(record + H.key_codes, H.key_size + finer, slots[None, :], finer >= 0, BLOCK, H) * (
            1 / (1 << H.bits)
        )
    centres, steps = _centres_and_steps(record, channels, channels < H.key_size, 0, H)
    keys = levels * steps + centres

    lanes = tl.arange(0, H.value_lanes)[None, :]
    centres, steps = _centres_and_steps(record, lanes, lanes < H.value_size, 1, H)
    levels = _levels(record + H.value_codes, slots[:, None], lanes, lanes < H.value_size, H.value_size, H)
    return keys, levels * steps + centres


@inlined
def _nearest(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    # At 2^23 a float has no fraction.
    return tl.minimum(tl.where(x > 0, x, 0.0), LARGEST) + 8388608.0 - 8388608.0


@inlined
def _write_scales(
    record: tl.tensor, x: tl.tensor, SIZE: tl.constexpr, OF_VALUES: tl.constexpr, H: tl.constexpr
) -> None:
    """All of a record but the codes, for x [lanes, BLOCK]."""
    LARGEST: tl.constexpr = (1 << H.bits) - 1.0
    channels = tl.arange(0, x.shape[0])
    exists = channels < SIZE
    # As in torch, a NaN spoils its channel. Triton's own minimum and maximum pass over it.
    spoilt = sum_of(x * 0.0, 1)
    centres = widened(rounded(min_of(x, 1) * 0.5 + max_of(x, 1) * 0.5 + spoilt, tl.bfloat16))
    deviation = x - centres[:, None]
    covering = tl.div_rn(max_of(tl.abs(deviation), 1), tl.full(channels.shape, LARGEST / 2, tl.float32))
    ranks = tl.minimum(
        tl.maximum(((covering.to(tl.int32, bitcast=True) - 1) >> _SHIFT) + 1, _LEAST), _GREATEST
    )
    base = tl.maximum((max_of(tl.where(exists, ranks, 0)) - 248) >> 3, 1)
    steps = tl.maximum(ranks - 8 * base, 0)

    best, least_error = steps, tl.full(channels.shape, float("inf"), tl.float32)
    for finer in range(H.finer_steps + 1):
        tried = tl.maximum(steps - finer, 0)
        step = tl.broadcast_to(_step(tried, base)[:, None], x.shape)
        missed = (
            _nearest(tl.div_rn(deviation, step) + LARGEST / 2, LARGEST) - LARGEST / 2
        ) * step - deviation
        error = sum_of(missed * missed, 1)
        best, least_error = tl.where(error < least_error, tried, best), tl.minimum(error, least_error)

    if not OF_VALUES:
        harm = _step(steps, base) * tl.sqrt_rn(sum_of(x * x, 1))
        harm = tl.where(exists & (channels < _REFINABLE), tl.where(harm >= 0, harm, float("inf")), -1.0)
        for index in range(H.refined):
            chosen = min_of(tl.where(harm == max_of(harm), channels, SIZE))
            tl.store(record + H.chosen + index, chosen.to(tl.uint8))
            best, harm = tl.where(channels == chosen, steps, best), tl.where(channels == chosen, -1.0, harm)

    if OF_VALUES and H.spares_sinks:
        sizes = sum_of(tl.abs(x), 0)
        sizes += sum_of(sizes, 0) / (BLOCK * SIZE) + _TINY
        weights = min_of(sizes) / sizes
        weights *= weights
        step = tl.broadcast_to(_step(best, base)[:, None], x.shape)
        missed = (
            deviation - (_nearest(tl.div_rn(deviation, step) + LARGEST / 2, LARGEST) - LARGEST / 2) * step
        )
        centres += sum_of((weights / sum_of(weights, 0))[None, :] * missed, 1)

    at = channels + OF_VALUES * H.key_size
    store(record.to(tl.pointer_type(tl.bfloat16)) + at, centres, exists)
    tl.store(record + H.steps + at, best.to(tl.uint8), exists)
    tl.store(record + H.bases + OF_VALUES, base.to(tl.uint8))


@inlined
def _codes(
    record: tl.tensor,
    x: tl.tensor,
    channels: tl.tensor,
    exists: tl.tensor,
    OF_VALUES: tl.constexpr,
    H: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each value's code, and as many bits more of it."""
    LARGEST: tl.constexpr = (1 << H.bits) - 1.0
    centres, steps = _centres_and_steps(record, channels, exists, OF_VALUES, H)
    scaled = tl.div_rn(widened(x) - centres, tl.broadcast_to(steps, x.shape)) + LARGEST / 2
    codes = _nearest(scaled, LARGEST)
    return codes.to(tl.int32), _nearest((LARGEST + 1) * (scaled - codes) + LARGEST / 2, LARGEST).to(tl.int32)


@inlined
def _in_line(codes: tl.tensor, rows: tl.tensor, lines: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """The bits that these rows' codes have in these lines of bytes."""
    return codes << (rows * H.bits - lines * 8 + 8) >> 8 & 255


@inlined
def _write_codes(record: tl.tensor, keys: tl.tensor, values: tl.tensor, H: tl.constexpr) -> None:
    SHARING: tl.constexpr = 8 // H.bits + 2 * (8 % H.bits > 0)  # the most rows that have bits in one line
    ROWS: tl.constexpr = H.key_size + H.refined
    slots, lanes = tl.arange(0, BLOCK)[None, :], tl.arange(0, H.value_lanes)[None, :]
    for start in range(0, (ROWS * H.bits + 7) // 8, 16):
        lines, held = start + tl.arange(0, 16)[:, None], tl.full((16, BLOCK), 0, tl.int32)
        for part in tl.static_range(SHARING):
            rows = lines * 8 // H.bits + part
            exists, is_finer = rows < ROWS, rows >= H.key_size
            chosen = tl.load(record + H.chosen + (rows - H.key_size), exists & is_finer, other=0).to(tl.int32)
            channels = tl.where(is_finer, chosen, rows)
            codes, finer = _codes(
                record, tl.load(keys + channels * BLOCK + slots, exists), channels, exists, 0, H
            )
            held |= _in_line(tl.where(exists, tl.where(is_finer, finer, codes), 0), rows, lines, H)
        tl.store(record + H.key_codes + lines * BLOCK + slots, held.to(tl.uint8), lines * 8 < ROWS * H.bits)

    is_value = lanes < H.value_size
    for start in range(0, BLOCK * H.bits // 8, 16):
        lines, held = start + tl.arange(0, 16)[:, None], tl.full((16, H.value_lanes), 0, tl.int32)
        for part in tl.static_range(SHARING):
            rows = lines * 8 // H.bits + part
            x = tl.load(values + rows * H.value_size + lanes, is_value & (rows < BLOCK))
            held |= _in_line(_codes(record, x, lanes, is_value, 1, H)[0], rows, lines, H)
        exists = is_value & (lines * 8 < BLOCK * H.bits)
        tl.store(record + H.value_codes + lines * H.value_size + lanes, held.to(tl.uint8), exists)
    if H.end < H.record_bytes:
        tl.store(record + H.end, 0)


@triton.jit
def _seal(pools: Pools, seals: tl.tensor, H: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    let_next_start(OVERLAP)
    await_inputs(OVERLAP)
    block, head = tl.load(seals + 2 * tl.program_id(0)), tl.program_id(1)
    if block >= 0:
        record = record_of(pools, tl.load(seals + 2 * tl.program_id(0) + 1), head, H)
        keys, values = keys_of(pools, block, head, H), values_of(pools, block, head, H)
        channels, lanes = tl.arange(0, H.key_lanes)[:, None], tl.arange(0, H.value_lanes)[:, None]
        slots = tl.arange(0, BLOCK)[None, :]
        k = tl.load(keys + channels * BLOCK + slots, channels < H.key_size, other=0)
        _write_scales(record, widened(k), H.key_size, 0, H)
        v = tl.load(values + slots * H.value_size + lanes, lanes < H.value_size, other=0)
        _write_scales(record, widened(v), H.value_size, 1, H)
        tl.debug_barrier()  # the codes are made from what other threads have just written
        _write_codes(record, keys, values, H)


def seal_kv(ctx: Context, op: ops.SealKV, _: None) -> list[Launch]:
    pools, heads = pools_of(op)
    grid, seals = (ctx.shape.seals, heads.kv_heads), ctx.step.seals[op.group]
    return [Launch(_seal, grid, pools, seals, heads, num_warps=8, num_stages=1)] if grid[0] else []


KERNELS: Kernels = {ops.SealKV: seal_kv}
