"""A plan with the values of its constants, while streaming and sharding rewrite both."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kvpass.kernels import ops
from kvpass.kernels.plan import Instruction, Plan, Slot


class BoundPlan:
    def __init__(self, plan: Plan, constants: dict[Slot, Any]) -> None:
        self._original = plan
        self.constants = constants
        self.segments = [list(segment) for segment in plan.segments]
        self.layers = list(plan.layers)
        self.embeddings = plan.embeddings
        others = plan.position_table.program if plan.position_table else []
        used = [*constants, *(slot for i in (*self, *others) for slot in (i.out, *i.inputs))]
        self._indices = itertools.count(1 + max(slot.index for slot in (*used, plan.positions)))

    def __iter__(self) -> Iterator[Instruction]:
        return itertools.chain.from_iterable(self.segments)

    @property
    def plan(self) -> Plan:
        return dataclasses.replace(
            self._original, segments=self.segments, layers=self.layers, embeddings=self.embeddings
        )

    @property
    def constants_in_use(self) -> dict[Slot, Any]:
        table = self._original.position_table
        read = (
            slot for instruction in (*self, *(table.program if table else ())) for slot in instruction.inputs
        )
        return {slot: self.constants[slot] for slot in read if slot in self.constants}

    def new_slot(self) -> Slot:
        return Slot(next(self._indices))

    def constant(self, value: Any) -> Slot:
        self.constants[slot := self.new_slot()] = value
        return slot

    def callback(
        self, function: Callable[..., Any], inputs: Sequence[Slot] = (), on_wanted: bool = False
    ) -> Instruction:
        """A call that has no result."""
        return Instruction(
            ops.Callback(function=function, inputs=list(inputs)), self.new_slot(), 0, on_wanted
        )


def matrices_read_by(instruction: Instruction) -> list[Slot]:
    return [instruction.op.table] if isinstance(instruction.op, ops.Embedding) else instruction.factors


def computed_by_callback(
    instruction: Instruction, function: Callable[..., Any], *inputs: Slot
) -> Instruction:
    """A call that gives the instruction's result in its place."""
    return dataclasses.replace(instruction, op=ops.Callback(function=function, inputs=list(inputs)))


def with_slots(instruction: Instruction, new: Mapping[Slot, Slot]) -> Instruction:
    """It reads the new slots in the place of the old."""
    return dataclasses.replace(instruction, op=instruction.op.map(Slot, lambda slot: new.get(slot, slot)))
