"""Turns keys that were rotated for some positions into those for others."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvpass.errors import Unsupported
from kvpass.kernels import ops
from kvpass.kernels.plan import Plan, Var

_CAUSE = "the model's positions are not just a rotation of its keys and queries"


class Move(NamedTuple):
    """Of keys to other positions, as the arguments of `StoreKV` that make it."""

    cos: Tensor
    sin: Tensor
    first: Sequence[int]
    second: Sequence[int]


class Rotation(NamedTuple):
    """As `StoreKV` applies it. `cos` and `sin` are where those begin in a row of the position table."""

    cos: int
    sin: int
    first: tuple[int, ...]
    second: tuple[int, ...]

    def move(self, old: Tensor, new: Tensor) -> Move:
        """From the table's rows for where keys were, and for where they go.

        Two columns of a key come from the same two inputs, so each pair's 2 x 2 matrix is undone and redone.
        """
        partners = torch.tensor(self.partners(), device=old.device)
        (a, b), (new_a, new_b) = self._factors(old), self._factors(new)
        is_alone = partners == torch.arange(len(partners), device=old.device)
        determinant = a * b[:, partners] - b * a[:, partners]
        own = (new_a * b[:, partners] - new_b * a[:, partners]) / determinant
        own = own.where(~is_alone, (new_a + new_b) / (a + b))
        other = ((new_b * a - new_a * b) / determinant).masked_fill(is_alone, 0)
        return Move(own, other, range(len(partners)), self.partners())

    def between(self, old: Tensor, new: Tensor) -> Callable[[Tensor], Tensor]:
        """The same move, for keys as [heads, tokens, size]."""
        move = self.move(old, new)
        partners = torch.tensor(move.second, device=old.device)
        # Keys lie in a block with their tokens side by side.
        own, other = move.cos.T.contiguous(), move.sin.T.contiguous()

        def moved(keys: Tensor) -> Tensor:
            columns = keys.mT.float()
            return (columns[:, partners] * other.to(keys.device)).addcmul_(columns, own.to(keys.device)).mT

        return moved

    def partners(self) -> list[int]:
        """For each column, the other one that comes from the same inputs, or else itself."""
        return _partners(self.first, self.second)

    def _factors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Of each column's earlier input, and of its later one."""
        cos, sin = (rows[:, start : start + len(self.first)] for start in (self.cos, self.sin))
        in_order = torch.tensor(
            [f < s for f, s in zip(self.first, self.second, strict=True)], device=rows.device
        )
        return cos.where(in_order, sin), sin.where(in_order, cos)


def key_rotations(plan: Plan) -> list[Rotation | None]:
    """Each layer's, if it has one that can be undone."""
    starts = _table_columns(plan)
    return [_rotation_of(op, starts) for op in plan.ops(ops.StoreKV)]


def rotations_of(plan: Plan) -> Sequence[Rotation | None]:
    """The same. Raises Unsupported if positions reach a token in any other way."""
    starts = _table_columns(plan)
    for instruction in plan.instructions():
        op, read = instruction.op, instruction.inputs
        if isinstance(op, ops.RotaryOp):
            read = replace(instruction, op=ops.changed(op, cos=None, sin=None)).inputs
        if instruction.out not in starts and not {plan.positions, *starts}.isdisjoint(read):
            raise Unsupported(_CAUSE)
        if isinstance(op, ops.StoreKV) and op.cos and not _rotation_of(op, starts):
            raise Unsupported(_CAUSE)
    return key_rotations(plan)


def _table_columns(plan: Plan) -> dict[Var, int]:
    """The values that are columns of the position table's rows, and where those begin."""
    starts: dict[Var, int] = {}
    for instruction in plan.instructions():
        if plan.reads_position_table(op := instruction.op):
            starts[instruction.out] = 0
        elif isinstance(op, ops.Narrow) and op.x in starts:
            starts[instruction.out] = starts[op.x] + op.start
        elif isinstance(op, ops.SelectRows) and op.x in starts:
            starts[instruction.out] = starts[op.x]
    return starts


def _rotation_of(op: ops.StoreKV, starts: dict[Var, int]) -> Rotation | None:
    first, second = tuple(op.first), tuple(op.second)
    if op.cos not in starts or op.sin not in starts or not _partners(first, second):
        return None
    return Rotation(starts[op.cos], starts[op.sin], first, second)


@functools.cache
def _partners(first: tuple[int, ...], second: tuple[int, ...]) -> list[int]:
    """Empty unless the columns come in pairs, or alone."""
    inputs = [frozenset(pair) for pair in zip(first, second, strict=True)]
    alike = [[j for j, theirs in enumerate(inputs) if theirs == own] for own in inputs]
    if any(len(columns) != len(own) for columns, own in zip(alike, inputs, strict=True)):
        return []
    return [sum(columns) - j if len(columns) == 2 else j for j, columns in enumerate(alike)]
