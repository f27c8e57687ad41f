"""The tensor that stands in a model for a matrix, or a stack of experts, that is packed or left in a file.

torch's ops see its values, unpacked on demand.
"""

import dataclasses
import threading
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from kvpass.errors import KVPassError
from kvpass.kernels.cpu.variants import native_backends
from kvpass.kernels.packed import Format, PackedMatrix, row_runs
from kvpass.kernels.single_ops import native_ops
from kvpass.upstream.torch_private import OpOverload
from kvpass.weights.file_matrix import FileMatrix
from kvpass.weights.joined_rows import JoinedRows
from kvpass.weights.read_only import ReadOnlyTensor, contents_of, refuse_write, unpacked

aten = torch.ops.aten
_thread_local = threading.local()
# A matrix of floats is stored so where the model's dtype is another, and it would grow or be rounded.
Stored = PackedMatrix | Tensor | FileMatrix | JoinedRows


class PackedTensor(ReadOnlyTensor):
    stored: Stored
    transposed: bool
    experts: int  # if not 0, it is a stack of so many matrices, whose rows are stored one after another

    def __new__(
        cls,
        stored: Stored,
        dtype: torch.dtype,
        transposed: bool = False,
        device: torch.device | None = None,
        experts: int = 0,
    ) -> "PackedTensor":
        """`device` is where it is used, if it lies in a file or on another device."""
        rows, columns = stored.shape[0] // (experts or 1), stored.shape[1]
        shape, strides = ([columns, rows], [1, columns]) if transposed else ([rows, columns], [columns, 1])
        if experts:
            shape, strides = [experts, *shape], [rows * columns, *strides]
        is_in_file = isinstance(stored, FileMatrix | JoinedRows)
        device = device or (torch.device("cpu") if is_in_file else stored.data.device)
        tensor = cls.wrapper(shape, strides, dtype, device)
        tensor.stored, tensor.transposed, tensor.experts = stored, transposed, experts
        return tensor

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, other: Tensor) -> None:
        """torch would take over only the other's shape and dtype."""
        if not isinstance(other, PackedTensor):
            refuse_write()
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.stored, self.transposed, self.experts = other.stored, other.transposed, other.experts

    @property
    def contents(self) -> Tensor:
        """On the meta device if they lie in a file."""
        return self.stored if isinstance(self.stored, Tensor) else self.stored.data

    def holding(self, stored: Stored) -> "PackedTensor":
        return PackedTensor(stored, self.dtype, self.transposed, self.device, self.experts)

    def arranged(self, rows: Tensor) -> Tensor:
        """A view in its shape, of values that lie as the stored ones do."""
        matrices = rows.unflatten(0, (self.experts, -1)) if self.experts else rows
        return matrices.mT if self.transposed else matrices

    def dequantize(self) -> Tensor:
        dense = torch.empty(self.stored.shape, dtype=self.dtype, device=self.device)
        for run, rows in self._runs():
            dense[run] = rows
        return self.arranged(dense).contiguous()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"PackedTensor({list(self.shape)}, {self.dtype}, {format_of(self) or self.contents.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        stored = loaded(self.stored)
        copy = _with_contents(stored, stored.data.to(self.device, copy=True))
        return _rebuilt, (copy, self.dtype, self.transposed, self.is_parameter, None, self.experts)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # The contents never change, so copies share them.
        return _rebuilt(
            self.stored, self.dtype, self.transposed, self.is_parameter, self.device, self.experts
        )

    @property
    def is_parameter(self) -> bool:
        return isinstance(self, torch.nn.Parameter)

    # With these two, `model.to` swaps the whole object and not only its dtype and device.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [], None

    @staticmethod
    def __tensor_unflatten__(*_: Any) -> Tensor:
        raise KVPassError("torch.compile cannot trace packed weights. Call kvpass.restore(model) first.")

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in _PACKED_OPS and (result := _PACKED_OPS[op](*args, **kwargs)) is not None:
            return result
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _rows(self, indices: Tensor, out: Tensor) -> Tensor:
        """Writes these rows of the stored matrix to `out`, which is fp32."""
        stored = self.stored
        if isinstance(stored, JoinedRows):
            return out.copy_(stored[indices])
        if isinstance(stored, FileMatrix):
            stored, places = stored.load_rows(indices.tolist())
            stored, indices = moved(stored, self.device), indices.new_tensor(places)
        indices = indices.to(stored.data.device)
        if isinstance(stored, Tensor):
            return out.copy_(stored[indices])
        if not (self.is_cpu and native_backends()):
            return out.copy_(stored.unpack(indices))
        native_ops().unpack(stored, indices.tolist(), out)
        return out

    def _runs(self) -> Iterator[tuple[slice, Tensor]]:
        """The stored matrix in fp32, a few rows at a time. Each run overwrites the last."""
        columns = self.stored.shape[1]
        for run in row_runs(*self.stored.shape):
            out = _scratch((run.stop - run.start) * columns, self.device).view(-1, columns)
            rows = narrowed(self.stored, run.start, len(out))
            rows = moved(rows.load(), self.device) if isinstance(rows, FileMatrix) else rows
            if isinstance(rows, Tensor):
                yield run, out.copy_(rows)
            else:
                part = PackedTensor(rows, self.dtype, device=self.device)
                yield run, part._rows(torch.arange(len(out), device=self.device), out)


