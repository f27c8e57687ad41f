"""The `torch` backend: the reference ops, on any device."""

import time
from typing import Any

import torch
from torch import Tensor

from kvpass.kernels.backend import WHOLE, Backend, Bounds
from kvpass.kernels.faults import Faults
from kvpass.kernels.interpreter import interpret
from kvpass.kernels.ops import Embedding
from kvpass.kernels.plan import Plan, Var
from kvpass.kernels.step import Step
from kvpass.system.debug import OpTimes


class TorchBackend(Backend):
    def __init__(self, plan: Plan, device: torch.device, faults: Faults) -> None:
        super().__init__("torch", plan, device, faults)
        self._values: dict[Var, Any] = {}
        self._last_reader = {
            var: i.out for i in self._instructions for var in i.inputs if var in self._computed
        }

    def bind(self, var: Var, tensor: Tensor) -> None:
        self._values[var] = tensor

    def bound(self, var: Var) -> Tensor:
        return self._values[var]

    def run(self, step: Step, times: OpTimes | None = None, bounds: Bounds = WHOLE) -> None:
        self._values |= self.step_inputs(step)
        for instruction in self.instructions_in(bounds):
            if step.wanted or not instruction.on_wanted:
                start = time.perf_counter()
                if isinstance(op := instruction.op, Embedding) and self.plan.reads_position_table(op):
                    rows = torch.tensor(step.table_rows or step.positions, device=self.device)
                    self._values[instruction.out] = torch.embedding(self._values[op.table], rows)
                else:
                    interpret([instruction], self._values, self.device)
                if times is not None:
                    times.add(instruction.label, time.perf_counter() - start)
            for var in instruction.inputs:
                if self._last_reader.get(var) == instruction.out:
                    self._values.pop(var, None)

    def read(self, var: Var, step: Step) -> Tensor:
        return self._values[var]

    def write(self, var: Var, step: Step, values: Tensor) -> None:
        self._values[var] = values

    def logits(self, step: Step) -> Tensor:
        return self._values.pop(self.plan.logits)
