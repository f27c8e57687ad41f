"""Ops on the same rows, which one call into the kernels runs on whatever tensors it is given."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.ops.dense_attention import AppendRow, WriteRow
from kvpass.kernels.program import Columns, Program
from kvpass.kernels.step import Step


@dataclass(frozen=True)
class Rows:
    """An input, as a matrix of activations."""

    number: int
    width: int | None = None  # by default its last size


@dataclass(frozen=True)
class Matrices:
    """An input that is a linear's weights."""

    number: int


@dataclass(frozen=True)
class Heads:
    """An input of [batch, heads, length, size], in its own dtype."""

    number: int


@dataclass(frozen=True)
class Result:
    link: int


@dataclass(frozen=True)
class Part:
    whole: Rows | Result
    start: int
    width: int


Input = Rows | Matrices | Heads
Value = Input | Result | Part


class Link(NamedTuple):
    op: ops.Op  # a Value stands for each tensor
    width: int | None  # of its result, unless that differs from call to call
    dtype: torch.dtype | None = None  # if it is returned
    sizes: tuple[int, ...] | None = None  # then those after the first, unless its rows lie as the first op's


class _Layout(NamedTuple):
    """A program's variables are the inputs' matrices, and then the buffers."""

    sizes: list[Any]  # of those matrices, as far as they matter
    buffers: list[int | Heads]  # the width of each, or what it has one row more than in each head
    places: list[int]  # each link's buffer


class Chain:
    """The first op's `x` is an input. Safe for several threads. It keeps no tensor past a call."""

    def __init__(self, links: Sequence[Link], make_program: Callable[[], Program]) -> None:
        self._links, self._make_program, self._local = links, make_program, threading.local()
        inputs: dict[Input, None] = {}
        self._last_read: dict[int, int] = {}
        for index, link in enumerate(links):
            values: list[Value] = []
            link.op.map(Value, values.append)
            for value in (value.whole if isinstance(value, Part) else value for value in values):
                if isinstance(value, Result):
                    self._last_read[value.link] = index
                else:
                    inputs[value] = None
        self._inputs = list(inputs)
        self._returned = [(index, link) for index, link in enumerate(links) if link.dtype]

    def __call__(self, inputs: Sequence[Any]) -> dict[int, Tensor]:
        """The results that are asked for, by their links."""
        if not hasattr(local := self._local, "program"):
            local.program, local.layout = self._make_program(), None
        program, x = local.program, inputs[vars(self._links[0].op)["x"].number]
        rows, (matrices, sizes) = x.shape[:-1].numel(), self._matrices(inputs, program)
        if (layout := local.layout) is None or layout.sizes != sizes:
            local.layout = None  # in case this is interrupted
            layout = local.layout = self._lay_out(program, matrices, sizes)
        buffers = [
            x.new_empty(rows, size, dtype=torch.float32)
            if type(size) is int
            else _longer(inputs[size.number])
            for size in layout.buffers
        ]
        try:
            for var, matrix in enumerate((*matrices, *(buffer.flatten(0, -2) for buffer in buffers))):
                program.bind(var, matrix)
            if rows:
                program.run(0, program.length, Step([0] * rows, [0] * rows, [rows], [[]], []))
        finally:
            program.unbind()
        results = {}
        for index, link in self._returned:
            if (out := buffers[layout.places[index]]).dim() == 2:
                shape = (rows, *link.sizes) if link.sizes else (*x.shape[:-1], out.shape[1])
                out = out.view(shape).to(link.dtype)
            results[index] = out
        return results

    def _matrices(self, inputs: Sequence[Any], program: Program) -> tuple[list[Any], list[Any]]:
        matrices, sizes = [], []
        for value in self._inputs:
            given = inputs[value.number]
            if type(value) is Matrices:
                matrices += given
                sizes.append([matrix.shape for matrix in given])
                continue
            if type(value) is Rows and not program.takes_narrow_activations:
                given = given.float()
            sizes.append(width := getattr(value, "width", None) or given.shape[-1])
            matrices.append(given.contiguous().view(-1, width))
        return matrices, sizes

    def _lay_out(self, program: Program, matrices: list[Any], sizes: list[Any]) -> _Layout:
        program.clear()
        located: dict[object, Any] = {}
        variables = iter(range(len(matrices)))
        for value, size in zip(self._inputs, sizes, strict=True):
            own = (
                [Columns(next(variables), 0, shape[1]) for shape in size] if type(value) is Matrices else None
            )
            located[value] = own or Columns(next(variables), 0, size)

        def locate(value: Value) -> Any:
            if isinstance(value, Part):
                return locate(value.whole)._replace(offset=value.start, width=value.width)
            return located[value]

        def stand_in(value: Value) -> Any:
            if isinstance(place := locate(value), list):
                return [matrices[own.var] for own in place]
            return torch.empty(0, place.width, device="meta")

        layout, free = _Layout(sizes, [], []), defaultdict[int, list[int]](list)
        ends = defaultdict[int, list[int]](list)
        for index, link in enumerate(self._links):
            op, width = link.op, link.width
            if isinstance(op, WriteRow):
                layout.places.append(-1)
                program.add(op.map(Value, locate), None)
            else:
                width = width or op.map(Value, stand_in).out_width()
                is_kept = link.dtype or isinstance(op, AppendRow)
                if is_kept or not free[width]:
                    layout.buffers.append(op.past if isinstance(op, AppendRow) else width)
                layout.places.append(
                    len(layout.buffers) - 1 if is_kept or not free[width] else free[width].pop()
                )
                out = located[Result(index)] = Columns(len(matrices) + layout.places[-1], 0, width)
                program.add(op.map(Value, locate), out)
                ends[-1 if is_kept else self._last_read.get(index, index)].append(layout.places[-1])
            # Only after the result is placed, so that no op writes what it reads.
            for place in ends.pop(index, ()):
                free[layout.buffers[place]].append(place)  # type: ignore[index]
        return layout


def _longer(past: Tensor) -> Tensor:
    batch, heads, length, size = past.shape
    return past.new_empty(batch, heads, length + 1, size)
