"""What a plan computes, by the op set's own definitions and with no backend."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kvpass.compiler.self_check.original import Outputs, Text
from kvpass.kernels.interpreter import interpret
from kvpass.kernels.ops.attention import read_kv
from kvpass.kernels.ops.recurrent import Mixer
from kvpass.kernels.plan import Plan
from kvpass.kernels.step import CARRIED, NOWHERE, ZEROS, Step, Visit, blocks_for
from kvpass.runtime.overlay import NO_OVERLAY, Overlay, apply_patches
from kvpass.runtime.position_table import past_the_switch, run_table
from kvpass.weights.binding import constants_of


def run_plan(
    plan: Plan,
    tensors: Mapping[str, Tensor],
    device: torch.device,
    text: Text,
    wanted: Sequence[int],
    overlay: Overlay = NO_OVERLAY,
) -> Outputs:
    count, blocks = len(text.tokens), list(range(blocks_for(len(text.tokens))))
    values = constants_of(plan, tensors, device)
    if plan.last_position and text.positions[-1] >= (plan.stable_length or 0):
        values |= past_the_switch(plan, values, device)
    values[plan.token_ids], values[plan.positions] = torch.tensor(text, device=device)[..., None]
    visits = [
        Visit(row, CARRIED if row else ZEROS, 0 if row == count - 1 else NOWHERE) for row in range(count)
    ]
    step = Step(text.tokens, list(range(count)), [count], [blocks], list(wanted), [blocks], visits=[visits])
    overlay.add_to(step, 0, 0)
    step.horizons += step.positions[len(step.horizons) :]
    for mixer in plan.ops(Mixer):
        values[mixer.state] = torch.zeros(1, *mixer.shape, device=device)
    for part in (part for layer in plan.layers for part in (*layer.exact_parts, layer.sealed_part) if part):
        values[part.var] = torch.zeros(len(blocks), *part.shape, dtype=part.dtype, device=device)
    if table := plan.position_table:
        run_table(table, values, device, torch.arange(count, device=device)[:, None])
    last_reader = {var: instruction for instruction in plan.instructions() for var in instruction.inputs}
    activations = {instruction.out for instruction in plan.instructions()}
    for instruction in plan.instructions():
        # A table that reached as far as these positions would be large.
        if table and plan.reads_position_table(instruction.op):
            values[instruction.out] = values[table.rows][:count]
        else:
            values[plan.step] = step.for_layer(getattr(instruction.op, "window", 0))
            interpret([instruction], values, device)
        apply_patches(step, instruction, values[instruction.out])
        for var in activations.intersection(instruction.inputs):
            if last_reader[var] is instruction:
                del values[var]
    kv = [read_kv(values[layer.keys], values[layer.values], blocks, count) for layer in plan.layers]
    states = [mixer.in_cache_order(values[mixer.state][0]).flatten() for mixer in plan.ops(Mixer)]
    return Outputs(values[plan.logits], kv, states)
