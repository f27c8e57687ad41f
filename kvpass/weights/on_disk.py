"""Takes a model's matrices out of memory, and leaves them in files."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvpass.kernels.packed import Format, PackedMatrix, row_runs
from kvpass.weights.file_matrix import FileMatrix
from kvpass.weights.joined_rows import JoinedRows
from kvpass.weights.matrices import matrices_of, swap_parameters
from kvpass.weights.origin import Origin
from kvpass.weights.packed_tensor import PackedTensor, file_matrix_of, format_of, loaded
from kvpass.weights.read_only import contents_of, unpacked
from kvpass.weights.scratch_file import ALIGNMENT, aligned_offsets, scratch_file

InMemory = PackedMatrix | Tensor


class Layout(NamedTuple):
    """A matrix that is still to be written."""

    form: Format | torch.dtype
    shape: tuple[int, int]
    first_row: int = 0  # only if it is packed

    @property
    def nbytes(self) -> int:
        rows, columns = self.shape
        if isinstance(self.form, torch.dtype):
            return rows * columns * self.form.itemsize
        return self.form.nbytes(self.first_row + rows, columns)


def move_weights_to_disk(model: PreTrainedModel, origin: Origin) -> dict[str, nn.Parameter]:
    """Returns the parameters that those in files replace."""
    matrices = {name: m for name, m in matrices_of(model).items() if file_matrix_of(m.weight) is None}
    on_disk = in_files({name: in_memory(matrix.rows) for name, matrix in matrices.items()}, origin)
    return swap_parameters(model, {name: matrices[name].holding(matrix) for name, matrix in on_disk.items()})


def rewrite_cast_weights(model: nn.Module) -> None:
    """Gives the matrices that `model.to` has rounded a file with those values, as kernels read its bytes."""
    cast = [(p, m) for p in model.parameters() if (m := file_matrix_of(p)) is not None and m.casts]
    layouts = [Layout(matrix.casts[-1], matrix.shape) for _, matrix in cast]
    on_disk = in_scratch_file(layouts, (matrix.load() for _, matrix in cast))
    for (parameter, _), matrix in zip(cast, on_disk, strict=True):
        parameter.stored = matrix  # type: ignore[attr-defined]


def load_weights_from_disk(model: PreTrainedModel, budget: int | None) -> bool:
    """Undoes `move_weights_to_disk`, unless they would pass the budget. Returns whether it did."""
    stack_joined_rows(model)
    on_disk = {name: m for name, m in matrices_of(model).items() if file_matrix_of(m.weight) is not None}
    if budget is not None and sum(contents_of(m.weight).nbytes for m in on_disk.values()) > budget:
        return False
    for name, matrix in on_disk.items():
        is_packed = format_of(matrix.weight) is not None
        loaded = (
            matrix.holding(in_memory(matrix.rows)) if is_packed else nn.Parameter(unpacked(matrix.weight))
        )
        swap_parameters(model, {name: loaded})
    return True


def stack_joined_rows(model: PreTrainedModel) -> None:
    """Makes ordinary parameters of the experts that were left in their checkpoint to be packed."""
    for name, matrix in matrices_of(model).items():
        if isinstance(getattr(matrix.weight, "stored", None), JoinedRows):
            swap_parameters(model, {name: nn.Parameter(unpacked(matrix.weight))})


def in_memory(rows: Tensor) -> InMemory:
    """What the kernels would read of a matrix."""
    if not isinstance(rows, PackedTensor):
        return rows
    if rows.transposed:
        return rows.dequantize()
    return loaded(rows.stored)


def in_files(
    matrices: Mapping[str, InMemory | JoinedRows], origin: Origin, dtype: torch.dtype | None = None
) -> dict[str, FileMatrix]:
    """Each stays where the origin has it, or goes to a scratch file. `dtype` converts those of floats."""

    def layout_of(matrix: InMemory | JoinedRows) -> Layout:
        if isinstance(matrix, PackedMatrix):
            return Layout(matrix.format, matrix.shape, matrix.first_row)
        return Layout(dtype or matrix.dtype, (len(matrix), matrix.shape[1]))

    found = {
        name: place
        for name, matrix in matrices.items()
        if isinstance(matrix, Tensor) and dtype in (None, matrix.dtype) and (place := origin.find(matrix))
    }
    rest = {name: matrix for name, matrix in matrices.items() if name not in found}
    on_disk = in_scratch_file(list(map(layout_of, rest.values())), rest.values(), origin.release)
    return found | dict(zip(rest, on_disk, strict=True))


def in_scratch_file(
    layouts: Sequence[Layout],
    matrices: Iterable[InMemory | JoinedRows],
    release: Callable[[], None] = lambda: None,
) -> list[FileMatrix]:
    """Takes one matrix at a time, and calls `release` whenever it has read some rows."""
    if not layouts:
        return []

    def parts() -> Iterator[bytes | memoryview]:
        for layout, matrix in zip(layouts, matrices, strict=True):
            if isinstance(matrix, PackedMatrix):
                yield matrix.data[: layout.nbytes].cpu().numpy().data
            else:
                for run in row_runs(*matrix.shape):
                    rows = matrix[run].to("cpu", cast(torch.dtype, layout.form)).contiguous()
                    yield rows.view(-1).view(torch.uint8).numpy().data
                    release()
            yield bytes(-layout.nbytes % ALIGNMENT)

    *starts, total = aligned_offsets(layout.nbytes for layout in layouts)
    file = scratch_file(parts(), total)
    return [FileMatrix(file, start, *layout) for layout, start in zip(layouts, starts, strict=True)]
