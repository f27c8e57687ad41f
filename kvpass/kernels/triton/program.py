"""Turns ops into kernel launches, and runs them with no wait for the device."""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.faults import Faults
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.program import Columns, Pool, Program, as_matrix
from kvpass.kernels.step import Step
from kvpass.kernels.triton.launch import Context, Workspace, power_of_two, require
from kvpass.kernels.triton.launcher import Launcher
from kvpass.kernels.triton.limits import Limits
from kvpass.kernels.triton.replay import Replay
from kvpass.kernels.triton.step_layout import Sections, Shape, bucket, lay_out
from kvpass.kernels.triton.table import KERNELS
from kvpass.kernels.triton.target import target_of
from kvpass.kernels.triton.task import Task

_MAX_SHAPES = 128  # of one range, whose graphs are kept
_FIRST_NUMBERS = 1 << 14


class _Instruction(NamedTuple):
    op: ops.Op
    out: ops.Operand | None
    on_wanted: bool


class _Range(NamedTuple):
    """Instructions with tensors for their variables. It holds until a var is bound again."""

    instructions: list[_Instruction]
    limits: Limits
    replays: dict[Shape, Replay]  # the latest used comes last


class TritonProgram(Program):
    kernels = KERNELS
    takes_narrow_activations = True

    def __init__(self, device: torch.device, repeats: bool, faults: Faults) -> None:
        """If it `repeats`, steps are padded to a few shapes, and each shape becomes a CUDA graph."""
        self.device = device
        self._target = target_of(device, has_settled_weights=repeats)
        self._launcher = Launcher(self._target, device, faults)
        self.variant = f"triton {triton.__version__} for sm_{self._target.capability}"
        self._repeats = repeats
        self._workspace = Workspace(device)
        self._numbers = self._room_for(_FIRST_NUMBERS)  # the step
        self._bound: dict[int, Tensor | PackedMatrix] = {}
        self._instructions: list[_Instruction] = []
        self._ranges: dict[tuple[int, int], _Range] = {}

    def bind(self, var: int, tensor: Tensor | PackedMatrix) -> None:
        require(tensor.data.device == self._numbers.device, f"a tensor is not on {self._numbers.device}")
        if var in self._bound:
            self._finish()
        self._ranges.clear()
        self._bound[var] = tensor.detach() if isinstance(tensor, Tensor) else tensor

    def add(self, op: ops.Op, out: Columns | None, on_wanted: bool = False) -> None:
        self._instructions.append(_Instruction(op, out, on_wanted))
        self.length += 1

    def run(self, first: int, last: int, step: Step, timed: bool = False) -> list[float]:
        replay = self.prepare(first, last, step)
        if timed:
            return replay.run_timed(step)
        replay.run(step)
        return []

    def prepare(self, first: int, last: int, step: Step) -> Replay:
        """Sends the step to the device, and returns the launches for its shape."""
        known = self._ranges.get((first, last)) or self._resolve(first, last)
        limits = known.limits
        limits.check(step)
        shape, numbers = lay_out(
            step, self._repeats, limits.blocks.keys(), limits.sealed_blocks.keys(), limits.states is not None
        )
        if len(numbers) > len(self._numbers):
            self._finish()
            self._ranges.clear()
            self._numbers = self._room_for(len(numbers))
            known = self._resolve(first, last)
        # CUDA has taken its copy of memory that is not pinned by the time that this returns.
        self._numbers[: len(numbers)].copy_(torch.from_numpy(np.array(numbers, np.int32)), non_blocking=True)

        replay = known.replays.pop(shape) if shape in known.replays else self._launches(known, shape)
        known.replays[shape] = replay
        if len(known.replays) > _MAX_SHAPES:
            self._finish()
            del known.replays[next(iter(known.replays))]
        return replay

    def unbind(self) -> None:
        self._ranges.clear()
        self._bound.clear()

    def clear(self) -> None:
        self.unbind()
        self._instructions.clear()
        self.length = 0

    def padded(self, rows: int) -> int:
        return bucket(rows) if self._repeats else rows

    def _finish(self) -> None:
        """Before memory is let go. torch would hand it out at once on the stream that it was made on."""
        if self._repeats and self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _room_for(self, numbers: int) -> Tensor:
        # An inference tensor could not be written to outside that mode.
        with torch.inference_mode(False):
            return torch.empty(power_of_two(numbers), dtype=torch.int32, device=self.device)

    def _resolve(self, first: int, last: int) -> _Range:
        instructions = [
            _Instruction(op.map((Columns, Pool), self._tensor), out and self._tensor(out), on_wanted)
            for op, out, on_wanted in self._instructions[first:last]
        ]
        known = self._ranges[first, last] = _Range(instructions, Limits(i.op for i in instructions), {})
        return known

    def _tensor(self, argument: Columns | Pool) -> Any:
        bound = self._bound[argument.var]
        if isinstance(argument, Pool):
            require(bound.shape[1:] == tuple(argument.block_shape), "a pool has blocks of another shape")
            return bound
        _, offset, width = argument
        require(0 <= offset <= offset + width <= bound.shape[-1], "an operand lies outside its tensor")
        return bound if isinstance(bound, PackedMatrix) else as_matrix(bound)[:, offset : offset + width]

    def _launches(self, known: _Range, shape: Shape) -> Replay:
        sections = Sections.of(self._numbers, shape)
        contexts = [Context(rows, shape, sections, self._target, self._workspace) for rows in shape[:2]]
        tasks = []
        for op, out, on_wanted in known.instructions:
            ctx = contexts[on_wanted]
            tasks.append(
                Task(op, out, on_wanted, ctx.rows, KERNELS[type(op)](ctx, op, out) if ctx.rows else [])
            )
        return Replay(tasks, self._launcher, self._repeats)
