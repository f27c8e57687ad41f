"""An op's torch reference on a kernel's own operands. It is the oracle of a trial, and the fallback."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.interpreter import widen
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.step import Step

# The arguments that have no row for each token. `bias` has one only in attention.
_CONSTANTS = {"weights", "weight", "bias", "table", "slopes", "sinks", "a", "skip"}
_POOLS = {"keys", "values", "sealed", "state", "log"}
_WEIGHTS_AT_ONCE = 1 << 23

Matrix = Tensor | PackedMatrix


def map_activations(op: ops.Op, function: Callable[[str, Tensor], Tensor]) -> ops.Op:
    """The same op, with function(argument's name, matrix) for each that has a row a token, or one for all."""
    changes: dict[str, Any] = {}
    for name, value in vars(op).items():
        if name not in _CONSTANTS | _POOLS or (name == "bias" and isinstance(op, ops.Attend)):
            if isinstance(value, Tensor):
                changes[name] = function(name, value)
            elif name == "sources":
                changes[name] = [function(name, source) for source in value]
    return ops.changed(op, **changes)


def run_on_torch(op: ops.Op, out: Tensor | None, step: Step, rows: int, is_exact: bool = False) -> None:
    """Writes the first `rows` of `out`, and the op's pools. If `is_exact`, products are in fp32."""
    read = len(step.token_ids) if isinstance(op, ops.SelectRows) else rows
    op = map_activations(op, lambda _, matrix: widen(matrix[:read]))
    op = ops.changed(op, step=step) if hasattr(op, "step") else op
    if isinstance(op, ops.Attend):
        op = ops.changed(op, on_wanted=False)  # the step has only those rows already
    if isinstance(op, ops.Product) and (is_exact or not all(isinstance(w, Tensor) for w in op.weights)):
        is_stack = isinstance(op, ops.ExpertLinear)
        op = ops.changed(op, weights=_in_parts(op) if not is_stack else [_Stack(op)], round_inputs=False)
    elif isinstance(op, ops.ExpertLinear):
        op = ops.changed(op, weights=[op.weights[0].unflatten(0, (op.experts, -1))])
    if isinstance(op, ops.Embedding):
        result = _rows_of(op.table, getattr(step, op.indices) or step.positions)
    else:
        result = op.reference()
    if out is not None:
        out[:rows].copy_(result)


def _rows_of(matrix: Matrix, rows: list[int] | range) -> Tensor:
    indices = torch.tensor(rows, device=matrix.data.device)
    return matrix.unpack(indices) if isinstance(matrix, PackedMatrix) else matrix[indices]


def _in_parts(op: ops.Product) -> Any:
    """A whole matrix in fp32 could take gigabytes."""

    def parts(matrix: Matrix) -> Iterator[Tensor]:
        rows = max(1, _WEIGHTS_AT_ONCE // matrix.shape[1])
        return (_rows_of(matrix, range(len(matrix))[at : at + rows]) for at in range(0, len(matrix), rows))

    return (part for matrix in op.weights for part in parts(matrix))


class _Stack:
    """[experts, outputs, inputs], of which one expert is read at a time."""

    def __init__(self, op: Any) -> None:
        [self._matrix] = op.weights
        self.shape = op.experts, len(self._matrix) // op.experts, self._matrix.shape[1]

    def __getitem__(self, expert: int) -> Tensor:
        return _rows_of(self._matrix, range(expert * self.shape[1], (expert + 1) * self.shape[1]))
