"""The rows of a plan's position table, computed as far as they are needed."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvpass.kernels.backend import Backend
from kvpass.kernels.interpreter import interpret
from kvpass.kernels.plan import Slot

# Rows are computed in runs that start at multiples of this, so that no row's bits depend on earlier calls.
_RUN = 256
# Past this, fp32 cannot tell neighbouring positions apart.
MOST_POSITIONS = 1 << 24


class PositionRows:
    def __init__(self, backend: Backend, constants: Mapping[Slot, Tensor]) -> None:
        self._backend = backend
        self._table = backend.plan.position_table
        self._constants = constants
        self._rows = torch.empty(
            0, self._table.width if self._table else 0, dtype=torch.float32, device=backend.device
        )
        self.end = MOST_POSITIONS  # the first position that the model has no row for
        if self._table and not self._exists(MOST_POSITIONS - 1):
            self.end = bisect_left(
                range(MOST_POSITIONS), True, key=lambda position: not self._exists(position)
            )

    def reserve(self, positions: int) -> None:
        known = len(self._rows)
        if self._table is None or positions <= known:
            return
        starts = range(known, min(max(positions, 2 * known), self.end), _RUN)
        runs = [self._compute(start, min(start + _RUN, self.end)).to(self._rows.device) for start in starts]
        rows = torch.cat([self._rows, *runs])
        self._backend.bind(self._table.slot, rows)
        self._rows = rows

    def _compute(self, start: int, end: int) -> Tensor:
        # On the CPU, where a position past a learned table raises and does not poison the device.
        assert self._table is not None
        values: dict[Slot, Any] = dict(self._constants)
        values[self._backend.plan.positions] = torch.arange(start, end, device="cpu")[:, None]
        interpret(self._table.program, values, torch.device("cpu"))
        return values[self._table.rows]

    def _exists(self, position: int) -> bool:
        try:
            self._compute(position, position + 1)
        except (IndexError, RuntimeError):
            return False
        return True
