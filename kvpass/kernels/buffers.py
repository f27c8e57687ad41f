"""Gives each activation a buffer, and hands a buffer on once nothing will read it again."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kvpass.kernels.ops import Join, Narrow, Product
from kvpass.kernels.plan import Instruction, Var
from kvpass.kernels.program import Columns


class Buffer(NamedTuple):
    width: int
    on_wanted: bool  # it has a row for each wanted row, not for each token
    dtype: torch.dtype


class Layout(NamedTuple):
    places: dict[Var, Columns]
    buffers: dict[int, Buffer]


def assign_buffers(
    instructions: Sequence[Instruction], result: Var, dtypes: Mapping[Var, torch.dtype] | None = None
) -> Layout:
    """Where each activation lies, and the buffers. A buffer takes its first owner's var number.

    An activation is fp32 unless `dtypes` has it.
    """
    whole_of = {part: i for i in instructions if isinstance(i.op, Join) for part in i.op.sources}
    owner: dict[Var, Var] = {}
    last_read: dict[Var, int] = {}
    for index, instruction in enumerate(instructions):
        last_read |= {owner[var]: index for var in instruction.inputs if var in owner}
        if instruction.width:
            op, whole = instruction.op, whole_of.get(instruction.out, instruction)
            owner[instruction.out] = owner[op.x] if isinstance(op, Narrow) else whole.out
    last_read[owner[result]] = len(instructions)

    places: dict[Var, Columns] = {}
    buffers: dict[int, Buffer] = {}
    free: defaultdict[Buffer, list[int]] = defaultdict(list)
    filled: Counter[Var] = Counter()  # columns, of what is joined from parts
    for index, instruction in enumerate(instructions):
        if instruction.width and isinstance(op := instruction.op, Narrow):
            places[instruction.out] = Columns(places[op.x].var, places[op.x].offset + op.start, op.width)
        elif instruction.width:
            whole = whole_of.get(instruction.out, instruction)
            if whole.out not in places:
                buffer = Buffer(whole.width, whole.on_wanted, (dtypes or {}).get(whole.out, torch.float32))
                var = free[buffer].pop() if free[buffer] else whole.out.index
                buffers[var] = buffer
                places[whole.out] = Columns(var, 0, whole.width)
            if whole is not instruction:
                places[instruction.out] = Columns(places[whole.out].var, filled[whole.out], instruction.width)
                filled[whole.out] += instruction.width
        # Only after the output is placed, so that no instruction writes what it reads.
        for read in dict.fromkeys(owner[var] for var in instruction.inputs if var in owner):
            if last_read[read] == index:
                free[buffers[places[read].var]].append(places[read].var)
    return Layout(places, buffers)


def narrow_activations(
    instructions: Sequence[Instruction], weights: Mapping[Var, Any]
) -> dict[Var, torch.dtype]:
    """Those that every reader rounds to one 16-bit type anyway. Stored so, they give the same bits."""
    read_as: defaultdict[Var, set[torch.dtype]] = defaultdict(set)
    for instruction in instructions:
        op, inputs = instruction.op, instruction.inputs
        for var in inputs:
            if isinstance(op, Product) and op.round_inputs and var == op.x and inputs.count(var) == 1:
                # A packed matrix has no dtype, and may turn its inputs before it rounds them.
                read_as[var] |= {getattr(weights[matrix], "dtype", torch.float32) for matrix in op.weights}
            else:
                read_as[var].add(torch.float32)
    return {var: dtypes.pop() for var, dtypes in read_as.items() if len(dtypes) == 1}
