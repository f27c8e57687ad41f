"""What every backend offers."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpass.kernels.faults import Faults
from kvpass.kernels.plan import Instruction, Plan, Var
from kvpass.kernels.step import Step
from kvpass.system.debug import OpTimes

# Raise this with any change to the bits that a backend computes, or to how weights are rounded, so that
# KV and packed weights on disk are not mixed with it.
NUMERICS_VERSION = 2


class Bounds(NamedTuple):
    """A range of a plan: from after one result up to another. By default from its start, and to its end."""

    after: Var | None = None
    up_to: Var | None = None


WHOLE = Bounds()


class Backend(ABC):
    """Runs any range of a plan. One step at a time, its ranges in order."""

    def __init__(self, name: str, plan: Plan, device: torch.device, faults: Faults) -> None:
        self.name = name
        self.variant = f"{name} on {device.type}"  # backends of one variant compute the same bits
        self.plan = plan
        self.device = device
        self.faults = faults
        self.bindings = 0  # how often a native one has bound a tensor
        self._instructions = list(plan.instructions())
        # Each result, and how many instructions have run by then.
        self._computed = {i.out: end for end, i in enumerate(self._instructions, 1)}

    @abstractmethod
    def bind(self, var: Var, tensor: Any) -> None:
        """Supplies or replaces a constant, the position table, or a part of the pool.

        A native backend's matrices may be packed ones.
        """

    @abstractmethod
    def bound(self, var: Var) -> Any:
        """What `bind` was last given for it."""

    @abstractmethod
    def run(self, step: Step, times: OpTimes | None = None, bounds: Bounds = WHOLE) -> None: ...

    @abstractmethod
    def read(self, var: Var, step: Step) -> Tensor:
        """Between two ranges: an activation that the second will read. It is no copy."""

    def write(self, var: Var, step: Step, values: Tensor) -> None:
        """Before a step's first range, which begins after this activation."""
        self.run(step, bounds=Bounds(var, var))
        self.read(var, step).copy_(values)

    @abstractmethod
    def logits(self, step: Step) -> Tensor:
        """After the last range of a step that wants rows: their logits, until the next step."""

    @property
    def ops_left_to_torch(self) -> list[str]:
        return []

    def instructions_in(self, bounds: Bounds) -> list[Instruction]:
        start, stop = (None if var is None else self._computed[var] for var in bounds)
        return self._instructions[start:stop]

    def step_inputs(self, step: Step) -> dict[Var, Any]:
        token_ids, positions = torch.tensor([step.token_ids, step.positions], device=self.device)[..., None]
        return {self.plan.token_ids: token_ids, self.plan.positions: positions, self.plan.step: step}
