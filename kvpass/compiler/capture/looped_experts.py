"""Experts that a module loops over by itself, with the arguments of ExpertsInterface but no call of it.

A recording of one token and one expert shows their matrices, and the function between those.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from kvpass.compiler.capture.recorder import Recorder
from kvpass.compiler.capture.tape import Tape, Value, needed_for
from kvpass.errors import Unsupported
from kvpass.kernels.ops import ExpertLinear, Mix
from kvpass.passes.graph import Depends, aten
from kvpass.upstream.torch_private import TO_COPY, OpOverload
from kvpass.upstream.transformers_private import expert_stacks
from kvpass.weights.model_tensors import named_tensors

_ARGUMENTS = ["self", "hidden_states", "top_k_index", "top_k_weights"]
_EXPERT = 1
# What picks an expert's tokens, and puts its results in their rows.
_ROUTING: tuple[object, ...] = (aten.index.Tensor, aten.zeros_like.default, aten.index_add.default)
_ROUTING += (aten.view.default, aten.unsqueeze.default, TO_COPY)
_REFUSAL = "its experts are not stacks of matrices with an activation between them"


def record_looped_experts(replica: nn.Module, recorder: Recorder) -> None:
    kinds = {kind for kind in set(map(type, replica.modules())) if _parameters_of(kind) == _ARGUMENTS}
    for module in replica.modules():
        if type(module) in kinds and not expert_stacks(module):
            module.forward = functools.partial(_forward, recorder, module, module.forward)


def _parameters_of(kind: type[nn.Module]) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)


class _OneToken(Recorder):
    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Its choice is a constant, and so is the list of its expert's tokens.
        is_search = op is aten.nonzero.default
        return op(*args) if is_search else super().__torch_dispatch__(op, types, args, kwargs)


def _forward(
    recorder: Recorder,
    module: nn.Module,
    own: Callable[..., Tensor],
    hidden_states: Tensor,  # [..., width]
    top_k_index: Tensor,  # [tokens, choices], as are the weights
    top_k_weights: Tensor,
) -> Tensor:
    with recorder.paused():
        tape = _one_token(module, own, hidden_states, top_k_weights)
    *firsts, last = _products(tape)
    chosen = top_k_index.float()

    def product(value: Value, x: Tensor) -> Tensor:
        stack = _stack(value.args[1])
        given: Any = {"experts": len(stack), "round_inputs": stack.dtype != torch.float32}
        return recorder.call_opaque(ExpertLinear(x=x, weights=[stack], chosen=chosen, **given))

    results = {value: product(value, hidden_states.flatten(0, -2)) for value in firsts}
    for value in sorted(needed_for([last.args[0]], given=firsts) - {*firsts}, key=lambda value: value.index):
        if torch.Tag.pointwise not in getattr(value.target, "tags", ()):
            raise Unsupported(_REFUSAL)
        args = map_aggregate(value.args, lambda leaf: results[leaf] if isinstance(leaf, Value) else leaf)
        results[value] = value.target(*args, **value.kwargs)
    mixed = recorder.call_opaque(Mix(x=product(last, results[last.args[0]]), shares=top_k_weights))
    return mixed.view(hidden_states.shape)


def _one_token(module: nn.Module, own: Callable[..., Tensor], states: Tensor, shares: Tensor) -> Tape:
    x, share = states.new_ones(*[1] * (states.dim() - 1), states.shape[-1]), shares.new_ones(1, 1)
    choice, recorder = torch.full([1, 1], _EXPERT, device=x.device), _OneToken(named_tensors(module))
    recorder.add_input("x", x, Depends.TOKENS)
    recorder.add_input("share", share, Depends.TOKENS)
    with recorder.recording():
        result = own(x, choice, share)
    return recorder.finish(result)


def _products(tape: Tape) -> list[Value]:
    """Those of the token, and then that of their function. Nothing else may act on it but its share."""
    needed = needed_for([tape.result])
    products = [value for value in tape.values if value in needed and value.target is aten.mm.default]
    if len(products) < 2:
        raise Unsupported(_REFUSAL)
    around = needed_for([tape.result, *(value.args[0] for value in products[:-1])], given=products[-1:])
    of_token = (value for value in tape.values if value in around and value.depends == Depends.TOKENS)
    others = [value.target for value in of_token if value.role is None and value.target not in _ROUTING]
    if others != [aten.mm.default, aten.mul.Tensor]:
        raise Unsupported(_REFUSAL)
    return products


def _stack(matrix: Value) -> Tensor:  # [experts, outputs, inputs]
    """Of which a product's [inputs, outputs] is the one expert's."""
    is_turned = matrix.target is aten.permute.default and list(matrix.args[1]) == [1, 0]
    picked = matrix.args[0] if is_turned else matrix
    if picked.target is not aten.select.int or tuple(picked.args[1:]) != (0, _EXPERT):
        raise Unsupported(_REFUSAL)
    whole = picked.args[0]
    weight = whole.args[0] if whole.target is aten.view.default else whole
    if weight.role is None or weight.depends != Depends.WEIGHTS:
        raise Unsupported(_REFUSAL)
    stack = weight.like.view(whole.like.shape)
    return stack if is_turned else stack.mT
