"""The matrices that are in a buffer at one time, and the reads that bring them there."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from kvpass.kernels.packed import PackedMatrix, round_up
from kvpass.weights.file_matrix import FileMatrix
from kvpass.weights.weight_file import PAGE, WeightFile

# Below this, rounding a read to whole pages would waste too much of the buffer.
_MIN_BY_PAGES = 256 << 10
_LONGEST_READ = 4 << 20
_ALIGNMENT = 256


class Read(NamedTuple):
    file: WeightFile
    start: int
    at: int  # in the buffer
    size: int


class Stage:
    def __init__(self, matrices: Iterable[FileMatrix], by_pages: bool) -> None:
        """With `by_pages`, a large matrix lies in the buffer's pages as it does in the file's."""
        self.reads: list[Read] = []  # no two overlap
        self.size = 0
        self.places: dict[FileMatrix, int] = {}
        for matrix in dict.fromkeys(matrices):
            start, size = matrix.extents[-1]
            # Older files do not align their tensors, and the kernels need that.
            if by_pages and size >= _MIN_BY_PAGES and not start % 4:
                self._add_by_pages(matrix)
            else:
                self.places[matrix] = self.size = round_up(self.size, _ALIGNMENT)
                for extent in matrix.extents:
                    self._append(matrix.file, *extent)

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.places)

    def matrices_in(self, buffer: Tensor) -> dict[FileMatrix, PackedMatrix | Tensor]:
        return {matrix: matrix.over(buffer[at : at + matrix.nbytes]) for matrix, at in self.places.items()}

    def _add_by_pages(self, matrix: FileMatrix) -> None:
        *prefix, (start, size) = matrix.extents
        before, lead = matrix.nbytes - size, start % PAGE
        page = round_up(self.size + max(0, before - lead), PAGE)
        self.places[matrix] = page + lead - before
        end = round_up(start + size, PAGE)
        if prefix:
            # The first page of the file would overwrite the prefix.
            self.size = self.places[matrix]
            self._append(matrix.file, *prefix[0])
            self._append(matrix.file, start, -start % PAGE)
            start = round_up(start, PAGE)
        else:
            self.size, start = page, start - lead
        self._append(matrix.file, start, end - start)

    def _append(self, file: WeightFile, start: int, size: int) -> None:
        for done in range(0, size, _LONGEST_READ):
            self.reads.append(Read(file, start + done, self.size + done, min(_LONGEST_READ, size - done)))
        self.size += size
