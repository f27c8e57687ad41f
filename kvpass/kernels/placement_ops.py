"""Ops that a plan gains when its weights are streamed, sharded or spread. No stored plan has them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def outside(function: Callable[..., Any], inputs: Sequence[Any] = ()) -> Any:
    """Calls the runtime between two instructions: to wait for weights, or to exchange activations."""
    return function(*inputs)


def join(sources: Sequence[Tensor]) -> Tensor:
    """Results that nothing else reads, side by side. Backends write them in place."""
    return torch.cat(list(sources), 1)
