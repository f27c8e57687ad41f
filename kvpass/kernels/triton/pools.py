"""A layer's KV as kernels take it, and the op that rotates keys and writes them and the values."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpass.errors import Unsupported
from kvpass.kernels import ops, step
from kvpass.kernels.program import WIDEST_HEAD
from kvpass.kernels.sealed import BITS, SealedFormat
from kvpass.kernels.triton.launch import Context, Kernels, Launch, Rows, power_of_two, require, tiles_of
from kvpass.kernels.triton.primitives import await_inputs, inlined, let_next_start, store, widened

BLOCK = tl.constexpr(step.BLOCK_SIZE)


@dataclass(frozen=True)
class Heads:
    """The sizes of a layer's KV, and where each field of a sealed record begins."""

    kv_heads: int
    key_size: int
    value_size: int
    key_lanes: int  # the sizes, padded for a tile
    value_lanes: int
    bits: int = 0
    refined: int = 0
    finer_steps: int = 0
    spares_sinks: bool = False
    record_bytes: int = 0
    steps: int = 0
    bases: int = 0
    chosen: int = 0
    key_codes: int = 0
    value_codes: int = 0
    end: int = 0


class Pools(NamedTuple):
    k: Rows  # a row is a block
    v: Rows  # Triton keeps the name `values` for itself
    sealed: Rows | None


class Rotary(NamedTuple):
    cos: Rows
    sin: Rows
    first: Tensor
    second: Tensor


def pools_of(op: ops.PagedOp) -> tuple[Pools, Heads]:
    keys, values, sealed, bits = op.keys, op.values, op.sealed, op.bits
    kv_heads, key_size, value_size = keys.shape[1], keys.shape[2], values.shape[3]
    if (widest := max(key_size, value_size)) > WIDEST_HEAD:
        raise Unsupported(f"its heads are {widest} wide, and the Triton kernels take {WIDEST_HEAD}")
    require(
        keys.shape[3] == step.BLOCK_SIZE and values.shape[1:3] == (kv_heads, step.BLOCK_SIZE),
        "a pool is misshapen",
    )
    require(keys.dtype == values.dtype, "keys and values differ in dtype")
    sizes = [
        kv_heads,
        key_size,
        value_size,
        max(16, power_of_two(key_size)),
        max(16, power_of_two(value_size)),
    ]
    if sealed is not None:
        require(
            bits in BITS.values() and sealed.dtype == torch.uint8,
            "sealed blocks are bytes with 2, 3, 4 or 8 bits a value",
        )
        form = SealedFormat(bits, key_size, value_size)
        require(sealed.shape[1:] == (kv_heads, form.record_bytes), "the sealed pool is misshapen")
        sizes += bits, form.refined, form.finer_steps, form.spares_sinks, form.record_bytes
        sizes += accumulate(form.field_bytes)
    require(
        all(pool is None or pool[0].is_contiguous() for pool in (keys, values, sealed)), "a block has gaps"
    )
    blocks = (None if pool is None else Rows(pool, pool.stride(0)) for pool in (keys, values, sealed))
    return Pools(*blocks), Heads(*sizes)  # type: ignore[arg-type]


def rotary_of(ctx: Context, op: ops.RotaryOp, size: int) -> Rotary | None:
    if op.cos is None or op.sin is None:
        return None
    for order in (orders := (op.first, op.second)):
        require(
            len(order) == size and 0 <= min(order) <= max(order) < size, "a rotation reads outside its head"
        )
    return Rotary(ctx.operand(op.cos, size), ctx.operand(op.sin, size), *map(ctx.workspace.indices, orders))


@inlined
def keys_of(pools: Pools, block: tl.tensor, head: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """The address of [key_size, BLOCK] keys."""
    return pools.k.data + block.to(tl.int64) * pools.k.stride + head * (H.key_size * BLOCK)


@inlined
def values_of(pools: Pools, block: tl.tensor, head: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """The address of [BLOCK, value_size] values."""
    return pools.v.data + block.to(tl.int64) * pools.v.stride + head * (H.value_size * BLOCK)


@inlined
def load_rotated(
    heads: tl.tensor, rows: tl.tensor, exists: tl.tensor, rotary: Rotary | None, H: tl.constexpr
) -> tl.tensor:
    """[heads, key_lanes] in fp32, from a column of heads' addresses. `rows` are their tokens."""
    channels = tl.arange(0, H.key_lanes)[None, :]
    is_channel = channels < H.key_size
    exists = exists & is_channel
    if rotary is None:
        x = widened(tl.load(heads + channels, exists, other=0))
    else:
        first = widened(
            tl.load(heads + tl.load(rotary.first + channels, is_channel, other=0), exists, other=0)
        )
        second = widened(
            tl.load(heads + tl.load(rotary.second + channels, is_channel, other=0), exists, other=0)
        )
        cos = tl.load(rotary.cos.data + rows * rotary.cos.stride + channels, exists, other=0)
        sin = tl.load(rotary.sin.data + rows * rotary.sin.stride + channels, exists, other=0)
        x = first * cos + second * sin
    return x


@triton.jit(do_not_specialize=["count"])
def _store_kv(
    k: Rows,
    v: Rows,
    pools: Pools,
    rotary: Rotary | None,
    slots: tl.tensor,
    count: tl.tensor,
    TOKENS: tl.constexpr,
    H: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    rows, head = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64), tl.program_id(1)
    places = tl.load(slots + rows, rows < count, other=-1)
    block, slot, exists = places // BLOCK, places % BLOCK, places >= 0
    await_inputs(OVERLAP)

    channels, lanes = tl.arange(0, H.key_lanes)[None, :], tl.arange(0, H.value_lanes)[None, :]
    is_value = exists & (lanes < H.value_size)
    values = tl.load(v.data + rows * v.stride + head * H.value_size + lanes, is_value)
    keys = load_rotated(k.data + rows * k.stride + head * H.key_size, rows, exists, rotary, H)
    store(keys_of(pools, block, head, H) + channels * BLOCK + slot, keys, exists & (channels < H.key_size))
    store(values_of(pools, block, head, H) + slot * H.value_size + lanes, values, is_value)


def store_kv(ctx: Context, op: ops.StoreKV, _: None) -> list[Launch]:
    pools, heads = pools_of(op)
    k = ctx.operand(op.k, heads.kv_heads * heads.key_size)
    v = ctx.operand(op.v, heads.kv_heads * heads.value_size)
    rotary, slots = rotary_of(ctx, op, heads.key_size), ctx.step.slots[op.group]
    tokens = 16 if ctx.rows > 4 else 4
    grid = tiles_of(ctx.rows, tokens), heads.kv_heads
    return [Launch(_store_kv, grid, k, v, pools, rotary, slots, ctx.rows, tokens, heads)]


KERNELS: Kernels = {ops.StoreKV: store_kv}
