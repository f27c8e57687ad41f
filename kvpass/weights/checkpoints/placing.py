"""Finds which of the model's tensors each of a checkpoint's is, and stacks experts without reading them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpass.errors import KVPassError
from kvpass.upstream.transformers_conversions import Conversions, Destination
from kvpass.weights.checkpoints.checkpoint import MISMATCH, Checkpoint, Quantised, wrap_errors
from kvpass.weights.checkpoints.joining import joined
from kvpass.weights.joined_rows import JoinedRows
from kvpass.weights.matrices import matrices_of

# They serve only to round activations and KV, to fewer bits than kvpass does.
_OF_ACTIVATIONS = (
    *("activation_scale", "input_scale", "input_scale_ub", "input_global_scale", "input_zero_point"),
    *("output_scale", ".k_scale", ".v_scale", ".q_scale", ".kv_scale"),
)


class Placed(NamedTuple):
    value: Tensor | Quantised | JoinedRows
    name: str  # in the model
    transposed: bool | None = None  # None unless the model multiplies by it
    experts: int = 0
    is_converted: bool = False  # transformers has yet to give it the model's shape

    @property
    def shape(self) -> tuple[int, ...]:
        """As a parameter."""
        if isinstance(self.value, Tensor):
            return tuple(self.value.shape)
        rows, columns = self.value.shape
        matrix = (rows // (self.experts or 1), columns)[:: -1 if self.transposed else 1]
        return (self.experts, *matrix) if self.experts else matrix


def placed(checkpoint: Checkpoint, conversions: Conversions, joins_floats: bool) -> dict[str, Placed]:
    """By the names that transformers is to be given. Without `joins_floats`, it stacks those of floats."""
    expected, is_transposed = checkpoint.skeleton.state_dict(), _matrix_names(checkpoint.skeleton)
    destinations = conversions.destinations(checkpoint.tensors)
    found: dict[str, Placed] = {}
    members: defaultdict[str, dict[str, Destination]] = defaultdict(dict)
    for name, value in checkpoint.tensors.items():
        to = destinations[name]
        if to.name not in expected and not to.is_converted:
            to = _in_stack(to.name, checkpoint.skeleton, expected) or to
        if to.name not in expected:
            if not (name.endswith(_OF_ACTIVATIONS) or _is_idle_bias(name, checkpoint)):
                # Only its name matters, as with a vision tower's.
                found[name] = Placed(value if isinstance(value, Tensor) else torch.empty(0), to.name)
        elif to.part is not None:
            members[to.name][name] = to
        elif to.is_converted:
            found[name] = Placed(value, to.name, is_converted=True)
        else:
            whole = _whole(value, to.name, expected[to.name], is_transposed.get(to.name), joins_floats)
            found[name if to == destinations[name] else to.name] = whole
    for own, names in members.items():
        parts = {name: checkpoint.tensors[name] for name in _by_expert(checkpoint, names, len(expected[own]))}
        is_plain = all(isinstance(parts[name], Tensor) and to.is_converted for name, to in names.items())
        if is_plain and not (joins_floats and is_transposed.get(own) is False):
            found |= {name: Placed(part, own, is_converted=True) for name, part in parts.items()}
        else:
            stack = _stack(checkpoint, own, parts, len(expected[own]))
            found[own] = Placed(stack, own, is_transposed.get(own, False), len(expected[own]))
    return found


def transposed_among(names: Iterable[str], skeleton: PreTrainedModel) -> set[str]:
    """Those of a checkpoint's tensors that the model has as [inputs, outputs]."""
    if not any((is_transposed := _matrix_names(skeleton)).values()):
        return set()
    destinations = Conversions(skeleton).destinations(names)
    return {name for name, to in destinations.items() if is_transposed.get(to.name)}


