"""Makes a plan keep its KV quantised. Stored plans are free of this, so one serves every `kv`."""

from dataclasses import replace
from itertools import count

from kvpass.kernels.ops import Attend, SealKV, changed
from kvpass.kernels.plan import Instruction, Plan, Var


def with_sealed_blocks(plan: Plan, bits: int) -> Plan:
    """attend(q, pool)  ->  seal_kv(pool, sealed); attend(q, pool, sealed)"""
    table = plan.position_table.program if plan.position_table else []
    programs = (*plan.constants, *table, *plan.instructions())
    taken = [*plan.weights.values(), *(var for i in programs for var in (i.out, *i.inputs))]
    fresh = map(Var, count(1 + max(var.index for var in taken)))
    layers = {layer.keys: replace(layer, sealed=next(fresh), bits=bits) for layer in plan.layers}

    unsealed = set(layers)

    def rewrite(instruction: Instruction) -> list[Instruction]:
        if not isinstance(op := instruction.op, Attend):
            return [instruction]
        sealed = layers[op.keys].sealed
        seal = SealKV(keys=op.keys, values=op.values, sealed=sealed, bits=bits, step=plan.step)
        attend = replace(instruction, op=changed(op, sealed=sealed, bits=bits))
        if op.keys not in unsealed:  # it reads an earlier layer's KV
            return [attend]
        unsealed.remove(op.keys)
        return [Instruction(seal, next(fresh)), attend]

    segments = [[new for instruction in segment for new in rewrite(instruction)] for segment in plan.segments]
    return replace(plan, segments=segments, layers=list(layers.values()))
