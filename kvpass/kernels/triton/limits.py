"""The indices that a range of instructions can take. The kernels check none themselves."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvpass.kernels import ops
from kvpass.kernels.step import BLOCK_SIZE, Step


@dataclass
class Limits:
    """One more than the largest of each."""

    token_id: int = sys.maxsize
    position: int = 1 << 30
    table_row: int = 1 << 30
    blocks: dict[int, int] = field(default_factory=dict)  # for each group whose pools are touched
    sealed_blocks: dict[int, int] = field(default_factory=dict)

    @staticmethod
    def of(program: Iterable[ops.Op]) -> "Limits":
        """From ops whose operands are tensors."""
        limits = Limits()
        for op in program:
            if isinstance(op, ops.Embedding) and op.indices == "table_rows":
                limits.table_row = min(limits.table_row, len(op.table))
            elif isinstance(op, ops.Embedding):
                limits.token_id = min(limits.token_id, len(op.table))
            if isinstance(op, ops.Attend) and op.bias is not None:
                limits.position = min(limits.position, op.bias.shape[1])
            if isinstance(op, ops.PagedOp):
                # A slot's number must fit in 32 bits.
                most = limits.blocks.get(op.group, (1 << 31) // BLOCK_SIZE)
                limits.blocks[op.group] = min(most, len(op.keys), len(op.values))
                if op.sealed is not None:
                    most = limits.sealed_blocks.get(op.group, sys.maxsize)
                    limits.sealed_blocks[op.group] = min(most, len(op.sealed))
        return limits

    def check(self, step: Step) -> None:
        count = len(step.token_ids)
        if not count == len(step.positions) == sum(step.lengths) or {
            len(step.parents),
            len(step.table_rows),
        } - {0, count}:
            raise ValueError("the step's lists differ in length")
        _check("token id", step.token_ids, self.token_id)
        _check("position", step.positions, self.position)
        _check("row of the position table", step.table_rows or step.positions, self.table_row)
        _check("wanted row", step.wanted, count)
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
                    _check("position", step.positions[rows], len(tables[index]) * BLOCK_SIZE)


def _check(what: str, numbers: list[int], end: int) -> None:
    if numbers and not 0 <= min(numbers) <= max(numbers) < end:
        raise ValueError(f"a {what} lies outside 0 to {end - 1}")
