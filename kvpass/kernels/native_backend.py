"""Runs a plan on a device's kernels: one call for a whole range, unless torch ops interrupt it."""

import itertools
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from kvpass.kernels.backend import WHOLE, Backend, Bounds
from kvpass.kernels.buffers import Layout, assign_buffers, narrow_activations
from kvpass.kernels.interpreter import STEP_OPS, interpret
from kvpass.kernels.plan import Instruction, Plan, Slot
from kvpass.kernels.program import Columns, Pool, Program
from kvpass.kernels.step import Step
from kvpass.system.debug import OpTimes
from kvpass.system.forks import cached_property

_NATIVE_OPS = {op.__name__ for op in STEP_OPS} - {"narrow"}
# What flattening wraps around an op that has no kernel. Naming them would only hide that op.
_RESHAPES = {"aten.reshape.default", "aten.movedim.int", "getitem", "gather", "narrow", "select_rows"}


class _Stretch(NamedTuple):
    """Consecutive instructions that all run natively, from the program's `first`, or all on torch."""

    instructions: list[Instruction]
    first: int | None


class NativeBackend(Backend):
    def __init__(self, name: str, plan: Plan, program: Program) -> None:
        super().__init__(name, plan, program.device)
        self.variant = program.variant
        self._program = program
        self._capacity = {False: 0, True: 0}  # rows in the buffers, by `on_wanted`
        self._computed = {instruction.out for instruction in plan.instructions()}
        self._bound: dict[Slot, Tensor] = {}
        self._torch_values: dict[Slot, Any] = {}  # this step's values that have no buffer
        self._stretches: dict[tuple[range, Bounds], list[_Stretch]] = {}

    def bind(self, slot: Slot, tensor: Tensor) -> None:
        self._bound[slot] = tensor
        if slot in self._read_natively or slot in self._computed:
            self._program.bind(slot.index, tensor)

    def run(self, step: Step, segments: range, times: OpTimes | None = None, bounds: Bounds = WHOLE) -> None:
        self._reserve_rows(len(step.token_ids), on_wanted=False)
        self._reserve_rows(len(step.wanted), on_wanted=True)
        if (segments, bounds) not in self._stretches:
            self._stretches[segments, bounds] = self._compile(self.instructions_in(segments, bounds))
        for instructions, first in self._stretches[segments, bounds]:
            if first is None:
                seconds = [self._run_on_torch(instruction, step) for instruction in instructions]
            else:
                seconds = self._program.run(first, first + len(instructions), step, timed=times is not None)
            if times is not None:
                for instruction, taken in zip(instructions, seconds, strict=True):
                    times.add(instruction.label, taken)

    def read(self, slot: Slot, step: Step) -> Tensor:
        return self._rows(slot, step)

    def logits(self, step: Step) -> Tensor:
        self._torch_values.clear()
        return self._rows(self.plan.logits, step)

    @property
    def ops_left_to_torch(self) -> list[str]:
        ops = {i.op for i in self.plan.instructions() if self._has_work(i) and not self._is_native(i)}
        ops.discard("outside")
        return sorted(ops - _RESHAPES or ops)

    @cached_property
    def _layout(self) -> Layout:
        """Made at the first step, when the weights are bound."""
        instructions = list(self.plan.instructions())
        narrow = (
            narrow_activations(instructions, self._bound) if self._program.takes_narrow_activations else {}
        )
        return assign_buffers(instructions, self.plan.logits, narrow)

    @cached_property
    def _read_natively(self) -> set[Slot]:
        return {slot for i in self.plan.instructions() if self._is_native(i) for slot in i.inputs}

    @staticmethod
    def _has_work(instruction: Instruction) -> bool:
        return not (instruction.op in ("narrow", "join") and instruction.width)

    def _is_native(self, instruction: Instruction) -> bool:
        if instruction.op == "embedding":
            return instruction.kwargs["indices"] == self.plan.token_ids or self.plan.reads_position_table(
                instruction
            )
        return instruction.op in _NATIVE_OPS and (
            instruction.width > 0 or instruction.op in ("store_kv", "seal_kv")
        )

    def _compile(self, instructions: list[Instruction]) -> list[_Stretch]:
        work = filter(self._has_work, instructions)
        stretches = []
        for is_native, group in itertools.groupby(work, self._is_native):
            stretches.append(_Stretch(list(group), self._program.length if is_native else None))
            for instruction in stretches[-1].instructions if is_native else ():
                out = self._layout.places.get(instruction.out)
                self._program.add(instruction.op, out, self._operands(instruction), instruction.on_wanted)
        return stretches

    def _operands(self, instruction: Instruction) -> dict[str, Any]:
        pools = [instruction.kwargs.get(name) for name in ("keys", "values", "sealed")]

        def locate(value: Any) -> Any:
            if not isinstance(value, Slot):
                return value
            if value in self._layout.places:
                return self._layout.places[value]
            shape = self._bound[value].shape
            return Pool(value.index, shape[1:]) if value in pools else Columns(value.index, 0, shape[-1])

        arguments = {name: value for name, value in instruction.kwargs.items() if name != "step"}
        if instruction.op == "embedding":
            arguments["by_position"] = arguments.pop("indices") == self.plan.positions
        return dict(map_aggregate(arguments, locate))

    def _reserve_rows(self, rows: int, on_wanted: bool) -> None:
        if (rows := self._program.padded(rows)) <= self._capacity[on_wanted]:
            return
        capacity = 1 << (rows - 1).bit_length()
        self._capacity[on_wanted] = 0  # if this is interrupted, the next step binds every buffer again
        for slot, buffer in self._layout.buffers.items():
            if buffer.on_wanted == on_wanted:
                tensor = torch.empty(capacity, buffer.width, dtype=buffer.dtype, device=self.device)
                self.bind(Slot(slot), tensor)
        self._capacity[on_wanted] = capacity

    def _rows(self, value: Slot, step: Step) -> Tensor:
        slot, offset, width = self._layout.places[value]
        rows = step.wanted if self._layout.buffers[slot].on_wanted else step.token_ids
        whole = self._bound[Slot(slot)][: len(rows)]
        return whole if width == self._layout.buffers[slot].width else whole[:, offset : offset + width]

    def _run_on_torch(self, instruction: Instruction, step: Step) -> float:
        """Returns the seconds that it took."""
        start = time.perf_counter()
        if step.wanted or not instruction.on_wanted:
            values = {slot: self._read(slot, step) for slot in instruction.inputs}
            interpret([instruction], values, self.device)
            if instruction.width:
                self._rows(instruction.out, step).copy_(values[instruction.out])
            else:
                self._torch_values[instruction.out] = values[instruction.out]
        return time.perf_counter() - start

    def _read(self, slot: Slot, step: Step) -> Any:
        if slot in self._layout.places:
            # A view of the buffer itself could outlive the buffer's turn.
            return self._rows(slot, step).clone()
        if slot in self._computed:
            return self._torch_values[slot]
        return self._bound[slot] if slot in self._bound else self.step_inputs(step)[slot]
