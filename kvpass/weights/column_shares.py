"""A run of a matrix's columns, as a matrix of its own. Unlike a run of its rows, that is a copy."""

from collections.abc import Sequence
from typing import TypeGuard, cast

from torch import Tensor

from kvpass.kernels.packed import PANEL, SLAB, Format, PackedMatrix, round_up
from kvpass.weights.file_matrix import FileMatrix
from kvpass.weights.on_disk import InMemory, Layout, in_memory, in_scratch_file
from kvpass.weights.packed_tensor import PackedTensor, file_matrix_of, format_of, moved

Cut = tuple[Tensor, slice]  # a matrix, and a run that `columns_for` gave


def columns_for(matrices: Sequence[Tensor], wanted: slice) -> slice:
    """The shortest run that has the wanted columns, and can be cut from all these matrices."""
    width = matrices[0].shape[1]
    if not (formats := [form for matrix in matrices if (form := format_of(matrix))]):
        return wanted
    if any(form.reordered for form in formats):
        return slice(0, width)
    return slice(wanted.start // SLAB * SLAB, min(width, round_up(wanted.stop, SLAB)))


def column_shares(cuts: Sequence[Cut], in_file: bool) -> list[Tensor]:
    """With `in_file`, those of matrices in files go to a file too, and only one is in memory at a time."""
    layouts = {
        index: _layout(whole, columns)
        for index, (matrix, columns) in enumerate(cuts)
        if in_file and _is_by_rows(matrix) and (whole := file_matrix_of(matrix))
    }
    written = in_scratch_file(list(layouts.values()), (_cut(*cuts[index]) for index in layouts))
    on_disk = dict(zip(layouts, written, strict=True))
    shares = []
    for index, (matrix, columns) in enumerate(cuts):
        share = on_disk.get(index) or moved(_cut(matrix, columns), matrix.device)
        shares.append(matrix.holding(share) if _is_by_rows(matrix) else cast(Tensor, share))
    return shares


def _is_by_rows(matrix: Tensor) -> TypeGuard[PackedTensor]:
    return isinstance(matrix, PackedTensor) and not matrix.transposed


def _layout(whole: FileMatrix, columns: slice) -> Layout:
    first_row = whole.first_row % PANEL if isinstance(whole.form, Format) else 0
    return Layout(whole.form, (len(whole), columns.stop - columns.start), first_row)


def _cut(matrix: Tensor, columns: slice) -> InMemory:
    whole = in_memory(matrix)
    return whole.cut_to(columns) if isinstance(whole, PackedMatrix) else whole[:, columns].contiguous()
