"""The parts of a model that PEFT has added. It imports none of PEFT."""

from collections.abc import Iterator

from torch import nn


def adapter_parts(model: nn.Module) -> Iterator[nn.Module]:
    """Each holds one part of a layer's adapters, such as LoRA's first matrices, under the adapters' names."""
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(part := getattr(module, name, None), nn.Module):
                yield part


def adapters_by_tensor(model: nn.Module) -> dict[int, str]:
    """By the id of each of their parameters."""
    named = (pair for part in adapter_parts(model) for pair in part.named_parameters())
    return {id(parameter): name.partition(".")[0] for name, parameter in named}
