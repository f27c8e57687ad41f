"""Where the elements of a tensor of any shape lie in flat `[tokens, width]` values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.graph import aten, insert, shaped, val

# The ops that only move elements.
MOVES = {
    aten.reshape.default,
    aten.permute.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.expand.default,
    aten.repeat.default,
    aten.flip.default,
    aten.roll.default,
    aten.clone.default,
    aten.cat.default,
    aten.stack.default,
    aten.slice_scatter.default,
    aten.select_scatter.default,
}


@dataclass(frozen=True)
class Layout:
    """The tensor's index along `axis` is the row; `columns` gives the column of the sources side by side."""

    sources: tuple[Node, ...]
    axis: int
    columns: Tensor  # shaped like the tensor, but with one entry along `axis`

    @staticmethod
    def in_order(source: Node, shape: Sequence[int], axis: int) -> "Layout":
        one_token = [1 if dim == axis else size for dim, size in enumerate(shape)]
        return Layout((source,), axis, torch.arange(width(source), device="cpu").view(one_token))

    @property
    def axis_from_end(self) -> int:
        return self.axis - self.columns.dim()

    def first_everywhere(self, shape: Sequence[int], axis: int) -> "Layout":
        one_token = [1 if dim == axis else size for dim, size in enumerate(shape)]
        return Layout(self.sources, axis, self.columns.flatten()[0].expand(one_token))

    def broadcast(self, shape: Sequence[int]) -> "Layout":
        axis = len(shape) + self.axis_from_end
        one_token = [1 if dim == axis else size for dim, size in enumerate(shape)]
        return Layout(self.sources, axis, self.columns.expand(one_token))


def width(flat: Node) -> int:
    return val(flat).shape[1]


def insert_columns(before: Node, sources: Sequence[Node], columns: np.ndarray) -> Node:
    """The given columns of the sources side by side, with no copy if they are one run of one source."""
    result = shaped([max(len(val(source)) for source in sources), len(columns)], val(sources[0]).dtype)
    start = int(columns[0])
    if np.array_equal(columns, np.arange(start, start + len(columns))):
        for source in sources:
            if start == 0 and len(columns) == width(source):
                return source
            if 0 <= start <= width(source) - len(columns):
                return insert(before, result, ops.Narrow(x=source, start=start, width=len(columns)))
            start -= width(source)
    return insert(before, result, ops.Gather(sources=list(sources), columns=columns.tolist()))


def moved(move: Callable[[list[Tensor]], Tensor], layouts: Sequence[Layout], tokens: int) -> Layout | None:
    """The layout after an op that only moves elements, or None if no axis then counts the tokens.

    The op itself is run, on tensors that hold each element's row and column in place of its value.
    """
    sources = tuple(dict.fromkeys(source for layout in layouts for source in layout.sources))
    starts = dict(zip(sources, torch.tensor([0, *map(width, sources)]).cumsum(0).tolist(), strict=False))
    row_width = sum(map(width, sources))

    def addresses(layout: Layout) -> Tensor:
        columns = layout.columns
        if layout.sources != sources:
            renumbered = [torch.arange(width(s), device="cpu") + starts[s] for s in layout.sources]
            columns = torch.cat(renumbered)[columns]
        return columns + _row_starts(tokens, row_width, layout.axis, columns.dim())

    result = move([addresses(layout) for layout in layouts])
    for axis, size in enumerate(result.shape):
        if size == tokens:
            columns = result.narrow(axis, 0, 1)
            in_rows = columns + _row_starts(tokens, row_width, axis, result.dim())
            if torch.equal(result, in_rows):
                return Layout(sources, axis, columns.clone())
    return None


def _row_starts(tokens: int, row_width: int, axis: int, dims: int) -> Tensor:
    shape = [-1 if dim == axis else 1 for dim in range(dims)]
    return torch.arange(0, tokens * row_width, row_width, device="cpu").view(shape)
