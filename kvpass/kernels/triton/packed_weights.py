"""Reads the matrices of `kernels/packed.py` where they lie, and turns inputs to match their columns."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpass.kernels import packed
from kvpass.kernels.packed import PackedMatrix, Rounded
from kvpass.kernels.triton.launch import Context, Launch, Rows, require, tiles_of
from kvpass.kernels.triton.primitives import await_inputs, inlined, let_next_start, pick_bytes, store, widened

_PANEL, _SLAB, _CHUNK, _ROTATION = map(
    tl.constexpr, (packed.PANEL, packed.SLAB, packed.CHUNK, packed.ROTATION)
)


@dataclass(frozen=True)
class Packing:
    """A format and a row's length, worked out to the byte. A header field that it lacks lies at -1."""

    bits: int
    low_bits: int
    group: int
    zero: int
    step_bits: int
    has_offsets: bool
    wide: bool
    rotated: bool
    reordered: bool
    powers: bool
    float_steps: bool
    float_codes: bool
    index_bits: int
    orders: int
    columns: int
    padded: int
    prefix_bytes: int
    panel_bytes: int
    header_bytes: int
    levels: tuple[int, ...]  # four in each word
    minimums: int
    steps: int
    offset_steps: int
    high_bits: int
    order_numbers: int

    @staticmethod
    def of(matrix: PackedMatrix) -> "Packing":
        form, (rows, columns) = matrix.format, matrix.shape
        require(len(form.levels) == (16 if form.levels else 0), "a format has levels, but not 16")
        require(
            len(matrix.data) >= form.nbytes(matrix.first_row + rows, columns), "a packed matrix is cut short"
        )
        require(
            matrix.data.is_contiguous() and matrix.data.data_ptr() % 4 == 0, "a packed matrix is misaligned"
        )
        sizes = (packed.PANEL * dtype.itemsize * count for dtype, count in form.header.values())
        starts = dict(zip(form.header, accumulate(sizes, initial=0), strict=False))
        given = {name: getattr(form, name) for name in Packing.__annotations__ if hasattr(form, name)}
        worked_out: dict[str, Any] = {
            "low_bits": form.code_parts[0][0],
            "has_offsets": form.offsets != "none",
            "columns": columns,
            "padded": form.padded(columns),
            "prefix_bytes": form.prefix_bytes(columns),
            "panel_bytes": form.panel_bytes(columns),
            "levels": tuple(np.array(form.levels, np.uint8).view("<i4").tolist()),
        }
        worked_out |= {name: starts.get(name, -1) for name in Rounded._fields[2:]}
        return Packing(**given | worked_out)


