"""The indices that a range of instructions can take. The kernels check none themselves."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kvpass.kernels.step import BLOCK_SIZE, Step


@dataclass
class Limits:
    """One more than the largest of each."""

    token_id: int = sys.maxsize
    position: int = 1 << 30
    block: int | None = None  # None if no instruction touches such blocks
    sealed_block: int | None = None

    @staticmethod
    def of(instructions: Iterable[dict[str, Any]]) -> "Limits":
        """From each instruction's arguments, as tensors."""
        limits = Limits()
        for given in instructions:
            if "table" in given and given["by_position"]:
                limits.position = min(limits.position, len(given["table"]))
            elif "table" in given:
                limits.token_id = min(limits.token_id, len(given["table"]))
            if "q" in given and given.get("bias") is not None:
                limits.position = min(limits.position, given["bias"].shape[1])
            if "keys" in given:
                # A slot's number must fit in 32 bits.
                most = limits.block or (1 << 31) // BLOCK_SIZE
                limits.block = min(most, len(given["keys"]), len(given["values"]))
            if given.get("sealed") is not None:
                limits.sealed_block = min(limits.sealed_block or sys.maxsize, len(given["sealed"]))
        return limits

    def check(self, step: Step) -> None:
        count = len(step.token_ids)
        if not count == len(step.positions) == sum(step.lengths) or len(step.parents) not in (0, count):
            raise ValueError("the step's lists differ in length")
        _check("token id", step.token_ids, self.token_id)
        _check("position", step.positions, self.position)
        _check("wanted row", step.wanted, count)
        if self.block is None:
            return
        _check("length", step.lengths, count + 1)
        if any(parent >= row for row, parent in enumerate(step.parents)):
            raise ValueError("a draft token comes before its parent")
        for sequence, (rows, blocks) in enumerate(step.sequences()):
            _check("block", blocks, self.block)
            _check("position", step.positions[rows], len(blocks) * BLOCK_SIZE)
            if self.sealed_block is not None:
                _check("sealed block", step.sealed_blocks[sequence], self.sealed_block)
                _check("position", step.positions[rows], len(step.sealed_blocks[sequence]) * BLOCK_SIZE)


def _check(what: str, numbers: list[int], end: int) -> None:
    if numbers and not 0 <= min(numbers) <= max(numbers) < end:
        raise ValueError(f"a {what} lies outside 0 to {end - 1}")
