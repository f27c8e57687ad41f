"""Ops that a plan gains when its weights are streamed, sharded or spread. No stored plan has them."""

from collections.abc import Callable
from typing import Any

import torch

from kvpass.kernels.ops.base import Op, Operand


class Callback(Op):
    """Calls the runtime between two instructions: to wait for weights, or to exchange activations."""

    function: Callable[..., Any]
    inputs: list[Operand]

    def reference(self) -> Any:
        return self.function(*self.inputs)


class Join(Op):
    """Results that nothing else reads, side by side. Backends write them in place."""

    sources: list[Operand]

    def reference(self) -> torch.Tensor:
        return torch.cat(self.sources, 1)