@inlined
def _runs(words: tl.tensor, runs: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(words[:, None] + runs * _PANEL, wanted, other=0)


@inlined
def _code_bits(
    words: tl.tensor,
    chunks: tl.tensor,
    AT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """WIDTH bits of each code from bit AT on, or its level. `chunks` is how many each row has left."""
    lanes = tl.arange(0, DEPTH // _CHUNK * WIDTH)[None, :]
    held = _runs(words, lanes // WIDTH * P.bits + AT + lanes % WIDTH, lanes // WIDTH < chunks[:, None])
    return _fields(held, AT, WIDTH, P)


@inlined
def _grid_levels(
    grid: tl.tensor,
    high_bits: tl.tensor,
    words: tl.tensor,
    first_chunk: tl.tensor,
    chunks: tl.tensor,
    DEPTH: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """The same for a format with a grid. `first_chunk` counts from the slab's start."""
    RUNS: tl.constexpr = 2 if P.bits == 3 else 1
    WIDTH: tl.constexpr = P.index_bits - 8
    eights = tl.arange(0, DEPTH // 8)[None, :]
    chunk, place = eights // 4, eights % 4
    exists = chunk < chunks[:, None]
    held = tl.full(exists.shape, 0, tl.int32)
    for run in tl.static_range(RUNS):
        index = _runs(words, chunk * P.bits + run, exists) >> 8 * place & 255
        if WIDTH > 0:
            bit = (((first_chunk[:, None] + chunk) * RUNS + run) * 4 + place) * WIDTH
            index = index | (_runs(high_bits, bit // 32, exists) >> bit % 32 & ((1 << WIDTH) - 1)) << 8
        held = held | tl.load(grid + index) << 4 * run
    if P.bits > 1:
        held = held | (_runs(words, chunk * P.bits + RUNS, exists) >> place & 0x11111111) << 3
    return _fields(held, 0, 4, P)


@inlined
def _fields(words: tl.tensor, AT: tl.constexpr, WIDTH: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    held, inputs = words[:, :, None], tl.arange(0, 32 // WIDTH)[None, None, :]
    shifts = inputs % 4 * 8 + inputs // 4 * WIDTH
    if len(P.levels) > 0:
        # Four nibbles at a time are looked up in each half of the levels, and their top bits choose.
        nibbles = held >> (shifts & 16)
        low = pick_bytes(P.levels[0], P.levels[1], nibbles & 0x7777)
        high = pick_bytes(P.levels[2], P.levels[3], nibbles & 0x7777)
        codes = pick_bytes(low, high, (nibbles & 0x8888) >> 1 | 0x3210) >> (shifts & 15) * 2 & 255
    else:
        codes = (held >> shifts & ((1 << WIDTH) - 1)) << AT
    return tl.reshape(codes, (words.shape[0], words.shape[1] * (32 // WIDTH)))


@inlined
def _numbers(field: tl.tensor, index: tl.tensor, exists: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P.powers:
        exponents = tl.load(field + index, exists, other=0).to(tl.int32)
        numbers = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True) * 0.5
    else:
        DTYPE: tl.constexpr = tl.float32 if P.wide else tl.float16
        numbers = widened(tl.load(field.to(tl.pointer_type(DTYPE)) + index, exists, other=0))
    return numbers


@inlined
def _float8_values(codes: tl.tensor) -> tl.tensor:
    """By way of fp16, which has E4M3's subnormals too. Older GPUs cannot convert E4M3 itself."""
    halves = (codes & 127) << 7 | (codes & 128) << 8
    return halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@inlined
def unpacked(
    data: tl.tensor, rows: tl.tensor, starts: tl.tensor, DEPTH: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """DEPTH stored columns of each row in fp32, from its start on, which is a multiple of DEPTH."""
    slab_bytes: tl.constexpr = P.header_bytes + _PANEL * _SLAB * P.bits // 8
    slabs = (
        data + P.prefix_bytes + (rows // _PANEL).to(tl.int64) * P.panel_bytes + starts // _SLAB * slab_bytes
    )
    lanes, within = rows % _PANEL, starts % _SLAB

    words = (
        (slabs + P.header_bytes).to(tl.pointer_type(tl.int32)) + within // _CHUNK * P.bits * _PANEL + lanes
    )
    chunks = (P.padded - starts) // _CHUNK
    if P.index_bits > 0:
        grid, high_bits = data.to(tl.pointer_type(tl.int32)), (slabs + P.high_bits).to(words.dtype) + lanes
        codes = _grid_levels(grid, high_bits, words, within // _CHUNK, chunks, DEPTH, P)
    else:
        codes = _code_bits(words, chunks, 0, P.low_bits, DEPTH, P)
        if P.bits > P.low_bits:
            codes = codes | _code_bits(words, chunks, P.low_bits, P.bits - P.low_bits, DEPTH, P)
    if P.float_codes:
        levels = _float8_values(codes)
    else:
        # A float of 2^23 has its integer in its low bits, and this is quicker than a conversion.
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + P.zero)

    RUN: tl.constexpr = min(P.group, DEPTH)
    groups = (within[:, None] + tl.arange(0, DEPTH // RUN)[None, :] * RUN) // P.group
    header, of_group, exists = slabs[:, None], groups * _PANEL + lanes[:, None], chunks[:, None] > 0
    of_number = lanes[:, None] if P.step_bits > 0 else of_group
    scales = _numbers(header, of_number, exists, P)
    offsets = _numbers(header + P.minimums, of_number, exists, P) if P.minimums >= 0 else -scales
    if P.index_bits > 0:
        pairs = tl.load(header + P.steps + groups // 2 * _PANEL + lanes[:, None], exists, other=0).to(
            tl.int32
        )
        scales = scales * ((pairs >> groups % 2 * 4 & 15).to(tl.float32) * 0.25 + 0.125)
    elif P.step_bits > 0:
        steps = tl.load(header + P.steps + of_group, exists, other=0)
        if P.step_bits == 4:
            scales, offsets = scales * (steps & 15).to(tl.float32), offsets * (steps >> 4).to(tl.float32)
        elif P.float_steps:
            scales = scales * _float8_values(steps.to(tl.int32))
        else:
            scales = scales * steps.to(tl.int8, bitcast=True).to(tl.float32)
    if P.offset_steps >= 0:
        offsets = offsets * tl.load(header + P.offset_steps + of_group, exists, other=0).to(tl.float32)

    weights = tl.reshape(levels, (rows.shape[0], DEPTH // RUN, RUN)) * scales[:, :, None]
    if P.has_offsets:
        weights = weights + offsets[:, :, None]
    return tl.reshape(weights, (rows.shape[0], DEPTH))


@inlined
def _rotated(x: tl.tensor) -> tl.tensor:
    """The Hadamard transform of each run of 64 in a slab. A round works on a column's last bit."""
    RUNS: tl.constexpr = _SLAB // _ROTATION
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.reshape(x, (RUNS, _ROTATION // 2, 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (_SLAB,))
    return x


@inlined
def _factors(data: tl.tensor, columns: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return widened(tl.load(data.to(tl.pointer_type(tl.bfloat16)) + columns, columns < P.padded, other=0))


@inlined
def inputs_of(data: tl.tensor, row: tl.tensor, columns: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The inputs that these columns of a stored row are multiplied with."""
    if P.reordered:
        order = data.to(tl.pointer_type(tl.int32)) + (P.index_bits > 0) * (1 << P.index_bits)
        if P.orders > 0:
            numbers = data + P.prefix_bytes + (row // _PANEL).to(tl.int64) * P.panel_bytes + P.order_numbers
            number = tl.load(numbers.to(tl.pointer_type(tl.uint16)) + row % _PANEL).to(tl.int64)
            order += tl.minimum(number, P.orders - 1) * P.padded
        named = tl.load(order + columns, columns < P.columns, other=0)
        columns = tl.minimum(tl.maximum(named, 0), P.columns - 1)
    return columns


@triton.jit
def _look_up(
    out: Rows,
    data: tl.tensor,
    first_row: tl.tensor,
    indices: tl.tensor,
    P: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    await_inputs(OVERLAP)
    row, start, one = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SLAB, tl.arange(0, 1)
    stored = first_row + tl.load(indices + row)
    values = tl.reshape(unpacked(data, one + stored, one + start, _SLAB, P), (_SLAB,))
    columns = start + tl.arange(0, _SLAB)
    if P.rotated:
        values = _rotated(values) * _factors(data, columns, P)
    store(out.data + row * out.stride + inputs_of(data, stored, columns, P), values, columns < P.columns)


def look_up_packed(ctx: Context, out: Tensor, table: PackedMatrix, indices: Tensor) -> Launch:
    packing, grid = Packing.of(table), (ctx.rows, tiles_of(table.shape[1], packed.SLAB))
    operand = ctx.operand(out, packing.columns)
    return Launch(_look_up, grid, operand, table.data, table.first_row, indices, packing, num_warps=1)


@triton.jit
def _turn_inputs(out: Rows, x: Rows, data: tl.tensor, P: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    let_next_start(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SLAB + tl.arange(0, _SLAB)
    inputs = inputs_of(data, 0, columns, P)
    if P.rotated:
        factors = _factors(data, columns, P)
    await_inputs(OVERLAP)
    values = widened(tl.load(x.data + row * x.stride + inputs, columns < P.columns, other=0))
    if P.rotated:
        values = _rotated(values * factors)
    store(out.data + row * out.stride + columns, values, columns < P.padded)


def turned_inputs(ctx: Context, x: Tensor, matrix: PackedMatrix, name: object) -> tuple[Tensor, list[Launch]]:
    """An input for each stored column, and what computes them. With several orders, the kernel does."""
    packing = Packing.of(matrix)
    if not (packing.rotated or packing.reordered) or packing.orders:
        return x, []
    out = ctx.workspace.scratch(name, (ctx.rows, packing.padded), torch.bfloat16)
    operands = ctx.operand(out, packing.padded), ctx.operand(x, packing.columns), matrix.data
    grid = ctx.rows, tiles_of(packing.padded, packed.SLAB)
    return out, [Launch(_turn_inputs, grid, *operands, packing, num_warps=1)]
