"""A formula of many terms, as one kernel that Triton compiles for it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.ops.pointwise import FUNCTIONS, MAX_TERMS, Read
from kvpass.kernels.triton.activations import activated
from kvpass.kernels.triton.launch import Context, Kernels, Launch, Rows, require
from kvpass.kernels.triton.primitives import inlined, store, widened
from kvpass.kernels.triton.rowwise import begin, by_tiles


@inlined
def _in_float64(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """Triton's fp32 functions are approximations whose error grows with the argument."""
    x = x.to(tl.float64)
    if FUNCTION == "exp":
        y = tl.exp(x)
    elif FUNCTION == "log":
        y = tl.log(x)
    elif FUNCTION == "expm1":
        y = tl.where(tl.abs(x) < 1e-5, x + x * x / 2, tl.exp(x) - 1)
    else:
        y = tl.where(tl.abs(x) < 1e-5, x - x * x / 2, tl.log(1 + x))
    return y.to(tl.float32)


@inlined
def _pow(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    size = tl.exp(y.to(tl.float64) * tl.log(tl.abs(x).to(tl.float64))).to(tl.float32)
    size = tl.where((y == 0) | (x == 1) | ((x == -1) & (y == y)), 1.0, size)
    is_whole = tl.floor(y) == y
    is_negative = is_whole & (tl.floor(y * 0.5) != y * 0.5) & (x.to(tl.int32, bitcast=True) < 0)
    has_no_root = (x < 0) & (x > float("-inf")) & ~is_whole
    return tl.where(has_no_root, float("nan"), tl.where(is_negative, size * -1.0, size))


@inlined
def _apply(FUNCTION: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if FUNCTION == "add":
        y = a + b
    elif FUNCTION == "sub":
        y = a - b
    elif FUNCTION == "mul":
        y = a * b
    elif FUNCTION == "div":
        y = tl.div_rn(a, b)
    elif FUNCTION == "pow":
        y = _pow(a, b)
    elif FUNCTION == "minimum":
        y = tl.where((a < b) | (a != a), a, b)
    elif FUNCTION == "maximum":
        y = tl.where((a > b) | (a != a), a, b)
    elif FUNCTION == "lt":
        y = (a < b).to(tl.float32)
    elif FUNCTION == "le":
        y = (a <= b).to(tl.float32)
    elif FUNCTION == "eq":
        y = (a == b).to(tl.float32)
    elif FUNCTION == "ne":
        y = 1 - (a == b).to(tl.float32)
    elif FUNCTION == "where":
        y = tl.where(a == 0, c, b)
    elif FUNCTION == "abs":
        y = tl.abs(a)
    elif FUNCTION == "floor":
        y = tl.floor(a)
    elif FUNCTION == "sqrt":
        y = tl.sqrt_rn(a)
    elif FUNCTION == "exp" or FUNCTION == "expm1" or FUNCTION == "log" or FUNCTION == "log1p":
        y = _in_float64(a, FUNCTION)
    else:
        y = activated(a, FUNCTION)
    return y


@triton.jit(do_not_specialize=["count"])
def _pointwise(
    out: Rows,
    count: tl.tensor,
    width: tl.tensor,
    sources: "tuple[Rows, ...]",
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows, columns, exists = begin(count, width, ROWS, RUN, OVERLAP)
    values = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(len(TERMS)):
        if TERMS[i][0] == "read":
            x = sources[TERMS[i][1]]
            read = TERMS[i][2] + columns // TERMS[i][3] * TERMS[i][4] + columns % TERMS[i][3] * TERMS[i][5]
            value = widened(tl.load(x.data + rows * x.stride + read, exists, other=0))
        elif TERMS[i][0] == "number":
            value = tl.full((ROWS, RUN), TERMS[i][1], tl.int32).to(tl.float32, bitcast=True)
        else:
            value = _apply(TERMS[i][0], values[TERMS[i][1]], values[TERMS[i][2]], values[TERMS[i][3]])
        values = values + (value,)  # noqa: RUF005
    store(out.data + rows * out.stride + columns, values[len(TERMS) - 1], exists)


def pointwise(ctx: Context, op: ops.Pointwise, out: Tensor) -> list[Launch]:
    require(0 < len(op.terms) <= MAX_TERMS, "a formula has no terms, or more than 64")
    terms = []
    for i, (function, *arguments) in enumerate(op.terms):
        if function == "read":
            _check(Read(*arguments), op.sources, out.shape[1])
        elif function == "number":
            # As its bits: kernels are cached by equal arguments, and -0.0 equals 0.0 but NaN not itself.
            arguments = [int(torch.tensor(arguments[0], dtype=torch.float32, device="cpu").view(torch.int32))]
        else:
            require(function in FUNCTIONS, f"there is no function {function}")
            require(
                all(0 <= place < i for place in arguments), "a term reads one that does not come before it"
            )
            arguments = [*arguments, 0, 0][:3]
        # Triton takes a string in a tuple only as a constexpr of its own.
        terms.append(tuple(map(tl.constexpr, (function, *arguments))))
    sources = tuple(ctx.repeatable(x, x.shape[1]) for x in op.sources)
    return by_tiles(_pointwise, ctx, out, sources, tuple(terms))


def _check(read: Read, sources: list[Tensor], width: int) -> None:
    require(0 <= read.source < len(sources), "a term reads no source")
    require(read.run > 0 and width % read.run == 0, "a run's size does not divide its result")
    last = read.start + (width // read.run - 1) * read.run_stride + (read.run - 1) * read.stride
    require(min(read) >= 0 and last < sources[read.source].shape[1], "a column index is out of range")


KERNELS: Kernels = {ops.Pointwise: pointwise}
