"""A plan with the values of its constants, while streaming and sharding rewrite both."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kvpass.kernels import ops
from kvpass.kernels.faults import Faults
from kvpass.kernels.plan import Instruction, Plan, Var


class BoundPlan:
    def __init__(self, plan: Plan, constants: dict[Var, Any]) -> None:
        self._original = plan
        self.constants = constants
        self.segments = [list(segment) for segment in plan.segments]
        self.layers = list(plan.layers)
        self.embeddings = plan.embeddings
        self.faults = Faults()  # of all the programs that will run it
        others = plan.position_table.program if plan.position_table else []
        used = [*constants, *(var for i in (*self, *others) for var in (i.out, *i.inputs))]
        self._indices = itertools.count(1 + max(var.index for var in (*used, plan.positions)))

    def __iter__(self) -> Iterator[Instruction]:
        return itertools.chain.from_iterable(self.segments)

    @property
    def plan(self) -> Plan:
        return dataclasses.replace(
            self._original, segments=self.segments, layers=self.layers, embeddings=self.embeddings
        )

    @property
    def constants_in_use(self) -> dict[Var, Any]:
        table = self._original.position_table
        read = (
            var for instruction in (*self, *(table.program if table else ())) for var in instruction.inputs
        )
        return {var: self.constants[var] for var in read if var in self.constants}

    def new_var(self) -> Var:
        return Var(next(self._indices))

    def constant(self, value: Any) -> Var:
        self.constants[var := self.new_var()] = value
        return var

    def callback(
        self, function: Callable[..., Any], inputs: Sequence[Var] = (), on_wanted: bool = False
    ) -> Instruction:
        """A call that has no result."""
        return Instruction(ops.Callback(function=function, inputs=list(inputs)), self.new_var(), 0, on_wanted)


def matrices_read_by(instruction: Instruction) -> list[Var]:
    return [instruction.op.table] if isinstance(instruction.op, ops.Embedding) else instruction.factors


def computed_by_callback(instruction: Instruction, function: Callable[..., Any], *inputs: Var) -> Instruction:
    """A call that gives the instruction's result in its place."""
    return dataclasses.replace(instruction, op=ops.Callback(function=function, inputs=list(inputs)))


def with_vars(instruction: Instruction, new: Mapping[Var, Var]) -> Instruction:
    """It reads the new variables in the place of the old."""
    return dataclasses.replace(instruction, op=instruction.op.map(Var, lambda var: new.get(var, var)))
