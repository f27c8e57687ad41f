from functools import lru_cache
from typing import Any

from kvpass.kernels import ops
from kvpass.kernels.cpu.extension import native
from kvpass.kernels.cpu.instructions.table import kernel, operand
from kvpass.kernels.packed import Format
from kvpass.kernels.program import RoundWeights


@lru_cache(maxsize=256)
def packing(form: Format, columns: int) -> Any:
    fields = {name: value for name, value in vars(form).items() if name != "grid"}  # the matrix has a copy
    fields |= {"offsets": native.Offsets[form.offsets], "index_bits": form.index_bits}
    return native.Packing(columns, **fields)


def _linear(op: ops.Product, out: Any) -> Any:
    residual = op.residual if isinstance(op, ops.Linear) else None
    operands = operand(op.x), list(map(operand, op.weights)), operand(op.bias), operand(residual)
    return native.Linear(out, *operands, native.Activation[op.activation], op.gated, op.round_inputs)


kernel(ops.Embedding, lambda op, y: native.Embedding(y, operand(op.table), op.indices == "table_rows"))
kernel(ops.Linear, _linear)
kernel(ops.GatedLinear, _linear)
kernel(ops.ExpertLinear, lambda op, y: native.ExpertLinear(_linear(op, y), operand(op.chosen), op.experts))
kernel(RoundWeights, lambda op, y: native.RoundWeights(y, operand(op.matrix), operand(op.x), op.is_quick))
