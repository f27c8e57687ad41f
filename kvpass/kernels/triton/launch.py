"""What an op's function is given, and what it returns."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kvpass.kernels.ops import Op
from kvpass.kernels.triton.step_layout import Sections, Shape
from kvpass.kernels.triton.target import Target


class Rows(NamedTuple):
    """A matrix as a kernel's argument."""

    data: Any  # a tensor, and in the kernel its address
    stride: int


class Launch:
    def __init__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
        self.kernel, self.grid, self.arguments, self.settings = kernel, grid, arguments, settings
        self._compiled: Any = None

    def run(self, target: Target) -> None:
        if target.capability:
            self.compiled(target)[(*self.grid, 1, 1)](*self.arguments, target.overlaps)
        else:
            self._call(target, warmup=False)

    def start_compiling(self, target: Target) -> None:
        self._call(target, warmup=True)

    def compiled(self, target: Target) -> Any:
        """With as many of its pipeline's stages as the device has room for. They change no bit."""
        while self._compiled is None:
            compiled = self._call(target, warmup=True)
            if compiled.metadata.shared > target.shared_bytes and compiled.metadata.num_stages > 1:
                self.settings = self.settings | {"num_stages": compiled.metadata.num_stages - 1}
            else:
                self._compiled = compiled
        return self._compiled

    def variant(self, target: Target) -> str:
        """The same for launches of the same machine code."""
        if target.capability:
            return str(self.compiled(target).hash)
        return repr([self.kernel.fn, *(self.arguments[place] for place in _constants_of(self.kernel.fn))])

    def _call(self, target: Target, warmup: bool) -> Any:
        overlap = {"OVERLAP": target.overlaps, "launch_pdl": target.overlaps}
        # With fusion off, only the kernels' own fma fuses, so every size of tile rounds alike.
        settings = self.settings | overlap | {"enable_fp_fusion": False}
        return self.kernel.run(*self.arguments, grid=self.grid, warmup=warmup, **settings)


@cache
def _constants_of(function: Callable[..., None]) -> list[int]:
    """Their places among a kernel's arguments. The last is OVERLAP, which follows from the target."""
    *parameters, _ = inspect.signature(function).parameters.values()
    return [place for place, parameter in enumerate(parameters) if parameter.annotation is tl.constexpr]


class Workspace:
    """Small tables and scratch memory. Kernels take turns, so all may use the same."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._indices: dict[tuple[int, ...], Tensor] = {}
        self._scratch: dict[object, Tensor] = {}

    def indices(self, numbers: Sequence[int]) -> Tensor:
        if (key := tuple(numbers)) not in self._indices:
            self._indices[key] = torch.tensor(key, dtype=torch.int32, device=self._device)
        return self._indices[key]

    def scratch(self, name: object, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Valid until the next op."""
        size, kept = math.prod(shape), self._scratch.get((name, dtype))
        if kept is None or len(kept) < size:
            kept = torch.empty(power_of_two(size), dtype=dtype, device=self._device)
            self._scratch[name, dtype] = kept
        return kept[:size].view(*shape)


@dataclass(frozen=True)
class Context:
    """Where an op runs."""

    rows: int  # that it computes, padding included
    shape: Shape
    step: Sections
    target: Target
    workspace: Workspace

    def operand(self, matrix: Tensor, width: int, rows: int | None = None) -> Rows:
        """`rows` is how many the kernel reads, if that is not a row for each that it computes."""
        needed = self.rows if rows is None else rows
        require(matrix.shape[1] == width and len(matrix) >= needed, f"an operand is not {needed} x {width}")
        require(matrix.stride(1) == 1 or width == 1, "an operand's columns are not side by side")
        return Rows(matrix, matrix.stride(0))

    def optional(self, matrix: Tensor | None, width: int, rows: int | None = None) -> Rows | None:
        return None if matrix is None else self.operand(matrix, width, rows)

    def repeatable(self, matrix: Tensor, width: int) -> Rows:
        """An operand that may be one row for all tokens."""
        is_one = len(matrix) == 1
        return self.operand(matrix, width, 1)._replace(stride=0) if is_one else self.operand(matrix, width)


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def tiles_of(size: int, tile: int) -> int:
    return -(-size // tile)


# Each is given the launch's context, the op with tensors for its operands, and the tensor for its result.
Kernels = dict[type[Op], Callable[..., list[Launch]]]
