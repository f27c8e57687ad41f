"""The function that a mixture's experts are captured with. Their router is recorded like any other code."""

import functools
from typing import Any

import torch
from torch import Tensor

from kvpass.compiler.capture.recorder import Recorder
from kvpass.errors import Unsupported
from kvpass.kernels.ops import ExpertLinear, Mix
from kvpass.upstream.transformers_private import after_expert_matrices, between_expert_matrices, expert_stacks


def record_experts(
    recorder: Recorder,
    module: Any,
    hidden_states: Tensor,  # [tokens, width]
    top_k_index: Tensor,  # [tokens, choices], as are the weights
    top_k_weights: Tensor,
) -> Tensor:
    if len(stacks := expert_stacks(module)) != 2:
        raise Unsupported("its experts are not two stacks of matrices")
    first, second = stacks
    product = functools.partial(_product, recorder, module, top_k_index.float())
    middle = between_expert_matrices(module, product(first, hidden_states))
    results = after_expert_matrices(module, product(second, middle.flatten(1)), top_k_index)
    mixed = recorder.call_opaque(Mix(x=results.flatten(1), shares=top_k_weights))
    return mixed.to(hidden_states.dtype)


def _product(recorder: Recorder, module: Any, chosen: Tensor, name: str, x: Tensor) -> Tensor:
    stack = getattr(module, name)
    op = ExpertLinear(
        x=x,
        weights=[stack.mT if module.is_transposed else stack],
        chosen=chosen,
        experts=len(stack),
        bias=getattr(module, f"{name}_bias").flatten() if module.has_bias else None,
        round_inputs=stack.dtype != torch.float32,
    )
    return recorder.call_opaque(op).unflatten(1, (chosen.shape[1], -1))  # [tokens, choices, outputs]
