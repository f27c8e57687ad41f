"""How a budget is shared out. Plain integers throughout."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvpass.errors import KVPassError
from kvpass.runtime.policy import STEP_TOKENS
from kvpass.system.sizes import format_size

MIN_BUFFERS = 2
_MAX_STEP_TOKENS = 8192
# Longer steps take memory from resident weights, which every decoding step then has to read.
_SHARE_FOR_LONG_STEPS = 1 / 8
_GOLDEN = (math.sqrt(5) - 1) / 2


class MemoryPlan(NamedTuple):
    resident: set[int]  # stages
    buffers: int
    step_tokens: int


def plan_memory(
    budget: int, fixed: int, stages: Sequence[int], activations: Callable[[int], int]
) -> MemoryPlan:
    """`fixed` bytes cannot be streamed. `activations` gives the bytes of a step of so many tokens."""
    buffer = max(stages)
    spare = budget - fixed - MIN_BUFFERS * buffer
    tokens = STEP_TOKENS
    while tokens < _MAX_STEP_TOKENS and activations(2 * tokens) <= min(spare, _SHARE_FOR_LONG_STEPS * budget):
        tokens *= 2
    # In a small model they outweigh the weights, and must not push all of those out.
    spare -= min(activations(tokens), budget // 4)
    # A third buffer keeps the disk busy while resident stages compute, and so pays only if there are some.
    buffers = MIN_BUFFERS + (spare >= 3 * buffer)
    spare -= (buffers - MIN_BUFFERS) * buffer
    resident = set()
    # In this order, any number of them lie evenly among the streamed ones.
    for stage in sorted(range(len(stages)), key=lambda stage: (stage + 1) * _GOLDEN % 1):
        if stages[stage] <= spare:
            resident.add(stage)
            spare -= stages[stage]
    return MemoryPlan(resident, buffers, tokens)


def too_small(budget: int, least: int) -> KVPassError:
    unit = 1024 ** min(3, (least.bit_length() - 1) // 10)
    # Rounded up to the digits that are shown, so that the figure itself works.
    digit = unit * 10 ** (len(str(least // unit)) - 4)
    shown = format_size(math.ceil(least / digit) * digit).replace(" bytes", "").replace(" ", "")
    return KVPassError(
        f'weight_memory is too small: the least that works for this model is weight_memory="{shown}". '
        "That holds two layers, and the small weights that are never streamed. "
        f"Raise it from {format_size(budget)}."
    )
