"""A linear for each expert, on the tokens that chose it. A program whose expert has none reads no weight.

The tile is the same for any number of tokens, and so are a token's bits.
"""

import dataclasses

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.packed import PANEL, SLAB, round_up
from kvpass.kernels.triton import rowwise
from kvpass.kernels.triton.activations import activated
from kvpass.kernels.triton.launch import Context, Kernels, Launch, Rows, require, tiles_of
from kvpass.kernels.triton.linear import DTYPES, Factor, load_inputs, load_weights, with_inputs
from kvpass.kernels.triton.linear_tiles import Tiling, can_pipeline
from kvpass.kernels.triton.packed_weights import inputs_of
from kvpass.kernels.triton.primitives import (
    await_inputs,
    dot,
    inlined,
    let_next_start,
    loop_end,
    rounded,
    store,
    sum_of,
    widened,
)

_SORTED_AT_ONCE = 64
_MAX_EXPERTS = (1 << 16) - 2  # a grid's second dimension


@triton.jit(do_not_specialize=["total"])
def _list_choices(
    lists: Rows,  # for each expert, and then for the strays: how many choices it has, and their numbers
    chosen: Rows,
    total: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    await_inputs(OVERLAP)
    expert, lanes = tl.program_id(0), tl.arange(0, AT_ONCE)
    own, count = lists.data + expert.to(tl.int64) * lists.stride, tl.full((), 0, tl.int32)
    for start in range(0, loop_end(total), AT_ONCE):
        numbers = start + lanes
        choice = tl.load(
            chosen.data + numbers // CHOICES * chosen.stride + numbers % CHOICES, numbers < total
        )
        choice = tl.where((choice >= 0) & (choice < EXPERTS), choice, EXPERTS).to(tl.int32)
        is_mine = (choice == expert) & (numbers < total)
        earlier = sum_of((is_mine[None, :] & (lanes[None, :] < lanes[:, None])).to(tl.int32), 1)
        tl.store(own + 1 + count + earlier, numbers, is_mine)
        count += sum_of(is_mine.to(tl.int32), 0)
    tl.store(own, count)


@inlined
def _with_bias(sums: tl.tensor, bias: Rows | None, rows: tl.tensor) -> tl.tensor:
    if bias is not None:
        sums = tl.fma(sums, 1.0, widened(tl.load(bias.data + rows))[:, None])
    return sums


@inlined
def _reordered_inputs(
    stack: Factor, row: tl.tensor, tokens: tl.tensor, at: tl.tensor, S: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """In the order of one of the stack's rows."""
    columns = at + tl.arange(0, S.depth)[:, None]
    x = stack.x + tokens.to(tl.int64)[None, :] * stack.x_stride
    x += inputs_of(stack.data, stack.first_row + row, columns, P)
    return rounded(tl.load(x, columns < P.columns, other=0), S.dtype)


@triton.jit
def _expert_linear(
    out: Rows,
    stack: Factor,
    bias: Rows | None,
    lists: Rows,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHOICES: tl.constexpr,
    SHARING: tl.constexpr,  # how many choices read one row of x
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
    ORDERED: tl.constexpr,  # rows have orders of their own
    OVERLAP: tl.constexpr,
) -> None:
    let_next_start(OVERLAP)
    await_inputs(OVERLAP)
    expert, outputs = tl.program_id(1), tl.program_id(0) * S.outputs + tl.arange(0, S.outputs)
    first = tl.minimum(expert, EXPERTS - 1) * (OUTPUTS + OUTPUTS * GATED)
    rows, top = first + tl.minimum(outputs, OUTPUTS - 1), first + tl.program_id(0) * S.outputs
    own = lists.data + expert.to(tl.int64) * lists.stride
    count = tl.load(own)
    for start in range(0, loop_end(count), S.tokens):
        lanes = start + tl.arange(0, S.tokens)
        numbers = tl.load(own + 1 + lanes, lanes < count, other=0)
        sums = tl.full((S.outputs, S.tokens), 0, tl.float32)
        up_sums = sums
        for at in range(0, S.part, S.depth):
            if ORDERED:
                x = _reordered_inputs(stack, top, numbers // SHARING, at, S, P)
            else:
                x = load_inputs(stack, numbers // SHARING, lists.stride, at + 0 * lanes, S)
            sums = dot(load_weights(stack, rows, at + 0 * rows, S, P), x, sums)
            if GATED:
                if ORDERED:
                    x = _reordered_inputs(stack, top + OUTPUTS, numbers // SHARING, at, S, P)
                up_sums = dot(load_weights(stack, rows + OUTPUTS, at + 0 * rows, S, P), x, up_sums)
        y = activated(_with_bias(sums, bias, rows), ACTIVATION)
        if GATED:
            y = y * _with_bias(up_sums, bias, rows + OUTPUTS)
        results = out.data + (numbers // CHOICES).to(tl.int64) * out.stride + numbers % CHOICES * OUTPUTS
        exists = (outputs < OUTPUTS)[:, None] & (lanes < count)[None, :]
        # Not a choice between the sums themselves and 0: see `linear._add_parts`.
        y = tl.where(expert < EXPERTS, tl.fma(y, 1.0, 0.0), 0.0)
        store(results[None, :] + outputs[:, None], y, exists)


def expert_linear(ctx: Context, op: ops.ExpertLinear, out: Tensor) -> list[Launch]:
    x, [stack], choices, experts, gated = op.x, op.weights, op.chosen.shape[1], op.experts, op.gated
    require(0 < choices <= experts <= _MAX_EXPERTS, "there are too many experts, or too many choices")
    require(len(stack) % (experts * (1 + gated)) == 0, "a weight's rows do not divide among its experts")
    outputs, total = len(stack) // experts // (1 + gated), ctx.rows * choices

    sharing, x_ctx, copying = choices, ctx, []
    if x.shape[1] != stack.shape[1]:
        ctx.operand(x, choices * stack.shape[1])
        if not x.is_contiguous():
            whole = ctx.workspace.scratch("choices' inputs", (ctx.rows, x.shape[1]), x.dtype)
            copying, x = rowwise.activate(ctx, ops.Activate(x=x, activation="identity"), whole), whole
        sharing, x_ctx, x = 1, dataclasses.replace(ctx, rows=total), x.view(-1, stack.shape[1])
    [(factor, packing)], turning = with_inputs(x_ctx, x, [stack])

    lists = ctx.workspace.scratch("choices", (experts + 1, round_up(1 + total, 16)), torch.int32)
    listed = Rows(lists, lists.stride(0))
    listing = Launch(
        _list_choices,
        (experts + 1,),
        *(listed, ctx.operand(op.chosen, choices), total, experts, choices, _SORTED_AT_ONCE),
    )
    dtype = torch.bfloat16 if packing else factor.data.dtype if op.round_inputs else torch.float32
    ordered = bool(packing and packing.orders)
    stages = 3 if can_pipeline(ctx, gated, factor.x.element_size(), DTYPES[dtype]) else 1
    tiling = _tiling(factor.inputs, DTYPES[dtype], ordered, stages)
    product = Launch(
        _expert_linear,
        (tiles_of(outputs, tiling.outputs), experts + 1),
        *(ctx.operand(out, choices * outputs), factor, ctx.optional(op.bias, len(stack), 1), listed),
        *(experts, outputs, choices, sharing, gated, op.activation, tiling, packing, ordered),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return [*copying, *turning, listing, product]


def _tiling(inputs: int, dtype: tl.dtype, ordered: bool, stages: int) -> Tiling:
    part = round_up(inputs, SLAB // 2)
    shape = {"outputs": PANEL if dtype == tl.float32 or ordered else 64, "tokens": 16, "depth": 64}
    return Tiling(
        1, part, part != inputs, dtype, turned=False, together=1, **shape, warps=4, stages=stages, ahead=0
    )


KERNELS: Kernels = {ops.ExpertLinear: expert_linear}
