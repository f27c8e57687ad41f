"""What the CPU's kernels and the GPU's both offer: a list of ops on numbered tensors, run by range."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpass.kernels.ops import Op, Operand
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.step import Step

# What every program takes. The CPU's take more.
WIDEST_HEAD, WIDEST_NORM = 512, 1 << 16
# Up to this many rows, tiles of 64 would not give each of a large GPU's multiprocessors a program.
FEW_ROWS = 8192


class Columns(NamedTuple):
    """A run of columns of the matrix in one of a program's variables."""

    var: int
    offset: int
    width: int


class Pool(NamedTuple):
    """The keys, the values or the sealed blocks of one layer."""

    var: int
    block_shape: tuple[int, ...]


class RoundWeights(Op):
    """Rounds the rows of `x` into a rotated matrix whose input factors are set, and yields their scales."""

    x: Operand
    matrix: Operand
    is_quick: bool = False  # it tries only the likeliest few scales


class Program(ABC):
    variant: str  # programs of one variant compute the same bits
    device: torch.device
    kernels: Mapping[type[Op], Callable[..., Any]]  # what prepares each op that it can run
    length = 0
    # Whether activations may lie in 16 bits. Its ops compute in fp32 all the same.
    takes_narrow_activations = False

    @abstractmethod
    def bind(self, var: int, tensor: Tensor | PackedMatrix) -> None: ...

    @abstractmethod
    def add(self, op: Op, out: Columns | None, on_wanted: bool = False) -> None:
        """The op has Columns or a Pool for each tensor. Its `step` is not read."""

    @abstractmethod
    def run(self, first: int, last: int, step: Step, timed: bool = False) -> list[float]:
        """Runs instructions [first, last), and returns the seconds of each if timed."""

    @abstractmethod
    def unbind(self) -> None:
        """Lets go of all tensors, and keeps the instructions."""

    @abstractmethod
    def clear(self) -> None: ...

    def padded(self, rows: int) -> int:
        """How many rows an activation needs room for, in a step of this many.

        The next power of two from the result on must need no padding.
        """
        return rows


def as_matrix(tensor: Tensor) -> Tensor:
    """A vector as one row, and a pool as a block a row. Never a copy."""
    if tensor.dim() == 2:
        return tensor
    return tensor.view(1 if tensor.dim() < 2 else len(tensor), -1)
