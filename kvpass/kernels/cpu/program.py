"""Turns calls of the op set into the executor's instructions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from kvpass.kernels.cpu.extension import native
from kvpass.kernels.cpu.threads import team_for
from kvpass.kernels.packed import Format, PackedMatrix
from kvpass.kernels.program import Columns, Pool, Program, as_matrix
from kvpass.kernels.step import Step
from kvpass.system import forks


class CpuProgram(Program):
    """An executor being filled. Functions named after ops take those ops' arguments, and an `out`."""

    def __init__(self, variant: str) -> None:
        self.variant, self.device = variant, torch.device("cpu")
        self._executor = native.Executor(variant)
        forks.repair_in_child(self, lambda program: program._executor.abandon_run())

    def bind(self, slot: int, tensor: Tensor | PackedMatrix) -> None:
        if isinstance(tensor, PackedMatrix):
            packing = _packing(tensor.format, tensor.shape[1])
            # In short rows, as a row's length is limited.
            self._executor.bind_packed(slot, tensor.data.view(-1, 32), packing, tensor.first_row, len(tensor))
        else:
            # Given the tensor itself, the executor would ask for this the slow way.
            self._executor.bind(slot, to_dlpack(as_matrix(tensor)))

    def add(self, op: str, out: Columns | None, arguments: dict[str, Any], on_wanted: bool = False) -> None:
        results = {} if out is None else {"out": out}
        self._executor.append(_BUILDERS[op](**results, **arguments), on_wanted)
        self.length += 1

    def run(self, first: int, last: int, step: Step, timed: bool = False) -> list[float]:
        tokens = step.token_ids, step.positions, step.lengths
        checked = native.Step(
            *tokens, step.blocks, step.wanted, step.sealed_blocks, step.parents, step.table_rows
        )
        with team_for(len(step.token_ids)) as threads:
            return self._executor.run(first, last, checked, threads, timed)

    def clear(self) -> None:
        self._executor.clear()
        self.length = 0


def _operand(columns: Columns | None) -> Any:
    return native.Operand() if columns is None else native.Operand(*columns)


def _packing(form: Format, columns: int) -> Any:
    return native.Packing(columns, **vars(form) | {"offsets": native.Offsets[form.offsets]})


def _embedding(out: Columns, table: Columns, by_position: bool) -> Any:
    return native.Embedding(_operand(out), _operand(table), by_position)


def _linear(
    out: Columns,
    x: Columns,
    weights: Sequence[Columns],
    bias: Columns | None = None,
    activation: str = "identity",
    residual: Columns | None = None,
    round_inputs: bool = False,
    gated: bool = False,
) -> Any:
    operands = _operand(out), _operand(x), list(map(_operand, weights)), _operand(bias), _operand(residual)
    return native.Linear(*operands, native.Activation[activation], gated, round_inputs)


def _gated_linear(**arguments: Any) -> Any:
    return _linear(**arguments, gated=True)


def _expert_linear(chosen: Columns, experts: int, **arguments: Any) -> Any:
    return native.ExpertLinear(_linear(**arguments), _operand(chosen), experts)


def _mix(out: Columns, x: Columns, shares: Columns) -> Any:
    return native.Mix(*map(_operand, (out, x, shares)))


def _softmax(out: Columns, x: Columns, size: int) -> Any:
    return native.Softmax(_operand(out), _operand(x), size)


def _sum_runs(out: Columns, x: Columns, size: int) -> Any:
    return native.SumRuns(_operand(out), _operand(x), size)


def _top_places(out: Columns, x: Columns, size: int, count: int) -> Any:
    return native.TopPlaces(_operand(out), _operand(x), size)  # the count follows from the widths


def _take(out: Columns, x: Columns, places: Columns, size: int) -> Any:
    return native.Take(*map(_operand, (out, x, places)), size)


def _round_weights(out: Columns, codes: Columns, x: Columns, form: Format) -> Any:
    return native.RoundWeights(*map(_operand, (out, codes, x)), _packing(form, x.width))


def _norm(
    out: Columns,
    x: Columns,
    size: int,
    eps: float,
    centred: bool,
    weight: Columns | None = None,
    bias: Columns | None = None,
) -> Any:
    return native.Norm(*map(_operand, (out, x, weight, bias)), size, eps, centred)


def _activate(out: Columns, x: Columns, activation: str) -> Any:
    return native.Activate(_operand(out), _operand(x), native.Activation[activation])


def _arithmetic(out: Columns, x: Columns, y: Columns, operation: str) -> Any:
    return native.Arithmetic(*map(_operand, (out, x, y)), native.Operation[operation])


def _gather(out: Columns, sources: Sequence[Columns], columns: list[int]) -> Any:
    return native.Gather(_operand(out), list(map(_operand, sources)), columns)


def _select_rows(out: Columns, x: Columns) -> Any:
    return native.SelectRows(_operand(out), _operand(x))


def _rotary(
    cos: Columns | None = None,
    sin: Columns | None = None,
    first: Sequence[int] = (),
    second: Sequence[int] = (),
) -> Any:
    return native.Rotary(_operand(cos), _operand(sin), list(first), list(second))


def _blocks(pool: Pool | None) -> Any:
    return _operand(pool and Columns(pool.slot, 0, math.prod(pool.block_shape)))


def _layer(keys: Pool, values: Pool, group: int, sealed: Pool | None = None, bits: int = 0) -> Any:
    sizes = *keys.block_shape[:2], values.block_shape[2]
    return native.LayerKV(_blocks(keys), _blocks(values), *sizes, _blocks(sealed), bits, group)


def _store_kv(k: Columns, v: Columns, keys: Pool, values: Pool, group: int = 0, **rotation: Any) -> Any:
    return native.StoreKV(_operand(k), _operand(v), _rotary(**rotation), _layer(keys, values, group))


def _seal_kv(keys: Pool, values: Pool, sealed: Pool, bits: int, group: int = 0) -> Any:
    return native.SealKV(_layer(keys, values, group, sealed, bits))


def _attend(
    out: Columns,
    q: Columns,
    keys: Pool,
    values: Pool,
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
    bias: Columns | None = None,
    sealed: Pool | None = None,
    bits: int = 0,
    round_inputs: bool = False,
    group: int = 0,
    **rotation: Any,
) -> Any:
    operands = (
        _operand(out),
        _operand(q),
        _rotary(**rotation),
        _layer(keys, values, group, sealed, bits),
        _operand(bias),
    )
    return native.Attend(*operands, q.width // keys.block_shape[1], window, scale, softcap, round_inputs)


_BUILDERS: dict[str, Any] = {
    builder.__name__[1:]: builder
    for builder in (
        _embedding,
        _linear,
        _gated_linear,
        _expert_linear,
        _mix,
        _softmax,
        _sum_runs,
        _top_places,
        _take,
        _round_weights,
        _norm,
        _activate,
        _arithmetic,
        _gather,
        _select_rows,
        _store_kv,
        _seal_kv,
        _attend,
    )
}