def _in_stack(name: str, skeleton: PreTrainedModel, expected: dict[str, Tensor]) -> Destination | None:
    """Quantisers take stacks for linear layers, or cut them into such, whatever the original files had."""
    if (stack := name.removesuffix(".weight")) in expected and expected[stack].dim() == 3:
        return Destination(stack)
    if not (found := re.fullmatch(r"(.+)\.\d+\.(gate|up|down)_proj\.weight", name)):
        return None
    if (stack := f"{found[1]}.{found[2]}_proj") in expected:
        return Destination(stack, part=0)
    is_there = (stack := f"{found[1]}.gate_up_proj") in expected
    if is_there and getattr(skeleton.get_submodule(found[1]), "is_concatenated", True):
        return Destination(stack, part=int(found[2] == "up"), parts=2)
    return None


def _is_idle_bias(name: str, checkpoint: Checkpoint) -> bool:
    """AutoGPTQ gives each matrix a bias, which is zeros if the model has none."""
    bias, weight = checkpoint.tensors[name], checkpoint.tensors.get(name.removesuffix("bias") + "weight")
    return isinstance(weight, Quantised) and isinstance(bias, Tensor) and not bias.any()


def _whole(
    value: Tensor | Quantised | JoinedRows,
    name: str,
    like: Tensor,
    transposed: bool | None,
    joins_floats: bool,
) -> Placed:
    if isinstance(value, Quantised):
        return Placed(value, name, transposed, value.experts)
    if isinstance(value, JoinedRows):
        return Placed(value, name, bool(transposed), len(like))
    if value.dim() == 3 and value.shape == like.shape and transposed is not None and joins_floats:
        return Placed(JoinedRows((value.mT if transposed else value).unbind()), name, transposed, len(value))
    return Placed(value, name, transposed if value.dim() == 2 else None)


def _by_expert(checkpoint: Checkpoint, names: dict[str, Destination], experts: int) -> list[str]:
    """transformers would stack whatever it finds, in the order of the names."""
    places = {(_last_number(name), to.part): name for name, to in names.items()}
    name, to = next(iter(names.items()))
    if len(names) != experts * to.parts or len(places) < len(names) or max(places)[0] >= experts:
        raise KVPassError(
            f"{checkpoint.name} has {len(names)} tensors such as {name!r}, but the config needs "
            f"{to.parts} for each of the experts 0 to {experts - 1}. {MISMATCH}"
        )
    return [places[place] for place in sorted(places)]


def _last_number(name: str) -> int:
    return next((int(word) for word in reversed(name.split(".")) if word.isdecimal()), 0)


def _stack(checkpoint: Checkpoint, name: str, parts: dict[str, Any], experts: int) -> Quantised | JoinedRows:
    (first, model), values = next(iter(parts.items())), list(parts.values())
    for other, part in parts.items():
        if len(part.shape) != 2 or not all(part.shape) or tuple(part.shape) != tuple(model.shape):
            raise KVPassError(
                f"In {checkpoint.name}, the tensor {other!r} has the shape {list(part.shape)}, "
                f"but {first!r} has {list(model.shape)}. {MISMATCH}"
            )
        if isinstance(part, Quantised) != isinstance(model, Quantised):
            raise KVPassError(
                f"In {checkpoint.name}, only one of {first!r} and {other!r} is quantised, but kvpass keeps a "
                "layer's experts in one format. Choose another version of the model."
            )
    if not isinstance(model, Quantised):
        return JoinedRows(values)
    with wrap_errors(
        f"In {checkpoint.name}, {name!r} is not supported", "Choose another version of the model."
    ):
        return joined(values, experts)


def _matrix_names(skeleton: PreTrainedModel) -> dict[str, bool]:
    """Every name of each matrix, a tied one's too, and whether it is transposed."""
    transposed = {id(matrix.weight): matrix.transposed for matrix in matrices_of(skeleton).values()}
    named = skeleton.named_parameters(remove_duplicate=False)
    return {name: transposed[id(parameter)] for name, parameter in named if id(parameter) in transposed}
