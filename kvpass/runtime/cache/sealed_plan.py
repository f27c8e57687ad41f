"""Makes a plan keep its KV quantised. Stored plans are free of this, so one serves every `kv`."""

from dataclasses import replace
from itertools import count

from kvpass.kernels.plan import Instruction, Plan, Slot


def with_sealed_blocks(plan: Plan, bits: int) -> Plan:
    """attend(q, pool)  ->  seal_kv(pool, sealed); attend(q, pool, sealed)"""
    table = plan.position_table.program if plan.position_table else []
    programs = (*plan.constants, *table, *plan.instructions())
    taken = [*plan.weights.values(), *(slot for i in programs for slot in (i.out, *i.inputs))]
    fresh = map(Slot, count(1 + max(slot.index for slot in taken)))
    layers = {layer.keys: replace(layer, sealed=next(fresh), bits=bits) for layer in plan.layers}

    def rewrite(instruction: Instruction) -> list[Instruction]:
        if instruction.op != "attend":
            return [instruction]
        layer = layers[instruction.kwargs["keys"]]
        pools = {"keys": layer.keys, "values": layer.values, "sealed": layer.sealed, "bits": bits}
        seal = Instruction("seal_kv", next(fresh), [], pools | {"step": plan.step})
        return [seal, replace(instruction, kwargs=instruction.kwargs | pools)]

    segments = [[new for instruction in segment for new in rewrite(instruction)] for segment in plan.segments]
    return replace(plan, segments=segments, layers=list(layers.values()))
