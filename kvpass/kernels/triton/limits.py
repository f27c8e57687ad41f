"""The indices that a range of instructions can take. The kernels check none themselves."""

import sys
from collections.abc import Iterable

from kvpass.kernels import ops
from kvpass.kernels.ops.recurrent import Mixer, StoreRows
from kvpass.kernels.step import BLOCK_SIZE, CARRIED, NOWHERE, ZEROS, Step


class Limits:
    """One more than the largest of each."""

    def __init__(self, program: Iterable[ops.Op]) -> None:
        """From ops whose operands are tensors."""
        self.token_id = sys.maxsize
        self.position = self.table_row = 1 << 30
        self.blocks: dict[int, int] = {}  # for each group whose pools are touched
        self.sealed_blocks: dict[int, int] = {}
        self.states: int | None = None  # if any are touched
        self.log = 1 << 31
        for op in program:
            if isinstance(op, Mixer):
                self.states = min(self.states or 1 << 31, len(op.state))
            if isinstance(op, StoreRows):
                self.states, self.log = self.states or 1 << 31, min(self.log, len(op.log))
            if isinstance(op, ops.Embedding) and op.indices == "table_rows":
                self.table_row = min(self.table_row, len(op.table))
            elif isinstance(op, ops.Embedding):
                self.token_id = min(self.token_id, len(op.table))
            if isinstance(op, ops.Attend) and op.bias is not None:
                self.position = min(self.position, op.bias.shape[1])
            if isinstance(op, ops.PagedOp):
                # A slot's number must fit in 32 bits.
                most = self.blocks.get(op.group, (1 << 31) // BLOCK_SIZE)
                self.blocks[op.group] = min(most, len(op.keys), len(op.values))
                if op.sealed is not None:
                    most = self.sealed_blocks.get(op.group, sys.maxsize)
                    self.sealed_blocks[op.group] = min(most, len(op.sealed))

    def check(self, step: Step) -> None:
        count = len(step.token_ids)
        if not count == len(step.positions) == sum(step.lengths) or {
            len(step.parents),
            len(step.table_rows),
            len(step.horizons),
        } - {0, count}:
            raise ValueError("the step's lists differ in length")
        _check("token id", step.token_ids, self.token_id)
        _check("position", step.positions + step.horizons, self.position)
        _check("row of the position table", step.table_rows or step.positions, self.table_row)
        _check("wanted row", step.wanted, count)
        if self.states is not None:
            self._check_visits(step, self.states)
        if not self.blocks:
            return
        _check("length", step.lengths, count + 1)
        if any(parent >= row for row, parent in enumerate(step.parents)):
            raise ValueError("a draft token comes before its parent")
        for ends, tables in ((self.blocks, step.blocks), (self.sealed_blocks, step.sealed_blocks)):
            _check("group", list(ends), len(tables) // max(1, len(step.lengths)))
            for group, end in ends.items():
                for index, (rows, _) in enumerate(step.sequences(), group * len(step.lengths)):
                    _check("block", tables[index], end)
                    _check(
                        "position",
                        step.positions[rows] + step.horizons[rows],
                        len(tables[index]) * BLOCK_SIZE,
                    )

    def _check_visits(self, step: Step, states: int) -> None:
        count, visits = len(step.token_ids), [visit for own in step.visits for visit in own]
        if {visit.row for visit in visits} != set(range(count)) or len(step.logs) not in (0, count):
            raise ValueError("the visits or the logs are not those of the step's rows")
        _check("state", [visit.load for visit in visits if visit.load not in (CARRIED, ZEROS)], states)
        _check("state", [visit.store for visit in visits if visit.store != NOWHERE], states)
        _check("block of the log", [block for block in step.logs if block != NOWHERE], self.log)


def _check(what: str, numbers: list[int], end: int) -> None:
    if numbers and not 0 <= min(numbers) <= max(numbers) < end:
        raise ValueError(f"a {what} lies outside 0 to {end - 1}")
