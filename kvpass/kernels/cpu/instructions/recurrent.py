import math
from typing import Any

from kvpass.kernels.cpu.extension import native
from kvpass.kernels.cpu.instructions.table import kernel, operand
from kvpass.kernels.ops.recurrent import CausalConv, DeltaRule, Mixer, SelectiveScan, StoreRows
from kvpass.kernels.program import Columns


def _state(op: Mixer) -> Any:
    return native.LayerState(operand(Columns(op.state.var, 0, math.prod(op.state.block_shape))), *op.shape)


def _conv(op: CausalConv, out: Any) -> Any:
    operands = map(operand, (op.x, op.weight, op.bias))
    return native.CausalConv(out, *operands, _state(op), native.Activation[op.activation])


def _delta_rule(op: DeltaRule, out: Any) -> Any:
    return native.DeltaRule(out, *map(operand, (op.q, op.k, op.v, op.gate, op.beta)), _state(op))


def _scan(op: SelectiveScan, out: Any) -> Any:
    return native.SelectiveScan(out, *map(operand, (op.x, op.dt, op.a, op.b, op.c, op.skip)), _state(op))


kernel(CausalConv, _conv)
kernel(DeltaRule, _delta_rule)
kernel(SelectiveScan, _scan)
kernel(StoreRows, lambda op, _: native.StoreRows(list(map(operand, op.sources)), operand(op.log)))
