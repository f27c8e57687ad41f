"""Made-up work for an op, which takes its kernels through all their paths and touches none of its memory.

Matrices keep their strides and alignment, so Triton picks the very kernels that the op gets.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.ops.recurrent import Mixer, StoreRows
from kvpass.kernels.packed import round_up
from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.step import BLOCK_SIZE, NOWHERE, ZEROS, Step, Visit, blocks_for
from kvpass.kernels.triton.launch import tiles_of
from kvpass.kernels.triton.on_torch import map_activations
from kvpass.kernels.triton.step_layout import SPAN_BLOCKS

MAX_ROWS = 512  # no op gets other kernels for more
_BLOCKS = 11  # in a pool: enough for that many rows
_LEAST_VALUES = 64  # the error of fewer, as a share of their size, is a matter of luck
_LONGEST_WINDOW = 8192  # that a text passes
_SPAN = SPAN_BLOCKS * BLOCK_SIZE
# These are random, as a model's own can make any rounding look like a fault. The rest have a domain.
_RANDOM = {ops.Product: ("x", "residual"), ops.PagedOp: ("q", "k", "v", "value_q", "bias")}


class Case(NamedTuple):
    op: ops.Op
    out: Tensor | None
    step: Step


def cases_for(
    op: ops.Op,
    out: Tensor | None,
    rows: int,  # that its kernels compute
    filled: int,  # of the operands' rows, that hold real values
    device: torch.device,
) -> Iterator[Case]:
    generator = torch.Generator(device).manual_seed(0)
    for step in _steps(op, min(rows, MAX_ROWS), _LEAST_VALUES if out is None else out.shape[1]):
        count = len(step.token_ids)
        own = _with_pools(_with_activations(op, step, filled, generator), generator)
        yield Case(own, None if out is None else _like(out, count).fill_(torch.nan), step)


def _steps(op: ops.Op, rows: int, width: int) -> list[Step]:
    if isinstance(op, ops.Attend):
        far = 2 * _SPAN + 9 + (op.window if op.window <= _LONGEST_WINDOW else 0)
        # Two sequences, of which the first looks ahead as an image's tokens do.
        prompts = _texts(range(3, 12), range(_SPAN - 5, _SPAN + 2 * BLOCK_SIZE))
        prompts.horizons = [11] * 9 + prompts.positions[9:]
        return [_texts(range(far, far + 1)), _tree(2), _tree(far), prompts]
    if isinstance(op, ops.SealKV):
        return [_texts(range(BLOCK_SIZE - 1, 3 * BLOCK_SIZE))]
    step = _texts(range(BLOCK_SIZE - 2, BLOCK_SIZE - 2 + (6 if isinstance(op, Mixer | StoreRows) else rows)))
    if isinstance(op, Mixer | StoreRows):
        step.visits = [
            [Visit(0, ZEROS), Visit(1), Visit(2, store=0)],
            [Visit(3, 1), Visit(4, store=2), Visit(3, 1), Visit(5)],
        ]
        step.logs = [2, NOWHERE, 0, NOWHERE, NOWHERE, 1]
    elif isinstance(op, ops.Embedding):
        step.token_ids = step.table_rows = [(-1 - 7919 * row) % len(op.table) for row in range(rows)]
    step.wanted = list(reversed(range(len(step.token_ids))))
    return [step] * tiles_of(_LEAST_VALUES, rows * width)


def _texts(*parts: range) -> Step:
    positions = [position for part in parts for position in part]
    exact, sealed = (
        [[(first + 3 * index) % _BLOCKS for index in range(blocks_for(part.stop + 8))] for part in parts]
        for first in (1, 2)
    )
    return Step([0] * len(positions), positions, list(map(len, parts)), exact, [], sealed)


def _tree(root: int) -> Step:
    """A draft with two branches. It must stay in its root's block."""
    root -= max(0, root % BLOCK_SIZE + 8 - BLOCK_SIZE)
    step = _texts(range(root, root + 7))
    step.parents, step.positions = [-1, 0, 1, 0, 3, 1, 4], [root + depth for depth in (0, 1, 2, 1, 2, 2, 3)]
    return step


def _with_activations(op: ops.Op, step: Step, filled: int, generator: torch.Generator) -> ops.Op:
    count, random = (
        len(step.token_ids),
        [n for kind in _RANDOM if isinstance(op, kind) for n in _RANDOM[kind]],
    )

    def made_up(name: str, real: Tensor) -> Tensor:
        if name not in random:
            # One row for all tokens has a stride of 0, and so perhaps another kernel.
            is_one = len(real) == 1 and not isinstance(op, ops.PagedOp | Mixer | StoreRows)
            rows = 1 if is_one else max(2, count)
            values = real[torch.arange(rows, device=real.device) % min(filled, len(real))]
            values.masked_fill_(values.isnan(), 0)
            if name == "places":  # a stray one would stop the reference, and the device with it
                values.clamp_(0, (len(op.table) if isinstance(op, ops.LookUp) else vars(op)["size"]) - 1)
            return _like(real, rows).copy_(values)
        matrix = _like(real, count, max(step.last_read) + 8 if name == "bias" else None)
        spread = 1.0
        if isinstance(op, ops.Attend) and name != "bias":  # so that scores are a few apart
            spread = 2 / (op.scale or 1) / math.sqrt(op.keys.shape[2] + op.values.shape[3])
        return matrix.copy_(_random(matrix.shape, generator) * spread)

    return map_activations(op, made_up)


def _with_pools(op: ops.Op, generator: torch.Generator) -> ops.Op:
    def pool(real: Tensor, blocks: int = _BLOCKS) -> Tensor:
        values = _random((blocks, real[0].numel()), generator)
        return _like(real.flatten(1), blocks).copy_(values).view(blocks, *real.shape[1:])

    if isinstance(op, Mixer):
        return ops.changed(op, state=pool(op.state, 3))
    if isinstance(op, StoreRows):
        return ops.changed(op, log=pool(op.log, 3))
    if not isinstance(op, ops.PagedOp):
        return op
    keys, values, sealed = pool(op.keys), pool(op.values), None
    if op.sealed is not None:
        records = SealedFormat(op.bits, keys.shape[2], values.shape[3]).seal(keys.mT, values)
        sealed = _like(op.sealed.flatten(1), _BLOCKS).view(records.shape).copy_(records.flip(0))
    return ops.changed(op, keys=keys, values=values, sealed=sealed, group=0)


def _like(matrix: Tensor, rows: int, width: int | None = None) -> Tensor:
    width = width or matrix.shape[1]
    offset = matrix.data_ptr() % 16 // matrix.element_size()
    stride = 1 if matrix.stride(0) == width == 1 else round_up(width, 16) + matrix.stride(0) % 16
    return matrix.new_empty(offset + rows * stride)[offset:].view(rows, stride)[:, :width]


def _random(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device, dtype=torch.float32)
