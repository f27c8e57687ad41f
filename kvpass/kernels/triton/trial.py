"""Runs an op's kernels and its reference on made-up work, before the kernels are trusted with real work."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.ops.recurrent import Mixer, StoreRows
from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.triton.launch import Context, Launch, Workspace
from kvpass.kernels.triton.on_torch import run_on_torch
from kvpass.kernels.triton.step_layout import Sections, lay_out
from kvpass.kernels.triton.table import KERNELS
from kvpass.kernels.triton.target import Target
from kvpass.kernels.triton.trial_cases import Case

# The errors allowed, as a share of the results' size. torch's fp32 products may be TF32's.
_TOLERANCE, _TOLERANCE_IF_ROUNDED = 2**-9, 2**-6
# Where two steps round a channel about equally well, either may be chosen.
_MORE_SEALING_ERROR = 1.02


def launches_of(case: Case, target: Target, device: torch.device) -> list[Launch]:
    op, out, step = case
    groups = [0] * isinstance(op, ops.PagedOp)
    sealed_groups = [0] * (getattr(op, "sealed", None) is not None)
    shape, numbers = lay_out(step, False, groups, sealed_groups, isinstance(op, Mixer | StoreRows))
    sections = Sections.of(torch.tensor(numbers, dtype=torch.int32, device=device), shape)
    return KERNELS[type(op)](Context(shape.tokens, shape, sections, target, Workspace(device)), op, out)


def passes(cases: Iterable[Case], target: Target, device: torch.device) -> bool:
    results: list[tuple[Tensor, Tensor]] = []
    for case in cases:
        op, out, step = case
        name_of = {ops.StoreKV: ("keys", "values"), ops.SealKV: ("sealed",), StoreRows: ("log",)}
        pools = {
            name: getattr(op, name).clone()
            for name in name_of.get(type(op), ["state"] * hasattr(op, "state"))
        }
        expected = None if out is None else torch.empty_like(out, dtype=torch.float32)
        run_on_torch(ops.changed(op, **pools), expected, step, len(step.token_ids), is_exact=True)
        for launch in launches_of(case, target, device):
            launch.run(target)

        pairs = [(getattr(op, name), pool) for name, pool in pools.items()]
        if isinstance(op, ops.SealKV):
            return _seals_as_well(op, pools["sealed"], step.blocks[0][1:3], step.sealed_table(0)[1:3])
        if out is not None and expected is not None:
            pairs.append((out, expected))
        # Attention over a short text has larger results, which would hide the errors of a long one.
        if isinstance(op, ops.PagedOp | Mixer | StoreRows):
            if not all(_is_close(*pair, _tolerance(case)) for pair in pairs):
                return False
        else:
            results += pairs
    ours, theirs = ([pair[side] for pair in results] for side in (0, 1))
    return not results or _is_close(torch.cat(ours), torch.cat(theirs), _tolerance(case))


def _tolerance(case: Case) -> float:
    op, out, _ = case
    is_rounded = (
        (out is not None and out.dtype != torch.float32)
        or (isinstance(op, ops.PagedOp) and op.keys.dtype != torch.float32)
        or (isinstance(op, ops.Product) and (op.round_inputs or not all(map(torch.is_tensor, op.weights))))
    )
    return _TOLERANCE_IF_ROUNDED if is_rounded else _TOLERANCE


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """On the whole, and at the worst place."""
    is_finite = expected.isfinite()
    if not torch.equal(*(x.float().masked_fill(is_finite, 0).nan_to_num(1) for x in (actual, expected))):
        return False
    expected = expected.float().masked_fill(~is_finite, 0)
    largest = expected.abs().max().clamp(min=torch.finfo(torch.float32).tiny)
    errors = actual.float().masked_fill(~is_finite, 0).sub_(expected).div_(largest)
    is_near = errors.norm() <= tolerance * expected.div_(largest).norm()
    return bool(is_near & (errors.abs().max() <= 2 * tolerance))


def _seals_as_well(op: ops.SealKV, expected: Tensor, blocks: list[int], sealed: list[int]) -> bool:
    form = SealedFormat(op.bits, op.keys.shape[2], op.values.shape[3])
    others = [block for block in range(len(expected)) if block not in sealed]
    exact = op.keys[blocks].mT, op.values[blocks]
    ours, theirs = form.unseal(op.sealed[sealed]), form.unseal(expected[sealed])
    return torch.equal(op.sealed[others], expected[others]) and all(
        (own - x).norm() <= _MORE_SEALING_ERROR * (other - x).norm()
        for x, own, other in zip(exact, ours, theirs, strict=True)
    )
