"""What the recorder has to know of views. A write through one is a scatter into the whole."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from kvpass.compiler.capture.tape import Tape, Value
from kvpass.passes.graph import aten
from kvpass.upstream.torch_private import OpOverload

_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_RESHAPES = (aten.view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.alias.default)


class View(NamedTuple):
    """How a tensor was made of one whose memory it shares."""

    whole: Tensor
    op: OpOverload
    args: tuple[Any, ...]

    def written_back(self, tape: Tape, whole: Value, part: Value) -> Value | None:
        """The whole after the view has become `part`, or None if the op has no inverse."""
        if self.op in _SCATTERS:
            return tape.add(whole.like, _SCATTERS[self.op], whole, part, *self.args)
        if self.op in _RESHAPES:
            return tape.add(whole.like, aten.view.default, part, list(self.whole.shape))
        if self.op is aten.permute.default:
            order = [dim % self.whole.dim() for dim in self.args[0]]
            return tape.add(whole.like, self.op, part, sorted(range(len(order)), key=order.__getitem__))
        return None


def is_clamped(shape: Sequence[int], index: Any, size: int) -> bool:
    """Whether a slice in the index reaches past a dimension of this size."""
    parts = index if isinstance(index, tuple) else (index,)
    taking = [part for part in parts if part is not None]
    at = next((i for i, part in enumerate(taking) if part is Ellipsis), len(taking))
    pairs = [*zip(taking[:at], shape, strict=False), *zip(taking[:at:-1], shape[::-1], strict=False)]
    bounds = (
        bound
        for part, length in pairs
        if isinstance(part, slice) and length == size
        for bound in (part.start, part.stop)
    )
    return any(isinstance(bound, int) and size < abs(bound) < sys.maxsize for bound in bounds)
