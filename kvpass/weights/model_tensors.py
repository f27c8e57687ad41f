"""The parts of a model that its forward pass can read."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from kvpass.accelerate_private import NOTES, accelerate_wrappers
from kvpass.torch_private import compiled_methods
from kvpass.transformers_private import GENERATION_STATE
from kvpass.weights.dispatched import on_main_device

_MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


def named_tensors(model: nn.Module, remove_duplicate: bool = True) -> dict[str, Tensor]:
    """Parameters, buffers (those that `state_dict` omits too) and plain tensor attributes."""
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=remove_duplicate))
    tensors |= model.named_buffers(remove_duplicate=remove_duplicate)
    for prefix, module in model.named_modules():
        attributes = vars(module).items()
        tensors |= {f"{prefix}.{name}": value for name, value in attributes if isinstance(value, Tensor)}
    return tensors


def wrappers_of(module: nn.Module) -> list[str]:
    """The attributes that change how or where its forward pass runs, but not what that computes."""
    return [*compiled_methods(module), *accelerate_wrappers(module)]


def module_settings(module: nn.Module) -> dict[str, Any]:
    """A module's plain attributes, such as its eps, its config and whether it is training."""
    left_out = {*_MODULE_BOOKKEEPING, *GENERATION_STATE, *NOTES, *wrappers_of(module)}
    return {name: value for name, value in vars(module).items() if name not in left_out}


def configs_of(model: nn.Module) -> list[PreTrainedConfig]:
    values = (value for module in model.modules() for value in vars(module).values())
    return list({id(value): value for value in values if isinstance(value, PreTrainedConfig)}.values())


def sharing_tensors(model: PreTrainedModel) -> PreTrainedModel:
    """An unoptimized, unwrapped copy of the modules and configs, with the very same tensors.

    If the model is dispatched, the copy has stand-ins for those that are not on its main device.
    """
    state = GENERATION_STATE.intersection(vars(model)) - {"generation_config"}
    wrappers = [vars(module)[name] for module in model.modules() for name in wrappers_of(module)]
    unwanted = [*(vars(model)[name] for name in state), *wrappers]
    left_out = {id(value): None for value in unwanted if not isinstance(value, int)}
    tensors = named_tensors(model)
    shared = {id(tensor): tensor for tensor in tensors.values()} | on_main_device(model, tensors)
    twin = copy.deepcopy(model, {**shared, **left_out})
    for name in state:
        delattr(twin, name)
    for module, copied in zip(model.modules(), twin.modules(), strict=True):
        for name in wrappers_of(module):
            vars(copied).pop(name, None)
    return twin
