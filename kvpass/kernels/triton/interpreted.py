"""The primitives for Triton's interpreter, which holds bf16 as integers, and knows no assembly."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """As a jitted function, each call would spend milliseconds on patching Triton again."""
    return function


def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """In order, as a GPU adds. NumPy's own order would follow the shape of the tile."""
    products = widened(a).handle.data.T[:, :, None] * widened(b).handle.data[:, None, :]
    result = sums + 0.0
    for product in products:
        result.handle.data += product
    return result


def loop_end(index: tl.tensor) -> int:
    """The interpreter's own conversion fails from NumPy 2.4 on."""
    return int(index.handle.data.item()) if isinstance(index, tl.tensor) else int(index)


def _reduction(function: np.ufunc) -> Callable[..., tl.tensor]:
    """Triton's own cannot be interpreted if it was imported before the variable was set, as torch may do."""

    def reduced(x: tl.tensor, axis: int | None = None) -> tl.tensor:
        data = function.reduce(x.handle.data, axis, x.handle.data.dtype)
        result = tl.full(data.shape, 0, x.dtype)
        result.handle.data = np.atleast_1d(data)
        return result

    return reduced


max_of, min_of, sum_of = map(_reduction, (np.fmax, np.fmin, np.add))


def pick_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    words: Sequence[tl.tensor] = [
        (tl.where((selectors >> 4 * i & 4) == 0, low, high) >> (selectors >> 4 * i & 3) * 8 & 255) << 8 * i
        for i in range(4)
    ]
    return words[0] | words[1] | words[2] | words[3]


def rounded(x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    """To nearest, where the interpreter would truncate."""
    if x.dtype == dtype:
        return x
    if dtype != tl.bfloat16:
        return widened(x).to(dtype)
    bits = widened(x).to(tl.uint32, bitcast=True)
    nearest = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)


def widened(x: tl.tensor) -> tl.tensor:
    if x.dtype != tl.bfloat16:
        return x.to(tl.float32)
    return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
