"""Gives a plan's constant variables their tensors, in the form that a backend reads."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kvpass.kernels.interpreter import interpret, widen
from kvpass.kernels.ops import Embedding, LookUp, Product
from kvpass.kernels.plan import Plan, Var
from kvpass.system.sizes import free_memory
from kvpass.weights.packed_tensor import PackedTensor, Stored
from kvpass.weights.read_only import UnpackedView, contents_of, unpacked

_ROWS_AT_ONCE = 1024
_copies: WeakValueDictionary[object, Tensor] = WeakValueDictionary()


@dataclass(frozen=True)
class BoundWeights:
    for_steps: dict[Var, Stored]
    for_position_table: dict[Var, Tensor]  # on the CPU
    nbytes: int  # of the weights as a step reads them
    saved: dict[Var, int]  # by a smaller copy


def constants_of(plan: Plan, tensors: Mapping[str, Tensor], device: torch.device) -> dict[Var, Any]:
    constants: dict[Var, Any] = {var: tensors[name].detach() for name, var in plan.weights.items()}
    interpret(plan.constants, constants, device)
    return {var: unpacked(c) if isinstance(c, UnpackedView) else c for var, c in constants.items()}


def bind_weights(
    plan: Plan,
    tensors: Mapping[str, Tensor],
    device: torch.device,
    native: bool,
    constants: Mapping[Var, Any] | None = None,  # if they are not those that the tensors give
    only: Set[Var] | None = None,  # and the others of their linears. `nbytes` then counts no other's copy.
) -> BoundWeights:
    """Matrices stay where they are, unless the native kernels need or gain from a copy."""
    constants = constants or constants_of(plan, tensors, device)

    groups = [op.weights for op in plan.ops(Product)]
    tables = {op.table for op in plan.ops(Embedding)} | {op.table for op in plan.ops(LookUp)}
    matrices = tables.union(*groups)
    read = {var for instruction in plan.instructions() for var in instruction.inputs if var in constants}
    if only is not None:
        read &= _with_their_groups(only, groups)
        groups = [group for group in groups if group[0] in read]
    bound = {
        var: constants[var] if var in matrices else unpacked(widen(constants[var])).contiguous()
        for var in read
    }

    saved = {}
    if native:
        saved = _halve_losslessly(bound, groups, device)
        bound |= {var: _by_rows(bound[var]) for var in matrices & read}
    else:
        bound |= {var: _plain(bound[var]) for var in matrices & read}

    program = plan.position_table.program if plan.position_table else []
    for_table = {var: constants[var].cpu() for i in program for var in i.inputs if var in constants}
    parameters = (tensors[name] for name in plan.weights)
    nbytes = sum(contents_of(t).nbytes for t in parameters if isinstance(t, torch.nn.Parameter))
    return BoundWeights(bound, for_table, nbytes - sum(saved.values()), saved)


def _with_their_groups(chosen: Set[Var], groups: list[list[Var]]) -> set[Var]:
    """The weights of one linear must share a dtype."""
    found = set(chosen)
    while mixed := [group for group in groups if found.intersection(group) and not found.issuperset(group)]:
        found.update(*mixed)
    return found


def _plain(matrix: Tensor) -> Tensor:
    """Without its wrapper if that changes nothing, as torch multiplies by a plain tensor faster."""
    is_wrapped = isinstance(matrix, PackedTensor) and isinstance(matrix.stored, Tensor)
    if not is_wrapped or contents_of(matrix).dtype != matrix.dtype:
        return matrix
    return matrix.arranged(contents_of(matrix))  # type: ignore[attr-defined]


def _by_rows(matrix: Tensor) -> Stored:
    """The kernels read along rows, and an expert's after another's. GPT-2's matrices have to be turned."""
    if isinstance(matrix, PackedTensor) and not matrix.transposed:
        return matrix.stored
    matrix = unpacked(matrix).flatten(0, -2)
    return matrix if matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1] else matrix.contiguous()


def _halve_losslessly(
    bound: dict[Var, Tensor], groups: list[list[Var]], device: torch.device
) -> dict[Var, int]:
    """Swaps fp32 matrices that hold only bf16 values for bf16 copies, and returns the bytes saved.

    Most fp32 models were saved as bf16. The kernels give the same bits from either form, and a step
    reads half as much. The copies are made only if they leave at least as much memory free again.
    """
    wide = [group for group in groups if all(_is_plain_fp32(bound[var]) for var in group)]
    if sum(bound[var].nbytes for group in wide for var in group) > free_memory(device):
        return {}
    inexact = {var for group in wide for var in group if not _is_exactly_bf16(bound[var])}
    exact = {var for group in wide for var in group} - _with_their_groups(inexact, wide)
    bound |= {var: _halved(bound[var]) for var in exact}
    return {var: bound[var].nbytes for var in exact}


def _halved(matrix: Tensor) -> Tensor:
    """The decoders of a model's adapters share one copy."""
    copy = matrix.to(torch.bfloat16, memory_format=torch.contiguous_format)
    earlier = _copies.get(key := (matrix.device, matrix.data_ptr()))
    if earlier is None or not torch.equal(earlier.view(torch.int16), copy.view(torch.int16)):
        _copies[key] = earlier = copy
    return earlier


def _is_plain_fp32(matrix: Tensor) -> bool:
    return matrix.dtype == torch.float32 and not isinstance(matrix, PackedTensor)


def _is_exactly_bf16(matrix: Tensor) -> bool:
    runs = matrix.split(_ROWS_AT_ONCE if matrix.dim() == 2 else 1)
    return not any((rows.view(torch.int32) & 0xFFFF).count_nonzero() for rows in runs)
