"""One op for any chain of pointwise functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpass.kernels.ops.base import Op, Operand
from kvpass.kernels.ops.rowwise import ACTIVATIONS, OPERATIONS

MAX_TERMS = 64
# A comparison yields 1 or 0.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **ACTIVATIONS,
    **OPERATIONS,
    **{name: getattr(torch, name) for name in ("abs", "floor", "sqrt", "exp", "expm1", "log", "log1p")},
    **{name: getattr(torch, name) for name in ("pow", "minimum", "maximum", "lt", "le", "eq", "ne")},
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
}


class Read(NamedTuple):
    """Column j is the source's column `start + j // run * run_stride + j % run * stride`."""

    source: int
    start: int
    run: int
    run_stride: int
    stride: int

    def of(self, j: Any) -> Any:
        """For an array of columns."""
        return self.start + j // self.run * self.run_stride + j % self.run * self.stride


class Pointwise(Op):
    """The last of up to 64 terms, for each column.

    A term is `["read", *Read]`, `["number", value]`, or a function's name and the places of earlier terms.
    """

    sources: list[Operand]  # each may be one row for all tokens
    terms: list[list[Any]]
    outputs: int

    def out_width(self) -> int:
        return self.outputs

    def reference(self) -> Tensor:
        def read(*numbers: int) -> Tensor:
            source, start, run, run_stride, stride = numbers
            x = self.sources[source][:, start:]
            strides = x.stride(0), run_stride * x.stride(1), stride * x.stride(1)
            return x.as_strided((len(x), self.outputs // run, run), strides).flatten(1)

        tokens = max(map(len, self.sources))
        return last_term(self.terms, read, self.sources[0]).expand(tokens, self.outputs).clone()


def last_term(terms: list[list[Any]], read: Callable[..., Tensor], like: Tensor) -> Tensor:
    values: list[Tensor] = []
    for function, *arguments in terms:
        if function == "read":
            values.append(read(*arguments))
        elif function == "number":
            values.append(like.new_tensor(arguments[0]))
        else:
            values.append(FUNCTIONS[function](*(values[place] for place in arguments)).to(like.dtype))
    return values[-1]
