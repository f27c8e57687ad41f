"""The parameters that a model multiplies by or looks rows up in, and swapping them for others."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kvpass.upstream.transformers_private import expert_stacks
from kvpass.weights.packed_tensor import PackedTensor, Stored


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
    adapters = {
        inner
        for module in model.modules()
        for name in getattr(module, "adapter_layer_names", ())
        for inner in getattr(module, name).modules()
    }
    found: dict[int, tuple[str, Matrix]] = {}
    for name, module in model.named_modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        multiplies = isinstance(module, nn.Linear | Conv1D) and module not in adapters
        if weight is not None and weight.dim() == 2 and (multiplies or module is embedding):
            matrix = Matrix(weight, isinstance(module, Conv1D), module is embedding or module is head)
            found.setdefault(id(weight), (f"{name}.weight", matrix))
        for own_name, stack in expert_stacks(module).items():
            found.setdefault(id(stack), (f"{name}.{own_name}", Matrix(stack, module.is_transposed, False)))
    return dict(found.values())


def swap_parameters(model: nn.Module, new: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    """Also wherever they are tied. Returns what would swap them back."""
    old = {name: model.get_parameter(name) for name in new}
    by_identity = {id(old[name]): parameter for name, parameter in new.items()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if id(parameter) in by_identity:
                setattr(module, name, by_identity[id(parameter)])
    return old
