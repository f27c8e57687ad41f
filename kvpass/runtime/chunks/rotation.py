"""Turns keys that were rotated for some positions into those for others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpass.errors import Unsupported
from kvpass.kernels.plan import Instruction, Plan, Slot

_CAUSE = "the model's positions are not just a rotation of its keys and queries"


class Rotation(NamedTuple):
    """As `store_kv` applies it. `cos` and `sin` are where those begin in a row of the position table."""

    cos: int
    sin: int
    first: tuple[int, ...]
    second: tuple[int, ...]

    def between(self, old: Tensor, new: Tensor) -> Callable[[Tensor], Tensor]:
        """For keys as [heads, tokens, size], from the table's rows for where they were and where they go.

        Two columns of a key come from the same two inputs, so each pair's 2 x 2 matrix is undone and redone.
        """
        partners = torch.tensor(self.partners(), device=old.device)
        (a, b), (new_a, new_b) = self._factors(old), self._factors(new)
        is_alone = partners == torch.arange(len(partners), device=old.device)
        determinant = a * b[:, partners] - b * a[:, partners]
        own = (new_a * b[:, partners] - new_b * a[:, partners]) / determinant
        own = own.where(~is_alone, (new_a + new_b) / (a + b))
        other = ((new_b * a - new_a * b) / determinant).masked_fill(is_alone, 0)
        # Keys lie in a block with their tokens side by side.
        own, other = own.T.contiguous(), other.T.contiguous()

        def moved(keys: Tensor) -> Tensor:
            columns = keys.mT.float()
            return (columns[:, partners] * other.to(keys.device)).addcmul_(columns, own.to(keys.device)).mT

        return moved

    def partners(self) -> list[int]:
        inputs = [frozenset(pair) for pair in zip(self.first, self.second, strict=True)]
        alike = [[j for j, theirs in enumerate(inputs) if theirs == own] for own in inputs]
        if any(len(columns) != len(own) for columns, own in zip(alike, inputs, strict=True)):
            raise Unsupported(_CAUSE)
        return [sum(columns) - j if len(columns) == 2 else j for j, columns in enumerate(alike)]

    def _factors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Of each column's earlier input, and of its later one."""
        cos, sin = (rows[:, start : start + len(self.first)] for start in (self.cos, self.sin))
        in_order = torch.tensor(
            [f < s for f, s in zip(self.first, self.second, strict=True)], device=rows.device
        )
        return cos.where(in_order, sin), sin.where(in_order, cos)


def rotations_of(plan: Plan) -> Sequence[Rotation | None]:
    """Each layer's. Raises Unsupported if positions reach a token in any other way."""
    starts: dict[Slot, int] = {}  # of values that are columns of the table's rows
    rotations: list[Rotation | None] = []
    for instruction in plan.instructions():
        given = instruction.kwargs
        if (
            instruction.op == "embedding"
            and plan.position_table
            and given["table"] == plan.position_table.slot
        ):
            starts[instruction.out] = 0
        elif instruction.op == "narrow" and given["x"] in starts:
            starts[instruction.out] = starts[given["x"]] + given["start"]
        elif not {plan.positions, *starts}.isdisjoint(_beside_rotation(instruction)):
            raise Unsupported(_CAUSE)
        elif instruction.op == "store_kv" and "cos" not in given:
            rotations.append(None)
        elif instruction.op == "store_kv":
            columns = tuple(given["first"]), tuple(given["second"])
            rotations.append(Rotation(starts[given["cos"]], starts[given["sin"]], *columns))
    for rotation in set(filter(None, rotations)):
        rotation.partners()
    return rotations


def _beside_rotation(instruction: Instruction) -> list[Slot]:
    if instruction.op not in ("store_kv", "attend"):
        return instruction.inputs
    return [
        value
        for name, value in instruction.kwargs.items()
        if isinstance(value, Slot) and name not in ("cos", "sin")
    ]
