import math
from typing import Any

from kvpass.kernels import ops
from kvpass.kernels.cpu.extension import native
from kvpass.kernels.cpu.instructions.table import KERNELS, kernel, operand
from kvpass.kernels.ops.dense_attention import AppendRow, DenseAttend, WriteRow
from kvpass.kernels.program import Columns


def _layer(op: ops.PagedOp) -> Any:
    pools = op.keys, op.values, op.sealed
    keys, values, sealed = (operand(p and Columns(p.var, 0, math.prod(p.block_shape))) for p in pools)
    sizes = *op.keys.block_shape[:2], op.values.block_shape[2]
    return native.LayerKV(keys, values, *sizes, sealed, op.bits, op.group)


def _rotary(op: ops.RotaryOp) -> Any:
    return native.Rotary(operand(op.cos), operand(op.sin), list(op.first), list(op.second))


def _attend(op: ops.Attend, out: Any) -> Any:
    operands = operand(op.q), _rotary(op), _layer(op), operand(op.bias)
    heads = op.q.width // op.keys.block_shape[1]
    scoring = op.window, op.scale, op.softcap, op.round_inputs, op.chunked
    return native.Attend(out, *operands, heads, *scoring, *map(operand, (op.slopes, op.sinks, op.value_q)))


kernel(ops.StoreKV, lambda op, _: native.StoreKV(operand(op.k), operand(op.v), _rotary(op), _layer(op)))
kernel(ops.SealKV, lambda op, _: native.SealKV(_layer(op)))
kernel(ops.Attend, _attend)
kernel(AppendRow, lambda op, y: native.WriteRow(y, operand(op.x), operand(None), operand(op.past)))
kernel(WriteRow, lambda op, _: native.WriteRow(*map(operand, (op.cache, op.x, op.place, None))))
kernel(
    DenseAttend,
    lambda op, y: native.DenseAttend(y, *map(operand, (op.q, op.k, op.v, op.bias)), op.kv_heads, op.scale),
)
kernel(ops.HeadLinear, lambda op, out: KERNELS[ops.ExpertLinear](op, out))
