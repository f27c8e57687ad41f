"""Where a matrix's inputs can be scaled for free, because what makes them can be scaled back.

It is read from the plan, so it needs no knowledge of the model's family.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.interpreter import interpret
from kvpass.kernels.plan import Instruction, Plan, Var
from kvpass.weights.matrices import Matrix


class Part(NamedTuple):
    """Some of a parameter's outputs: entries of a vector, or rows of a matrix."""

    name: str
    rows: slice
    offset: float = 0.0  # what the model adds to it before use, as Gemma's norms add 1


class Fold(NamedTuple):
    """Dividing a channel of the producers, and multiplying the consumers' columns for it, changes nothing."""

    producers: list[Part]
    consumers: list[str]
    channels: Tensor  # for each input of the consumers


def folds_of(plan: Plan, tensors: Mapping[str, Tensor], matrices: Mapping[str, Matrix]) -> list[Fold]:
    """`matrices` are those that may be changed."""
    tracer = _Tracer(plan, tensors, matrices)
    return [fold for instruction in plan.instructions() if (fold := tracer.fold_after(instruction))]


class _Tracer:
    def __init__(self, plan: Plan, tensors: Mapping[str, Tensor], matrices: Mapping[str, Matrix]) -> None:
        self._plan, self._tensors, self._matrices = plan, tensors, matrices
        self._names = {var: name for name, var in plan.weights.items()}
        self._made_by = {i.out: i for i in (*plan.constants, *plan.instructions())}
        self._read_by: defaultdict[Var, list[Instruction]] = defaultdict(list)
        for instruction in plan.instructions():
            for var in set(instruction.inputs):
                self._read_by[var].append(instruction)
        self._values: dict[Var, Any] = {var: tensors[name].detach() for var, name in self._names.items()}
        interpret(plan.constants, self._values, next(iter(tensors.values())).device)

    def fold_after(self, producer: Instruction) -> Fold | None:
        op, parts, channels = producer.op, None, torch.arange(producer.width)
        if isinstance(op, ops.Norm) and op.size == producer.width:
            parts = op.weight and [self._vector(var) for var in (op.weight, op.bias) if var]
        elif isinstance(op, ops.Linear) and (op.gated or op.activation == "relu"):
            parts = self._of_product(op, producer.width if op.gated else 0, producer.width)
        elif isinstance(op, ops.Attend):
            parts, channels = self._of_values(op, producer.width)
        consumers = list(self._consumers(producer.out))
        if not parts or not consumers or None in (*parts, *consumers):
            return None
        # A matrix may have been split, but all of it must read this value and nothing else.
        rows: Counter[str] = Counter()
        for name, span, _ in consumers:
            rows[name] += span.stop - span.start
        is_whole = all(count == len(self._matrices[name].rows) for name, count in rows.items())
        return Fold(parts, list(rows), channels) if is_whole else None

    def _consumers(self, value: Var) -> Iterator[Any]:
        """None for a use that is not a product with a matrix."""
        for user in self._read_by[value]:
            if isinstance(user.op, ops.SelectRows):
                yield from self._consumers(user.out)
            elif isinstance(user.op, ops.Linear) and user.op.residual != value:
                yield from map(self._matrix, user.op.weights)
            else:
                yield None

    def _of_product(self, product: ops.Linear, start: int, count: int) -> list[Any] | None:
        """What makes these columns of its weights' results, which lie side by side."""
        if product.residual:
            return None
        for var in product.weights:
            if start >= (size := len(self._values[var])):
                start -= size
            elif start + count <= size and (whole := self._matrix(var)):
                rows = slice(whole.rows.start + start, whole.rows.start + start + count)
                bias = whole.name.removesuffix("weight") + "bias"
                return [Part(name, rows) for name in (whole.name, bias) if name in self._tensors]
            else:
                break
        return None

    def _of_values(self, attend: ops.Attend, outputs: int) -> tuple[list[Any] | None, Tensor]:
        """Attention mixes values across tokens, and never across channels. Grouped heads share theirs."""
        (layer,) = (layer for layer in self._plan.layers if layer.values == attend.values)
        width = layer.kv_heads * layer.value_size
        heads = torch.arange(width).view(layer.kv_heads, -1).repeat_interleave(outputs // width, 0)
        store, *others = (user.op for user in self._read_by[layer.values] if user.op is not attend)
        if others or not isinstance(store, ops.StoreKV) or len(self._read_by[store.v]) > 1:
            return None, heads
        value, start = store.v, 0
        while isinstance(producer := self._made_by[value].op, ops.Narrow):
            value, start = producer.x, start + producer.start
        if type(producer) is not ops.Linear or producer.activation != "identity":
            return None, heads
        return self._of_product(producer, start, width), heads.flatten()

    def _parameter_behind(self, var: Var) -> str | None:
        """Of a constant that is made from one parameter alone, and is used once."""
        if len(self._read_by[var]) > 1:
            return None
        while var not in self._names and len(inputs := self._made_by[var].inputs) == 1:
            (var,) = inputs
        return self._names.get(var)

    def _matrix(self, var: Var) -> Part | None:
        if (name := self._parameter_behind(var)) is None or name not in self._matrices:
            return None
        whole, part = self._matrices[name].rows, self._values[var]
        is_view = part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
        if not is_view or part.stride() != whole.stride() or part.shape[1] != whole.shape[1]:
            return None
        start = (part.storage_offset() - whole.storage_offset()) // whole.stride(0)
        return Part(name, slice(start, start + len(part)))

    def _vector(self, var: Var) -> Part | None:
        if (name := self._parameter_behind(var)) is None or self._tensors[name].shape != self._values[
            var
        ].shape:
            return None
        stored, used = self._tensors[name].float(), self._values[var].float()
        offsets = (offset for offset in (0.0, 1.0) if torch.equal(stored + offset, used))
        return next((Part(name, slice(0, len(stored)), offset) for offset in offsets), None)
