"""Turns ops into the executor's instructions."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from kvpass.kernels import ops
from kvpass.kernels.cpu import threads
from kvpass.kernels.cpu.extension import native
from kvpass.kernels.packed import Format, PackedMatrix
from kvpass.kernels.plan import Kind
from kvpass.kernels.program import Columns, Program, RoundWeights, as_matrix
from kvpass.kernels.step import Step
from kvpass.system import forks

_KERNELS: dict[type[ops.Op], Callable[..., Any]] = {}


class CpuProgram(Program):
    kernels = _KERNELS

    def __init__(self, variant: str) -> None:
        self.variant, self.device = variant, torch.device("cpu")
        self._executor = native.Executor(variant)
        forks.repair_in_child(self, lambda program: program._executor.abandon_run())

    def bind(self, var: int, tensor: Tensor | PackedMatrix) -> None:
        if isinstance(tensor, PackedMatrix):
            packing = _packing(tensor.format, tensor.shape[1])
            # In short rows, as a row's length is limited.
            self._executor.bind_packed(var, tensor.data.view(-1, 32), packing, tensor.first_row, len(tensor))
        else:
            # Given the tensor itself, the executor would ask for this the slow way.
            self._executor.bind(var, to_dlpack(as_matrix(tensor)))

    def add(self, op: ops.Op, out: Columns | None, on_wanted: bool = False) -> None:
        self._executor.append(_KERNELS[type(op)](op, _operand(out)), on_wanted)
        self.length += 1

    def run(self, first: int, last: int, step: Step, timed: bool = False) -> list[float]:
        tokens = step.token_ids, step.positions, step.lengths, step.blocks, step.wanted
        checked = native.Step(*tokens, step.sealed_blocks, step.parents, step.table_rows)
        seconds = self._executor.run(first, last, checked, threads.team.resize(len(step.token_ids)), timed)
        threads.team.ran_at = time.monotonic()
        return seconds

    def clear(self) -> None:
        self._executor.clear()
        self.length = 0


def _operand(columns: Columns | None) -> Any:
    return native.Operand() if columns is None else native.Operand(*columns)


def _packing(form: Format, columns: int) -> Any:
    return native.Packing(columns, **vars(form) | {"offsets": native.Offsets[form.offsets]})


def _linear(op: ops.Product, out: Any) -> Any:
    residual = op.residual if isinstance(op, ops.Linear) else None
    operands = _operand(op.x), list(map(_operand, op.weights)), _operand(op.bias), _operand(residual)
    return native.Linear(out, *operands, native.Activation[op.activation], op.gated, op.round_inputs)


def _layer(op: ops.PagedOp) -> Any:
    pools = op.keys, op.values, op.sealed
    keys, values, sealed = (_operand(p and Columns(p.var, 0, math.prod(p.block_shape))) for p in pools)
    sizes = *op.keys.block_shape[:2], op.values.block_shape[2]
    return native.LayerKV(keys, values, *sizes, sealed, op.bits, op.group)


def _rotary(op: ops.RotaryOp) -> Any:
    return native.Rotary(_operand(op.cos), _operand(op.sin), list(op.first), list(op.second))


def _attend(op: ops.Attend, out: Any) -> Any:
    operands = _operand(op.q), _rotary(op), _layer(op), _operand(op.bias)
    heads = op.q.width // op.keys.block_shape[1]
    return native.Attend(out, *operands, heads, op.window, op.scale, op.softcap, op.round_inputs)


def _norm(op: ops.Norm, out: Any) -> Any:
    return native.Norm(out, *map(_operand, (op.x, op.weight, op.bias)), op.size, op.eps, op.centred)


def _arithmetic(op: ops.Arithmetic, out: Any) -> Any:
    return native.Arithmetic(out, _operand(op.x), _operand(op.y), native.Operation[op.operation])


def _round_weights(op: RoundWeights, out: Any) -> Any:
    return native.RoundWeights(out, _operand(op.codes), _operand(op.x), _packing(op.form, op.x.width))


def _kernel(kind: type[Kind], build: Callable[[Kind, Any], Any]) -> None:
    """`build` makes the executor's instruction from an op and the operand for its result."""
    _KERNELS[kind] = build


_kernel(ops.Embedding, lambda op, y: native.Embedding(y, _operand(op.table), op.indices == "table_rows"))
_kernel(ops.Linear, _linear)
_kernel(ops.GatedLinear, _linear)
_kernel(ops.ExpertLinear, lambda op, y: native.ExpertLinear(_linear(op, y), _operand(op.chosen), op.experts))
_kernel(ops.Mix, lambda op, y: native.Mix(y, _operand(op.x), _operand(op.shares)))
_kernel(ops.Softmax, lambda op, y: native.Softmax(y, _operand(op.x), op.size))
_kernel(ops.SumRuns, lambda op, y: native.SumRuns(y, _operand(op.x), op.size))
_kernel(ops.TopPlaces, lambda op, y: native.TopPlaces(y, _operand(op.x), op.size))
_kernel(ops.Take, lambda op, y: native.Take(y, _operand(op.x), _operand(op.places), op.size))
_kernel(ops.Norm, _norm)
_kernel(ops.Activate, lambda op, y: native.Activate(y, _operand(op.x), native.Activation[op.activation]))
_kernel(ops.Arithmetic, _arithmetic)
_kernel(ops.Gather, lambda op, y: native.Gather(y, list(map(_operand, op.sources)), op.columns))
_kernel(ops.SelectRows, lambda op, y: native.SelectRows(y, _operand(op.x)))
_kernel(ops.StoreKV, lambda op, _: native.StoreKV(_operand(op.k), _operand(op.v), _rotary(op), _layer(op)))
_kernel(ops.SealKV, lambda op, _: native.SealKV(_layer(op)))
_kernel(ops.Attend, _attend)
_kernel(RoundWeights, _round_weights)
