"""What makes the executor's instruction from each kind of op."""

from collections.abc import Callable
from typing import Any

from kvpass.kernels.cpu.extension import native
from kvpass.kernels.ops import Op
from kvpass.kernels.plan import Kind
from kvpass.kernels.program import Columns

KERNELS: dict[type[Op], Callable[..., Any]] = {}


def kernel(kind: type[Kind], build: Callable[[Kind, Any], Any]) -> None:
    """`build` is given an op, and the operand for its result."""
    KERNELS[kind] = build


def operand(columns: Columns | None) -> Any:
    return native.Operand() if columns is None else native.Operand(*columns)
