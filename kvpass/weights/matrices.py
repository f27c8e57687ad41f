"""The parameters that a model multiplies by or looks rows up in, and swapping them for others."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kvpass.weights.packed_tensor import PackedTensor, Stored


class Matrix(NamedTuple):
    weight: Tensor
    transposed: bool  # the parameter is [inputs, outputs]
    is_table: bool  # it has a row for each token: the embedding or the head

    @property
    def rows(self) -> Tensor:  # [outputs, inputs]
        return self.weight.detach().T if self.transposed else self.weight.detach()

    def holding(self, stored: Stored) -> nn.Parameter:
        tensor = PackedTensor(stored, self.weight.dtype, self.transposed).to(self.weight.device)
        return nn.Parameter(tensor, requires_grad=False)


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
