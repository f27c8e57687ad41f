"""Gives each activation a buffer, and hands a buffer on once nothing will read it again."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvpass.kernels.plan import Instruction, Slot
from kvpass.kernels.program import Columns


class Buffer(NamedTuple):
    width: int
    on_wanted: bool  # it has a row for each wanted row, not for each token


def assign_buffers(
    instructions: Sequence[Instruction], result: Slot
) -> tuple[dict[Slot, Columns], dict[int, Buffer]]:
    """Where each fp32 activation lies, and the buffers. A buffer takes its first owner's slot number."""
    owner: dict[Slot, Slot] = {}
    last_read: dict[Slot, int] = {}
    for index, instruction in enumerate(instructions):
        last_read |= {owner[slot]: index for slot in instruction.inputs if slot in owner}
        if instruction.width:
            is_view = instruction.op == "narrow"
            owner[instruction.out] = owner[instruction.kwargs["x"]] if is_view else instruction.out
    last_read[owner[result]] = len(instructions)

    places: dict[Slot, Columns] = {}
    buffers: dict[int, Buffer] = {}
    free: defaultdict[Buffer, list[int]] = defaultdict(list)
    for index, instruction in enumerate(instructions):
        if instruction.width and instruction.op == "narrow":
            whole = places[instruction.kwargs["x"]]
            places[instruction.out] = Columns(
                whole.slot, whole.offset + instruction.kwargs["start"], instruction.width
            )
        elif instruction.width:
            buffer = Buffer(instruction.width, instruction.on_wanted)
            slot = free[buffer].pop() if free[buffer] else instruction.out.index
            buffers[slot] = buffer
            places[instruction.out] = Columns(slot, 0, instruction.width)
        # Only after the output is placed, so that no instruction writes what it reads.
        for read in dict.fromkeys(owner[slot] for slot in instruction.inputs if slot in owner):
            if last_read[read] == index:
                free[buffers[places[read].slot]].append(places[read].slot)
    return places, buffers
