"""The parts of a model that its forward pass can read."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from kvpass.torch_private import compiled_methods
from kvpass.transformers_private import GENERATION_STATE

_MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


def named_tensors(model: nn.Module, remove_duplicate: bool = True) -> dict[str, Tensor]:
    """Parameters, buffers (those that `state_dict` omits too) and plain tensor attributes."""
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=remove_duplicate))
    tensors |= model.named_buffers(remove_duplicate=remove_duplicate)
    for prefix, module in model.named_modules():
        attributes = vars(module).items()
        tensors |= {f"{prefix}.{name}": value for name, value in attributes if isinstance(value, Tensor)}
    return tensors


def module_settings(module: nn.Module) -> dict[str, Any]:
    """A module's plain attributes, such as its eps, its config and whether it is training."""
    left_out = {*_MODULE_BOOKKEEPING, *GENERATION_STATE, *compiled_methods(module)}
    return {name: value for name, value in vars(module).items() if name not in left_out}


def configs_of(model: nn.Module) -> list[PreTrainedConfig]:
    values = (value for module in model.modules() for value in vars(module).values())
    return list({id(value): value for value in values if isinstance(value, PreTrainedConfig)}.values())


def sharing_tensors(model: PreTrainedModel) -> PreTrainedModel:
    """An unoptimized, uncompiled copy of the modules and configs, with the very same tensors."""
    state = GENERATION_STATE.intersection(vars(model)) - {"generation_config"}
    left_out = {id(value): None for name in state if not isinstance(value := vars(model)[name], int)}
    shared = {id(tensor): tensor for tensor in named_tensors(model).values()}
    twin = copy.deepcopy(model, {**shared, **left_out})
    for name in state:
        delattr(twin, name)
    for module, copied in zip(model.modules(), twin.modules(), strict=True):
        for name in compiled_methods(module):
            vars(copied).pop(name, None)
    return twin
