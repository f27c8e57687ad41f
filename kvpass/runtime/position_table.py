"""The rows of a plan's position table, computed as far as they are needed."""

from bisect import bisect_left
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvpass.kernels.backend import Backend
from kvpass.kernels.interpreter import interpret
from kvpass.kernels.plan import Plan, Slot

# Rows are computed in runs that start at multiples of this, so that no row's bits depend on earlier calls.
_RUN = 256
# Past this, fp32 cannot tell neighbouring positions apart.
MOST_POSITIONS = 1 << 24


class PositionRows:
    """If the plan has a `last_position`, there is a second table, for texts past its stable length."""

    def __init__(
        self, backend: Backend, constants: Mapping[Slot, Tensor], all_constants: Mapping[Slot, Any]
    ) -> None:
        """`constants` are those that the table's program reads, on the CPU."""
        self._backend = backend
        self._table = backend.plan.position_table
        self._constants = {False: dict(constants)}
        if backend.plan.last_position:
            changed = past_the_switch(backend.plan, all_constants, backend.device)
            self._constants[True] = {slot: changed.get(slot, t).cpu() for slot, t in constants.items()}
        width = self._table.width if self._table else 0
        self._rows = dict.fromkeys(
            self._constants, torch.empty(0, width, dtype=torch.float32, device=backend.device)
        )
        self._bound: Tensor | None = None
        self.end = MOST_POSITIONS  # the first position that the model has no row for
        if self._table and not self._exists(MOST_POSITIONS - 1):
            self.end = bisect_left(
                range(MOST_POSITIONS), True, key=lambda position: not self._exists(position)
            )

    def reserve(self, positions: int, is_long: bool = False) -> None:
        """Binds a table that has so many rows."""
        if self._table is None:
            return
        if positions > (known := len(rows := self._rows[is_long])):
            starts = range(known, min(max(positions, 2 * known), self.end), _RUN)
            runs = [self._compute(start, min(start + _RUN, self.end), is_long) for start in starts]
            rows = self._rows[is_long] = torch.cat([rows, *(run.to(rows.device) for run in runs)])
        if rows is not self._bound:
            self._bound = None  # if this is interrupted, the next step binds again
            self._backend.bind(self._table.slot, rows)
            self._bound = rows

    def rows(self, positions: int, is_long: bool) -> Tensor:
        """At least so many, if there is a table."""
        self.reserve(positions, is_long)
        return self.computed(is_long)

    def computed(self, is_long: bool) -> Tensor:
        """The rows so far. Any thread may ask."""
        return self._rows[is_long]

    def _compute(self, start: int, end: int, is_long: bool = False) -> Tensor:
        # On the CPU, where a position past a learned table raises and does not poison the device.
        assert self._table is not None
        values: dict[Slot, Any] = dict(self._constants[is_long])
        values[self._backend.plan.positions] = torch.arange(start, end, device="cpu")[:, None]
        interpret(self._table.program, values, torch.device("cpu"))
        return values[self._table.rows]

    def _exists(self, position: int) -> bool:
        try:
            self._compute(position, position + 1)
        except (IndexError, RuntimeError):
            return False
        return True


def past_the_switch(plan: Plan, constants: Mapping[Slot, Any], device: torch.device) -> dict[Slot, Any]:
    """The constants that follow from the text's length, for a text that is past the stable one."""
    assert plan.last_position
    changed: dict[Slot, Any] = {plan.last_position: torch.tensor(plan.stable_length, device="cpu")}
    for instruction in plan.constants:
        if not changed.keys().isdisjoint(instruction.inputs):
            interpret([instruction], ChainMap(changed, constants), device)  # type: ignore[arg-type]
    return changed
