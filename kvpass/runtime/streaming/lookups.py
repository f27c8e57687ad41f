"""Embedding rows straight from their file. A step needs a few of a table's many."""

import torch
from torch import Tensor

from kvpass.kernels.faults import Faults
from kvpass.kernels.single_ops import SingleOps
from kvpass.kernels.step import Step
from kvpass.weights.file_matrix import FileMatrix
from kvpass.weights.packed_tensor import moved

# A packed row brings its whole panel along.
_ROWS_AT_ONCE = 128


class FileLookup:
    def __init__(self, table: FileMatrix, backend: str, device: torch.device, faults: Faults) -> None:
        self._table = table
        self._device = device
        # The backend's own kernel, so that the rows have the bits that a resident table gives.
        self._ops = None if backend == "torch" else SingleOps(backend, device, faults)

    def __call__(self, step: Step) -> Tensor:
        out = torch.empty(len(step.token_ids), self._table.shape[1], dtype=torch.float32, device=self._device)
        for start in range(0, len(out), _ROWS_AT_ONCE):
            loaded, places = self._table.load_rows(step.token_ids[start : start + _ROWS_AT_ONCE])
            table, rows = moved(loaded, self._device), out[start : start + _ROWS_AT_ONCE]
            if isinstance(table, Tensor):
                rows.copy_(table[places])
            elif self._ops is None:
                rows.copy_(table.unpack(torch.tensor(places, device=self._device)))
            else:
                self._ops.unpack(table, places, rows)
        return out
