"""Copies of a compiled graph's weights, in the form that the kernels read.

The weights are the graph's inputs, and another model's may come with the next call. So a copy is found by
its weight's memory, is shared by all graphs, and lives as long as that memory.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kvpass.kernels.packed import PANEL, Format, PackedMatrix
from kvpass.system import forks
from kvpass.weights.packed_tensor import Stored
from kvpass.weights.rounding import FORMATS, round_into
from kvpass.weights.watch import Watch

# A matrix with this many rows for each input is taken for a head.
_TALL = 16


class _Copy(NamedTuple):
    watch: Watch
    stored: Stored


_copies: WeakKeyDictionary[torch.UntypedStorage, dict[object, _Copy]] = WeakKeyDictionary()
_lock = forks.new_lock()


def readable(matrices: Sequence[Tensor], weights: str | None) -> list[Stored]:
    """The matrices of one linear: packed as the option says, or else along their rows on a CPU."""
    if weights is not None:
        forms = [FORMATS[weights][_is_sensitive(matrix, len(matrices))] for matrix in matrices]
        if all(
            len(m) >= PANEL and f.nbytes(*m.shape) < m.nbytes for m, f in zip(matrices, forms, strict=True)
        ):
            return list(map(_copy_of, matrices, forms))
    return [m if m.is_contiguous() or not m.is_cpu else _copy_of(m, None) for m in matrices]


def _is_sensitive(matrix: Tensor, together: int) -> bool:
    """The head, and keys and values that a group of heads shares, as with `optimize`."""
    rows, columns = matrix.shape
    return rows >= _TALL * columns or (together > 1 and rows < columns)


def _copy_of(matrix: Tensor, form: Format | None) -> Stored:
    key = matrix.data_ptr(), matrix.dtype, matrix.shape, matrix.stride(), form
    with _lock:
        kept = _copies.setdefault(matrix.untyped_storage(), {})
        copy = kept.get(key)
        if copy is None or not copy.watch.holds([matrix]):
            watch = Watch([matrix])
            stored = matrix.detach().contiguous() if form is None else _packed(matrix.detach(), form)
            copy = kept[key] = _Copy(watch, stored)
    return copy.stored


def _packed(matrix: Tensor, form: Format) -> PackedMatrix:
    rows, columns = matrix.shape
    data = torch.zeros(form.nbytes(rows, columns), dtype=torch.uint8, device="cpu")
    round_into(
        packed := PackedMatrix(data, form, (rows, columns)), matrix, None, lambda: None, f"{rows} x {columns}"
    )
    return dataclasses.replace(packed, data=data.to(matrix.device))
