"""The few operations that Triton's interpreter lacks or gets wrong, in a form for each."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)

if INTERPRETED and not TYPE_CHECKING:
    from kvpass.kernels.triton.interpreted import (
        dot,
        inlined,
        loop_end,
        max_of,
        min_of,
        pick_bytes,
        rounded,
        sum_of,
        widened,
    )
else:
    inlined = triton.jit  # for functions that only kernels call
    max_of, min_of, sum_of = tl.max, tl.min, tl.sum

    @inlined
    def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
        return tl.dot(a, b, sums, input_precision="ieee")

    @inlined
    def loop_end(index: tl.tensor) -> tl.tensor:
        return index

    @inlined
    def pick_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
        """Four of two words' eight bytes, each named by a nibble of the selectors."""
        operands = low, high, selectors
        return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)

    @inlined
    def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
        return x.to(DTYPE)

    @inlined
    def widened(x: tl.tensor) -> tl.tensor:
        return x.to(tl.float32)


@inlined
def let_next_start(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@inlined
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Until here a program may read only weights and the step, and write nothing.

    No program may end without this, as the next kernel waits only for the one before it.
    """
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@inlined
def prefetch(addresses: tl.tensor, BYTES: tl.constexpr) -> None:
    """Into L2, from sm_90 on. Addresses and the size must be multiples of 16."""
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; // $0"
    operands = addresses, tl.full(addresses.shape, BYTES, tl.int32)
    tl.inline_asm_elementwise(instruction, "=r,l,r", operands, tl.int32, False, 1)


@inlined
def store(addresses: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(addresses, rounded(x, addresses.dtype.element_ty), mask)
