from typing import Any

from kvpass.kernels import ops
from kvpass.kernels.cpu.extension import native
from kvpass.kernels.cpu.instructions.table import kernel, operand
from kvpass.kernels.ops.rowwise import ACTIVATIONS


def _norm(op: ops.Norm, out: Any) -> Any:
    return native.Norm(out, *map(operand, (op.x, op.weight, op.bias)), op.size, op.eps, op.centred)


def _arithmetic(op: ops.Arithmetic, out: Any) -> Any:
    return native.Arithmetic(out, operand(op.x), operand(op.y), native.Operation[op.operation])


def _term(function: str, *arguments: Any) -> Any:
    if function in ("read", "number"):
        return getattr(native.Term, function)(*arguments)
    if function in ACTIVATIONS:
        return native.Term.activate(native.Activation[function], *arguments)
    return native.Term(native.Function[function], *arguments)


def _pointwise(op: ops.Pointwise, out: Any) -> Any:
    return native.Pointwise(out, list(map(operand, op.sources)), [_term(*term) for term in op.terms])


kernel(ops.Mix, lambda op, y: native.Mix(y, operand(op.x), operand(op.shares)))
kernel(ops.Softmax, lambda op, y: native.Softmax(y, operand(op.x), op.size))
kernel(ops.SumRuns, lambda op, y: native.SumRuns(y, operand(op.x), op.size))
kernel(ops.TopPlaces, lambda op, y: native.TopPlaces(y, operand(op.x), op.size))
kernel(ops.Take, lambda op, y: native.Take(y, operand(op.x), operand(op.places), op.size))
kernel(ops.LookUp, lambda op, y: native.LookUp(y, operand(op.table), operand(op.places)))
kernel(ops.Norm, _norm)
kernel(ops.Activate, lambda op, y: native.Activate(y, operand(op.x), native.Activation[op.activation]))
kernel(ops.Arithmetic, _arithmetic)
kernel(ops.Pointwise, _pointwise)
kernel(ops.Gather, lambda op, y: native.Gather(y, list(map(operand, op.sources)), op.columns))
kernel(ops.SelectRows, lambda op, y: native.SelectRows(y, operand(op.x)))
