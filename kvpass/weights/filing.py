"""Takes a model's matrices out of memory, and leaves them in files."""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import accumulate

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvpass.kernels.packed import Format, PackedMatrix, round_up, row_runs
from kvpass.weights.file_matrix import FileMatrix
from kvpass.weights.matrices import matrices_of, swap_parameters
from kvpass.weights.origin import Origin
from kvpass.weights.packed_tensor import PackedTensor, file_matrix_of
from kvpass.weights.scratch_file import scratch_file

InMemory = PackedMatrix | Tensor


def file_weights(model: PreTrainedModel, origin: Origin) -> dict[str, nn.Parameter]:
    """Returns the parameters that those in files replace."""
    matrices = {name: m for name, m in matrices_of(model).items() if file_matrix_of(m.weight) is None}
    filed = in_files({name: in_memory(matrix.rows) for name, matrix in matrices.items()}, origin)
    return swap_parameters(model, {name: matrices[name].holding(matrix) for name, matrix in filed.items()})


def in_memory(rows: Tensor) -> InMemory:
    """What the kernels would read of a matrix."""
    if not isinstance(rows, PackedTensor):
        return rows
    if rows.transposed:
        return rows.dequantize()
    return rows.stored.load() if isinstance(rows.stored, FileMatrix) else rows.stored


def in_files(
    matrices: Mapping[str, InMemory], origin: Origin, dtype: torch.dtype | None = None
) -> dict[str, FileMatrix]:
    """Each stays where the origin has it, or goes to a scratch file. `dtype` converts those of floats."""

    def form_of(matrix: InMemory) -> Format | torch.dtype:
        return matrix.format if isinstance(matrix, PackedMatrix) else dtype or matrix.dtype

    def size_of(matrix: InMemory) -> int:
        return (
            matrix.data.nbytes
            if isinstance(matrix, PackedMatrix)
            else matrix.numel() * (dtype or matrix.dtype).itemsize
        )

    def parts(matrix: InMemory) -> Iterator[bytes | memoryview]:
        if isinstance(matrix, PackedMatrix):
            yield matrix.data.cpu().numpy().data
        else:
            for run in row_runs(*matrix.shape):
                yield matrix[run].to("cpu", dtype).contiguous().view(-1).view(torch.uint8).numpy().data
                origin.release()
        yield bytes(-size_of(matrix) % 64)

    found = {
        name: place
        for name, matrix in matrices.items()
        if isinstance(matrix, Tensor) and matrix.dtype == form_of(matrix) and (place := origin.find(matrix))
    }
    if rest := {name: matrix for name, matrix in matrices.items() if name not in found}:
        *starts, total = accumulate((round_up(size_of(matrix), 64) for matrix in rest.values()), initial=0)
        file = scratch_file((part for matrix in rest.values() for part in parts(matrix)), total)
        for (name, matrix), start in zip(rest.items(), starts, strict=True):
            found[name] = FileMatrix(file, start, form_of(matrix), (len(matrix), matrix.shape[1]))
            if isinstance(matrix, PackedMatrix):
                found[name] = dataclasses.replace(found[name], first_row=matrix.first_row)
    return found
