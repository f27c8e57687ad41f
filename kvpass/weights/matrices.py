"""The parameters that a model multiplies by or looks rows up in, and swapping them for others."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kvpass.upstream.transformers_private import expert_stacks
from kvpass.weights.adapters import adapter_parts
from kvpass.weights.packed_tensor import PackedTensor, Stored

_GATE_RATIO = 8  # how many times smaller than the largest matrix of its layer


class Matrix(NamedTuple):
    """Or a stack of experts' matrices, whose rows then count as those of one."""

    weight: Tensor
    transposed: bool  # the parameter is [inputs, outputs]
    is_table: bool  # it has a row for each token: the embedding or the head

    @property
    def experts(self) -> int:
        return len(self.weight) if self.weight.dim() == 3 else 0

    @property
    def shape(self) -> tuple[int, int]:
        inputs = self.weight.shape[-2 if self.transposed else -1]
        return self.weight.numel() // inputs, inputs

    @property
    def rows(self) -> Tensor:  # [outputs, inputs]
        return self.rows_of(self.weight.detach())

    def rows_of(self, values: Tensor) -> Tensor:
        """Of values that lie as the weight does. A transposed stack is copied."""
        return (values.mT if self.transposed else values).flatten(0, -2)

    def stand_in(self, stored: Stored, device: torch.device) -> PackedTensor:
        return PackedTensor(stored, self.weight.dtype, self.transposed, device, self.experts)

    def holding(self, stored: Stored) -> nn.Parameter:
        tensor = PackedTensor(stored, self.weight.dtype, self.transposed, experts=self.experts)
        return nn.Parameter(tensor.to(self.weight.device), requires_grad=False)


def matrices_of(model: PreTrainedModel) -> dict[str, Matrix]:
    """By name, and a tied one once. Adapters are left out, so that they can still be trained."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    adapters = {inner for part in adapter_parts(model) for inner in part.modules()}
    found: dict[int, tuple[str, Matrix]] = {}
    for name, module in model.named_modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        multiplies = isinstance(module, nn.Linear | Conv1D) and module not in adapters
        if weight is not None and weight.dim() == 2 and (multiplies or module is embedding):
            matrix = Matrix(weight, isinstance(module, Conv1D), module is embedding or module is head)
            found.setdefault(id(weight), (f"{name}.weight", matrix))
        for own_name, stack in (expert_stacks(module) or _stacks_for_bmm(module)).items():
            matrix = Matrix(stack, getattr(module, "is_transposed", True), False)
            found.setdefault(id(stack), (f"{name}.{own_name}", matrix))
    return dict(found.values())


def _stacks_for_bmm(module: nn.Module) -> dict[str, Tensor]:
    """Experts that their module multiplies by itself, each as [inputs, outputs]."""
    stacks: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    if stacks.keys() != {"gate_up_proj", "down_proj"} or stacks["down_proj"].dim() != 3:
        return {}
    experts, inner, width = stacks["down_proj"].shape
    return stacks if stacks["gate_up_proj"].shape == (experts, width, 2 * inner) else {}


def gates_of(model: PreTrainedModel) -> set[int]:
    """The ids of the small matrices beside a convolution. They set gates, whose errors add up."""
    gates = set()
    for module in model.modules():
        if any(isinstance(child, nn.Conv1d) for child in module.children()):
            weights = [inner.weight for inner in module.modules() if isinstance(inner, nn.Linear)]
            largest = max((weight.numel() for weight in weights), default=0)
            gates |= {id(weight) for weight in weights if _GATE_RATIO * weight.numel() <= largest}
    return gates


def of_other_modalities(model: PreTrainedModel) -> set[int]:
    """The ids of the weights of a vision tower and the like. No text calibrates them."""
    if "image" not in model.input_modalities or (head := model.get_output_embeddings()) is None:
        return set()
    of_text = {
        id(weight)
        for part in (model.get_decoder(), head, model.get_input_embeddings())
        for weight in part.parameters()
    }
    return set(map(id, model.parameters())) - of_text


def swap_parameters(model: nn.Module, new: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    """Also wherever they are tied. Returns what would swap them back."""
    old = {name: model.get_parameter(name) for name in new}
    by_identity = {id(old[name]): parameter for name, parameter in new.items()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if id(parameter) in by_identity:
                setattr(module, name, by_identity[id(parameter)])
    return old
