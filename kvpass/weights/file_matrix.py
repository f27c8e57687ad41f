"""A matrix that stays in a file, in the very bytes that the kernels read."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpass.kernels.packed import PANEL, Format, PackedMatrix, round_up
from kvpass.weights.weight_file import WeightFile

_READ_AT_ONCE = 1 << 20


class Extent(NamedTuple):
    start: int
    size: int


@dataclass(frozen=True)
class FileMatrix:
    file: WeightFile
    start: int
    form: Format | torch.dtype
    shape: tuple[int, int]
    first_row: int = 0  # of those at `start`
    # The dtypes that `model.to` has taken its floats through. Loading rounds to them.
    casts: tuple[torch.dtype, ...] = ()

    def __len__(self) -> int:
        return self.shape[0]

    def narrowed(self, start: int, rows: int) -> "FileMatrix":
        return dataclasses.replace(self, shape=(rows, self.shape[1]), first_row=self.first_row + start)

    def rounded_to(self, dtype: torch.dtype) -> "FileMatrix":
        is_exact = isinstance(self.form, Format) or dtype == (self.form, *self.casts)[-1]
        return self if is_exact else dataclasses.replace(self, casts=(*self.casts, dtype))

    @property
    def extents(self) -> list[Extent]:
        """The parts of the file that, laid end to end, are its bytes."""
        rows, columns = self.shape
        if isinstance(self.form, torch.dtype):
            row = columns * self.form.itemsize
            return [Extent(self.start + self.first_row * row, rows * row)]
        prefix, panel = self.form.prefix_bytes(columns), self.form.panel_bytes(columns)
        first, end = self.first_row // PANEL, round_up(self.first_row + rows, PANEL) // PANEL
        if first and prefix:
            panels = Extent(self.start + prefix + first * panel, (end - first) * panel)
            return [Extent(self.start, prefix), panels]
        return [Extent(self.start + first * panel, prefix + (end - first) * panel)]

    @property
    def nbytes(self) -> int:
        return sum(extent.size for extent in self.extents)

    @property
    def data(self) -> Tensor:
        """On the meta device: the size and the type of what `load` would hold."""
        memory = torch.empty(self.nbytes, dtype=torch.uint8, device="meta")
        return memory.view(self.form).view(self.shape) if isinstance(self.form, torch.dtype) else memory

    def over(self, memory: Tensor) -> PackedMatrix | Tensor:
        """The matrix, once its bytes are in this memory."""
        if isinstance(self.form, torch.dtype):
            return memory.view(self.form).view(self.shape)
        return PackedMatrix(memory, self.form, self.shape, self.first_row % PANEL)

    def load(self) -> PackedMatrix | Tensor:
        return self._loaded(self._read(self.extents))

    def load_rows(self, rows: list[int]) -> tuple[PackedMatrix | Tensor, list[int]]:
        """A small matrix that has these rows, and where it has each."""
        unit = 1 if isinstance(self.form, torch.dtype) else PANEL
        places = [divmod(self.first_row + row, unit) for row in rows]
        needed = {index: order for order, index in enumerate(sorted({index for index, _ in places}))}
        whole = dataclasses.replace(self, shape=(unit, self.shape[1]), first_row=0)
        prefix = 0 if isinstance(self.form, torch.dtype) else self.form.prefix_bytes(self.shape[1])
        size = whole.nbytes - prefix
        units = [Extent(self.start + prefix + index * size, size) for index in needed]
        memory = self._read([Extent(self.start, prefix), *units])
        small = whole.narrowed(0, len(needed) * unit)._loaded(memory)
        return small, [needed[index] * unit + rest for index, rest in places]

    def _read(self, extents: list[Extent]) -> Tensor:
        with torch.inference_mode(False):
            memory = torch.empty(sum(size for _, size in extents), dtype=torch.uint8, device="cpu")
        rest = memory.numpy()
        for start, size in extents:
            self.file.read(start, rest[:size])
            rest = rest[size:]
        return memory

    def _loaded(self, memory: Tensor) -> PackedMatrix | Tensor:
        matrix: Any = self.over(memory)
        for dtype in self.casts:
            matrix.copy_(matrix.to(dtype))
        return matrix

    def parts(self) -> Iterator[memoryview]:
        """Its bytes, a few at a time."""
        for start, size in self.extents:
            for done in range(0, size, _READ_AT_ONCE):
                yield self._read([Extent(start + done, min(_READ_AT_ONCE, size - done))]).numpy().data
