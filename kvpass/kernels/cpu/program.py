"""The native executor, as a `Program`."""

import time

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from kvpass.kernels import ops
from kvpass.kernels.cpu import threads
from kvpass.kernels.cpu.extension import native
from kvpass.kernels.cpu.instructions.products import packing
from kvpass.kernels.cpu.instructions.table import KERNELS, operand
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.program import Columns, Program, as_matrix
from kvpass.kernels.step import Step
from kvpass.system import forks


class CpuProgram(Program):
    kernels = KERNELS

    def __init__(self, variant: str) -> None:
        self.variant, self.device = variant, torch.device("cpu")
        self._executor = native.Executor(variant)
        forks.repair_in_child(self, lambda program: program._executor.abandon_run())

    def bind(self, var: int, tensor: Tensor | PackedMatrix) -> None:
        if isinstance(tensor, PackedMatrix):
            form = packing(tensor.format, tensor.shape[1])
            # In short rows, as a row's length is limited.
            self._executor.bind_packed(var, tensor.data.view(-1, 32), form, tensor.first_row, len(tensor))
        else:
            # Given the tensor itself, the executor would ask for this the slow way.
            self._executor.bind(var, to_dlpack(as_matrix(tensor)))

    def add(self, op: ops.Op, out: Columns | None, on_wanted: bool = False) -> None:
        self._executor.append(KERNELS[type(op)](op, operand(out)), on_wanted)
        self.length += 1

    def run(self, first: int, last: int, step: Step, timed: bool = False) -> list[float]:
        tokens = step.token_ids, step.positions, step.lengths, step.blocks, step.wanted
        checked = native.Step(
            *tokens, step.sealed_blocks, step.parents, step.table_rows, step.visits, step.logs, step.horizons
        )
        seconds = self._executor.run(first, last, checked, threads.team.resize(len(step.token_ids)), timed)
        threads.team.ran_at = time.monotonic()
        return seconds

    def unbind(self) -> None:
        self._executor.unbind()

    def clear(self) -> None:
        self._executor.clear()
        self.length = 0