def narrowed(matrix: Stored, start: int, rows: int) -> Stored:
    return matrix[start : start + rows] if isinstance(matrix, Tensor) else matrix.narrowed(start, rows)


def loaded(matrix: Stored) -> PackedMatrix | Tensor:
    return matrix.load() if isinstance(matrix, FileMatrix | JoinedRows) else matrix


def moved(matrix: PackedMatrix | Tensor, device: torch.device) -> PackedMatrix | Tensor:
    return matrix.to(device) if isinstance(matrix, Tensor) else _with_contents(matrix, matrix.data.to(device))


def _with_contents(matrix: PackedMatrix | Tensor, contents: Tensor) -> PackedMatrix | Tensor:
    return contents if isinstance(matrix, Tensor) else dataclasses.replace(matrix, data=contents)


def format_of(tensor: Tensor) -> Format | None:
    """None unless the tensor is quantised."""
    stored = tensor.stored if isinstance(tensor, PackedTensor) else None
    form = stored.form if isinstance(stored, FileMatrix) else getattr(stored, "format", None)
    return form if isinstance(form, Format) else None


def file_matrix_of(value: Any) -> FileMatrix | None:
    stored = value.stored if isinstance(value, PackedTensor) else None
    return stored if isinstance(stored, FileMatrix) else None


def place_of(tensor: Tensor) -> object:
    """The same for tensors that share their storage."""
    if (matrix := file_matrix_of(tensor)) is not None:
        return matrix.file, matrix.start
    return contents_of(tensor).untyped_storage().data_ptr()


def _scratch(size: int, device: torch.device) -> Tensor:
    """One a thread. Made afresh between a model's small tensors, these fragment the heap by gigabytes."""
    kept = getattr(_thread_local, "scratch", None)
    if kept is None or len(kept) < size or kept.device != device:
        with torch.inference_mode(False):
            kept = _thread_local.scratch = torch.empty(size, dtype=torch.float32, device=device)
    return kept[:size]


def _rebuilt(
    stored: Stored,
    dtype: torch.dtype,
    transposed: bool,
    is_parameter: bool,
    device: torch.device | None = None,
    experts: int = 0,
) -> Tensor:
    tensor = PackedTensor(stored, dtype, transposed, device, experts)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


# Each of these returns None for a case that it leaves to unpacking.


def _same(x: PackedTensor) -> Tensor:
    return x.holding(x.stored)


def _permute(x: PackedTensor, order: Any = (1, 0)) -> Tensor | None:
    *first, rows, columns = (dim % x.dim() for dim in order)
    if any(first):
        return None
    return PackedTensor(x.stored, x.dtype, x.transposed != (rows > columns), x.device, x.experts)


def _transpose(x: PackedTensor, first: int, second: int) -> Tensor | None:
    order = list(range(x.dim()))
    order[first], order[second] = order[second], order[first]
    return _permute(x, order)


def _view(x: PackedTensor, shape: list[int]) -> Tensor | None:
    """Of a stack, as the rows of all its experts."""
    is_flat = x.experts and not x.transposed and tuple(shape) == tuple(x.stored.shape)
    return PackedTensor(x.stored, x.dtype, False, x.device) if is_flat else None


def _select(x: PackedTensor, dim: int, index: int) -> Tensor | None:
    if not x.experts or dim % 3:
        return None
    rows = len(x.stored) // x.experts
    expert = narrowed(x.stored, range(x.experts)[index] * rows, rows)
    return PackedTensor(expert, x.dtype, x.transposed, x.device)


