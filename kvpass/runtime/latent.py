"""Expands a latent into heads, for a model whose own transformers cache holds those."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from kvpass.kernels.ops import Attend, HeadLinear
from kvpass.kernels.plan import Plan, Var
from kvpass.weights.binding import constants_of


def expand_latent(
    plan: Plan,
    tensors: Mapping[str, Tensor],
    attend: Attend,
    shared: Tensor,  # [1, length, size]: the key columns that all heads have
    latent: Tensor,  # [1, length, size]
) -> tuple[Tensor, Tensor]:
    """Keys, with the shared columns last, and values, each as [heads, length, size]."""
    # The products that absorbed the two matrices stand on either side of the attention.
    found = [i.op for i in plan.instructions() if i.op is attend or isinstance(i.op, HeadLinear)]
    at = next(index for index, op in enumerate(found) if op is attend)
    stacks = [found[at + side].weights[0] for side in (-1, 1)]  # type: ignore[union-attr]
    # Made again, as a backend holds them in a form of its own, and a rank only its share.
    constants = constants_of(_only_for(stacks, plan), tensors, latent.device)
    of_keys, of_values = (constants[stack].to(latent.device).float() for stack in stacks)
    keys, values = ((latent.float() @ stack).to(latent.dtype) for stack in (of_keys, of_values.mT))
    return torch.cat([keys, shared.expand(len(keys), -1, -1)], -1), values


def _only_for(results: list[Var], plan: Plan) -> Plan:
    """Without the constants that these do not need."""
    needed = set(results)
    for instruction in reversed(plan.constants):
        if instruction.out in needed:
            needed.update(instruction.inputs)
    weights = {name: var for name, var in plan.weights.items() if var in needed}
    return dataclasses.replace(
        plan, weights=weights, constants=[i for i in plan.constants if i.out in needed]
    )
