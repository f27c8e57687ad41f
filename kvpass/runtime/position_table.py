"""The rows of a plan's position table, computed as far as they are needed."""

from bisect import bisect_left
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvpass.kernels.backend import Backend
from kvpass.kernels.input_column import InputColumn
from kvpass.kernels.interpreter import interpret
from kvpass.kernels.plan import Plan, PositionTable, Var

# Rows are computed in runs that start at multiples of this, so that no row's bits depend on earlier calls.
_RUN = 256
# Past this, fp32 cannot tell neighbouring positions apart.
MAX_POSITIONS = 1 << 24


def second_table_start(plan: Plan) -> int:
    """The row where the table for texts past the stable length begins, or 0 if the plan has none."""
    return -(-(plan.stable_length or 0) // _RUN) * _RUN if plan.last_position else 0


class PositionRows:
    def __init__(
        self, backend: Backend, constants: Mapping[Var, Tensor], all_constants: Mapping[Var, Any]
    ) -> None:
        """`constants` are those that the table's program reads, on the CPU."""
        self._backend = backend
        self._table = backend.plan.position_table
        self._second = second_table_start(backend.plan)
        self._constants = self._later_constants = constants
        if self._second:
            changed = past_the_switch(backend.plan, all_constants, backend.device)
            self._later_constants = {var: changed.get(var, t).cpu() for var, t in constants.items()}
        width = self._table.width if self._table else 0
        # Those computed so far. Any thread may read them.
        self.rows = torch.empty(0, width, dtype=torch.float32, device=backend.device)
        self._bound_rows = 0 if self._table else 2 * MAX_POSITIONS
        self.end = MAX_POSITIONS  # the first position that the model has no row for
        if self._table and not self._exists(MAX_POSITIONS - 1):
            self.end = bisect_left(
                range(MAX_POSITIONS), True, key=lambda position: not self._exists(position)
            )

    def reserve(self, count: int) -> None:
        """Binds a table that has so many rows."""
        if count <= self._bound_rows:
            return
        assert self._table is not None
        known, end = len(self.rows), self._second + self.end
        starts = range(known, min(max(count, 2 * known), end), _RUN)
        runs = [self._compute(start, min(start + _RUN, end)).to(self.rows.device) for start in starts]
        self.rows, self._bound_rows = torch.cat([self.rows, *runs]), 0  # in case this is interrupted
        self._backend.bind(self._table.var, self.rows)
        self._bound_rows = len(self.rows)

    def first_rows(self, count: int) -> Tensor:
        """At least so many. It binds nothing, so it needs no lock."""
        rows = self.rows
        runs = [self._compute(start, start + _RUN).to(rows.device) for start in range(len(rows), count, _RUN)]
        return torch.cat([rows, *runs]) if runs else rows

    def are_same_in(self, columns: Tensor) -> bool:
        """Whether the first positions have their usual rows, if their tokens stand in these columns."""
        return all(
            torch.equal(*(self._compute(start, start + len(run), given) for given in (run[:, None], None)))
            for start, run in zip(range(0, len(columns), _RUN), columns.split(_RUN), strict=True)
        )

    def _compute(self, start: int, end: int, columns: Tensor | None = None) -> Tensor:
        # On the CPU, where a position past a learned table raises and does not poison the device.
        assert self._table is not None
        first = self._second * (start >= self._second)
        values: dict[Var, Any] = dict(self._later_constants if first else self._constants)
        values[self._backend.plan.positions] = torch.arange(start - first, end - first, device="cpu")[:, None]
        run_table(self._table, values, torch.device("cpu"), columns)
        return values[self._table.rows]

    def _exists(self, position: int) -> bool:
        try:
            self._compute(self._second + position, self._second + position + 1)
        except (IndexError, RuntimeError):
            return False
        return True


def run_table(
    table: PositionTable, values: dict[Var, Any], device: torch.device, columns: Tensor | None
) -> None:
    """Adds its rows to `values`. `columns` are the tokens', if they are not their positions."""
    for instruction in table.program:
        if columns is not None and isinstance(instruction.op, InputColumn):
            values[instruction.out] = columns
        else:
            interpret([instruction], values, device)


def past_the_switch(plan: Plan, constants: Mapping[Var, Any], device: torch.device) -> dict[Var, Any]:
    """The constants that follow from the text's length, for a text that is past the stable one."""
    assert plan.last_position
    changed: dict[Var, Any] = {plan.last_position: torch.tensor(plan.stable_length, device="cpu")}
    for instruction in plan.constants:
        if not changed.keys().isdisjoint(instruction.inputs):
            interpret([instruction], ChainMap(changed, constants), device)  # type: ignore[arg-type]
    return changed