def _to_copy(x: PackedTensor, dtype: Any = None, device: Any = None, **_: Any) -> Tensor | None:
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        return None
    device = torch.empty(0, device=device or x.device).device  # with its index
    stored = x.stored if dtype in (None, x.dtype, torch.float32) else _rounded(x.stored, dtype)
    stored = stored if isinstance(stored, FileMatrix | JoinedRows) else moved(stored, device)
    return PackedTensor(stored, dtype or x.dtype, x.transposed, device, x.experts)


def _rounded(stored: Stored, dtype: torch.dtype) -> Stored:
    """A quantised matrix keeps its exact values."""
    if isinstance(stored, FileMatrix):
        return stored.rounded_to(dtype)
    return stored.to(dtype) if isinstance(stored, Tensor) else stored


def _slice(x: PackedTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor | None:
    rows = range(x.shape[dim])[start:end:step]
    if x.experts or dim % 2 != x.transposed or step != 1 or not rows:
        return None
    return x.holding(narrowed(x.stored, rows.start, len(rows)))


def _equal(x: Tensor, y: Tensor) -> bool:
    """A few rows at a time. transformers asks this of tied tables that a checkpoint stores twice."""
    if x.shape != y.shape:
        return False
    if x.dim() == 3:
        return all(torch.equal(x[expert], y[expert]) for expert in range(len(x)))
    return all(torch.equal(unpacked(x[run]), unpacked(y[run])) for run in row_runs(*x.shape))


def _embedding(table: Tensor, indices: Tensor, *_: Any) -> Tensor | None:
    if not isinstance(table, PackedTensor) or table.transposed or not indices.numel():
        return None
    if not 0 <= int(indices.min()) <= int(indices.max()) < len(table):
        raise IndexError("index out of range in self")
    out = indices.new_empty(indices.numel(), table.shape[1], dtype=torch.float32)
    return table._rows(indices.flatten(), out).to(table.dtype).view(*indices.shape, -1)


def _index(x: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    rows = indices[0]
    is_simple = len(indices) == 1 and rows is not None and rows.dtype == torch.long and (rows >= 0).all()
    if rows is None or not is_simple:
        return None
    if x.dim() == 2:
        return _embedding(x, rows)
    chosen, places = rows.unique(return_inverse=True)
    return torch.stack([unpacked(x[expert]) for expert in chosen.tolist()])[places] if len(chosen) else None


def _addmm(bias: Tensor | None, x: Tensor, weight: Tensor, **factors: Any) -> Tensor | None:
    if not isinstance(weight, PackedTensor) or not weight.transposed or factors or x.dtype != weight.dtype:
        return None
    return product_by_runs(x, weight, bias)


def product_by_runs(x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
    """x @ weight, a transposed one, in at least fp32. The matrix is never whole in memory."""
    out, wide = x.new_empty(len(x), weight.shape[1]), x.to(torch.promote_types(x.dtype, torch.float32))
    for run, rows in weight._runs():
        product = wide @ rows.T.to(wide.dtype)
        out[:, run] = product if bias is None else product + bias.expand_as(out)[:, run]
    return out


def _bmm(x: Tensor, stack: Tensor) -> Tensor | None:
    return torch.stack([x[i] @ stack[i] for i in range(len(x))]) if len(x) == len(stack) else None


def grouped_mm(
    x: Tensor, stack: Tensor, offs: Tensor | None = None, *others: Any, **named: Any
) -> Tensor | None:
    """Each expert's tokens end at its entry in `offs`."""
    has_extras = any(value is not None for value in (*others, *named.values()))
    if offs is None or x.dim() != 2 or stack.dim() != 3 or has_extras:
        return None
    out = x.new_zeros(len(x), stack.shape[2])
    for expert, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
        if start < end:
            out[start:end] = x[start:end] @ stack[expert]
    return out


_PACKED_OPS: dict[OpOverload, Callable[..., Tensor | bool | None]] = {
    aten.detach.default: _same,
    aten.alias.default: _same,
    aten.t.default: _permute,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten._to_copy.default: _to_copy,
    aten.view.default: _view,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.equal.default: _equal,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
    aten.mm.default: lambda x, weight: _addmm(None, x, weight),
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten._grouped_mm.default: grouped_mm,
}
