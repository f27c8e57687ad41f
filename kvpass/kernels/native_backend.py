"""Runs a plan on a device's kernels: one call for a whole range, unless torch ops interrupt it."""

import itertools
import math
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.backend import WHOLE, Backend, Bounds
from kvpass.kernels.buffers import Layout, assign_buffers, narrow_activations
from kvpass.kernels.faults import Faults
from kvpass.kernels.interpreter import interpret
from kvpass.kernels.ops.recurrent import Mixer, StoreRows
from kvpass.kernels.plan import Instruction, Plan, Var
from kvpass.kernels.program import Columns, Pool, Program
from kvpass.kernels.step import Step
from kvpass.system.debug import OpTimes
from kvpass.system.forks import cached_property

# What flattening wraps around an op that has no kernel. Naming them would only hide that op.
_RESHAPES = {"aten.reshape.default", "aten.movedim.int", "getitem", "gather", "narrow", "select_rows"}


class _Partition(NamedTuple):
    """Consecutive instructions that all run natively, from the program's `first`, or all on torch."""

    instructions: list[Instruction]
    first: int | None
    only_wanted: bool  # they take the wanted rows for a whole step, as attention on those has to


class NativeBackend(Backend):
    def __init__(self, name: str, plan: Plan, program: Program, faults: Faults) -> None:
        super().__init__(name, plan, program.device, faults)
        self.variant = program.variant
        self._program = program
        self._capacity = {False: 0, True: 0}  # rows in the buffers, by `on_wanted`
        self._bound: dict[Var, Tensor] = {}
        self._torch_values: dict[Var, Any] = {}  # this step's values that have no buffer
        self._logits: dict[int, Tensor] = {}  # the latest view of their buffer, by its rows
        self._partitions: dict[Bounds, list[_Partition]] = {}

    def bind(self, var: Var, tensor: Tensor) -> None:
        self._bound[var] = tensor
        self.bindings += 1
        if var in self._read_natively or var in self._computed:
            self._program.bind(var.index, tensor)

    def bound(self, var: Var) -> Tensor:
        return self._bound[var]

    def run(self, step: Step, times: OpTimes | None = None, bounds: Bounds = WHOLE) -> None:
        # Each step runs this with cold caches, so the usual one makes no call that it can do without.
        if len(step.token_ids) > self._capacity[False]:
            self._reserve_rows(len(step.token_ids), on_wanted=False)
        if len(step.wanted) > self._capacity[True]:
            self._reserve_rows(len(step.wanted), on_wanted=True)
        if (partitions := self._partitions.get(bounds)) is None:
            partitions = self._partitions[bounds] = self._compile(self.instructions_in(bounds))
        for instructions, first, only_wanted in partitions:
            if first is None:
                seconds = [self._run_on_torch(instruction, step) for instruction in instructions]
            elif step.wanted or not only_wanted:
                own = step.only_wanted() if only_wanted else step
                seconds = self._program.run(first, first + len(instructions), own, times is not None)
            else:
                continue
            if times is not None:
                for instruction, taken in zip(instructions, seconds, strict=True):
                    times.add(instruction.label, taken)

    def read(self, var: Var, step: Step) -> Tensor:
        return self._rows(var, step)

    def logits(self, step: Step) -> Tensor:
        self._torch_values.clear()
        if (rows := len(step.wanted)) not in self._logits:
            self._logits = {rows: self._rows(self.plan.logits, step)}
        return self._logits[rows]

    @property
    def ops_left_to_torch(self) -> list[str]:
        names = {i.op.name for i in self._instructions if self._has_work(i) and not self._is_native(i)}
        names.discard(ops.Callback.name)
        return sorted(names - _RESHAPES or names)

    @cached_property
    def _layout(self) -> Layout:
        """Made at the first step, when the weights are bound."""
        takes_narrow = self._program.takes_narrow_activations
        narrow = narrow_activations(self._instructions, self._bound) if takes_narrow else {}
        return assign_buffers(self._instructions, self.plan.logits, narrow)

    @cached_property
    def _read_natively(self) -> set[Var]:
        return {var for i in self._instructions if self._is_native(i) for var in i.inputs}

    @staticmethod
    def _has_work(instruction: Instruction) -> bool:
        return not (isinstance(instruction.op, ops.Narrow | ops.Join) and instruction.width)

    def _is_native(self, instruction: Instruction) -> bool:
        op = instruction.op
        if isinstance(op, ops.Embedding):
            return op.indices == self.plan.token_ids or self.plan.reads_position_table(op)
        return type(op) in self._program.kernels and (
            instruction.width > 0 or isinstance(op, ops.PagedOp | StoreRows)
        )

    def _compile(self, instructions: list[Instruction]) -> list[_Partition]:
        work = filter(self._has_work, instructions)
        partitions = []
        late = (i.out for i in self._instructions if isinstance(i.op, ops.Attend) and i.op.on_wanted)
        start = min((self._computed[var] for var in late), default=math.inf)
        runs = itertools.groupby(work, lambda i: (self._is_native(i), self._computed[i.out] >= start))
        for (is_native, only_wanted), group in runs:
            partitions.append(
                _Partition(list(group), self._program.length if is_native else None, only_wanted)
            )
            for instruction in partitions[-1].instructions if is_native else ():
                out = self._layout.places.get(instruction.out)
                self._program.add(self._located(instruction.op), out, instruction.on_wanted)
        return partitions

    def _located(self, op: ops.Op) -> ops.Op:
        pools: tuple[Var, ...] = (op.keys, op.values, op.sealed) if isinstance(op, ops.PagedOp) else ()
        pools = (op.state,) if isinstance(op, Mixer) else pools
        of_step = {self.plan.token_ids: "token_ids", self.plan.positions: "table_rows", self.plan.step: None}

        def locate(var: Var) -> Any:
            if var in of_step or var in self._layout.places:
                return of_step.get(var) or self._layout.places.get(var)
            shape = self._bound[var].shape
            return Pool(var.index, shape[1:]) if var in pools else Columns(var.index, 0, shape[-1])

        return op.map(Var, locate)

    def _reserve_rows(self, rows: int, on_wanted: bool) -> None:
        capacity, self._logits = 1 << (self._program.padded(rows) - 1).bit_length(), {}
        self._capacity[on_wanted] = 0  # if this is interrupted, the next step binds every buffer again
        for var, buffer in self._layout.buffers.items():
            if buffer.on_wanted == on_wanted:
                tensor = torch.empty(capacity, buffer.width, dtype=buffer.dtype, device=self.device)
                self.bind(Var(var), tensor)
        self._capacity[on_wanted] = capacity

    def _rows(self, value: Var, step: Step) -> Tensor:
        var, offset, width = self._layout.places[value]
        rows = step.wanted if self._layout.buffers[var].on_wanted else step.token_ids
        whole = self._bound[Var(var)][: len(rows)]
        return whole if width == self._layout.buffers[var].width else whole[:, offset : offset + width]

    def _run_on_torch(self, instruction: Instruction, step: Step) -> float:
        """Returns the seconds that it took."""
        start = time.perf_counter()
        if step.wanted or not instruction.on_wanted:
            values = {var: self._read(var, step) for var in instruction.inputs}
            interpret([instruction], values, self.device)
            if instruction.width:
                self._rows(instruction.out, step).copy_(values[instruction.out])
            else:
                self._torch_values[instruction.out] = values[instruction.out]
        return time.perf_counter() - start

    def _read(self, var: Var, step: Step) -> Any:
        if var in self._layout.places:
            # A view of the buffer itself could outlive the buffer's turn.
            return self._rows(var, step).clone()
        if var in self._computed:
            return self._torch_values[var]
        return self._bound[var] if var in self._bound else self.step_inputs(step)[var]
