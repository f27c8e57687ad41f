"""Padded rows, for a model that numbers tokens by their columns, so that the pads count."""

import torch
from torch import Tensor

from kvpass.errors import Unsupported
from kvpass.kernels.input_column import InputColumn
from kvpass.kernels.plan import Plan, PositionTable
from kvpass.runtime.cache.prefix import Salt, refined
from kvpass.runtime.decoder import Decoder

_CAUSE = "the prompts are padded, and the model counts the pads when it numbers tokens"
_REMEDY = "Give it prompts of one length, or use generate_batch."


def has_holes(kept: Tensor) -> bool:  # [rows, length]
    return bool((kept[:, :-1] & ~kept[:, 1:]).any())


def shifts_for(decoder: Decoder, kept: Tensor, growth: int) -> list[int]:
    """How far each row of the mask moves its tokens in the position table. Raises if no shift will do."""
    plan, table, (rows, length) = decoder.plan, decoder.plan.position_table, kept.shape
    if kept.all():
        return [0] * rows
    if plan.ops(InputColumn):  # outside the table
        raise Unsupported(_CAUSE, remedy=_REMEDY)
    if not table or not any(isinstance(own.op, InputColumn) for own in table.program):
        return [0] * rows
    if plan.last_position:
        raise Unsupported(_CAUSE, remedy=_REMEDY)
    if length + growth > (end := decoder.positions.end):
        cause = f"the padded texts may pass the model's {end} positions, of which pads take some"
        raise Unsupported(cause, remedy="Lower max_new_tokens, or shorten the prompts.")
    if _reads_only_columns(plan, table) and not has_holes(kept):
        return (~kept).sum(1).tolist()
    # Some count columns only in steps of thousands, so that a few pads change nothing.
    for row in kept.unique(dim=0).cpu():
        columns = torch.cat([row.nonzero().flatten(), torch.arange(length, length + growth)])
        if not decoder.positions.are_same_in(columns):
            raise Unsupported(_CAUSE, remedy=_REMEDY)
    return [0] * rows


def salt_after(shift: int, salt: Salt) -> Salt:
    """A shifted row has other KV than its tokens alone."""
    return refined(salt, f"after {shift} pads".encode()) if shift else salt


def _reads_only_columns(plan: Plan, table: PositionTable) -> bool:
    """Whether nothing else follows from the positions."""
    derived = {plan.positions}
    for instruction in table.program:
        if not isinstance(instruction.op, InputColumn) and not derived.isdisjoint(instruction.inputs):
            derived.add(instruction.out)
    readers = (instruction.op for instruction in plan.instructions() if plan.positions in instruction.inputs)
    return table.rows not in derived and all(map(plan.reads_position_table, readers))
