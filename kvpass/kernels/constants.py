"""Ops that run once, when a plan is bound to weights, and never in a step."""

import torch
from torch import Tensor

from kvpass.errors import Unsupported


def literal(values: list[float], shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device).view(shape)


def last_position(value: int) -> Tensor:
    return torch.tensor(value, device="cpu")


def guard(x: Tensor, expected: float) -> None:
    """The model's Python code read `x` while it was captured, so the plan holds only for that value."""
    if x.item() != expected:
        raise Unsupported("the model's code branches on a value that has changed since it was captured")
