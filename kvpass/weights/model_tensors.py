"""The parts of a model that its forward pass can read."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from kvpass.upstream.accelerate_private import BEFORE_MIXED_PRECISION, moving_wrappers, under_mixed_precision
from kvpass.upstream.torch_private import compiled_methods
from kvpass.upstream.transformers_private import GENERATION_STATE, MODULE_STATE, without_decorators
from kvpass.upstream.trl_private import under_fused_head
from kvpass.weights.dispatched import on_main_device

_COLLECTIONS = (OrderedDict, dict, set)
_PROTOCOL = ("__deepcopy__", "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__slots__")


def named_tensors(model: nn.Module, remove_duplicate: bool = True) -> dict[str, Tensor]:
    """Parameters, buffers (those that `state_dict` omits too) and plain tensor attributes."""
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=remove_duplicate))
    tensors |= model.named_buffers(remove_duplicate=remove_duplicate)
    for prefix, module in model.named_modules():
        attributes = (item for item in vars(module).items() if item[0] not in MODULE_STATE)
        tensors |= {f"{prefix}.{name}": value for name, value in attributes if isinstance(value, Tensor)}
    return tensors


def wrappers_of(module: nn.Module) -> list[str]:
    """The attributes that change how or where its forward pass runs, but not what that computes."""
    return [*compiled_methods(module), *(_forward_wrappers(module) if "forward" in vars(module) else ())]


def _forward_wrappers(module: nn.Module) -> list[str]:
    """accelerate's and TRL's, which may lie around one another."""
    moved, names = moving_wrappers(module)
    forward = moved or vars(module)["forward"]
    while inner := under_mixed_precision(forward) or under_fused_head(forward):
        forward = inner
    own = type(module).forward
    if forward not in (own.__get__(module), MethodType(without_decorators(own), module)):
        return []
    return ["forward", *names, *{BEFORE_MIXED_PRECISION}.intersection(vars(module))]


def configs_of(model: nn.Module) -> list[PreTrainedConfig]:
    values = (value for module in model.modules() for value in vars(module).values())
    return list({id(value): value for value in values if isinstance(value, PreTrainedConfig)}.values())


def replicate(model: PreTrainedModel, others: Mapping[str, Tensor] | None = None) -> PreTrainedModel:
    """An unoptimized, unwrapped copy of the modules and configs, with the very same tensors, or `others`.

    If the model is dispatched, the copy has stand-ins for those that are not on its main device.
    """
    state = GENERATION_STATE.intersection(vars(model)) - {"generation_config"}
    wrappers = [vars(module)[name] for module in model.modules() for name in wrappers_of(module)]
    unwanted = [*(vars(model)[name] for name in state), *wrappers]
    left_out = {id(value): None for value in unwanted if not isinstance(value, int)}
    tensors = named_tensors(model)
    shared = {id(tensor): tensor for tensor in tensors.values()} | on_main_device(model, tensors)
    shared |= {id(tensors[name]): tensor for name, tensor in (others or {}).items()}
    replica = _deep_copy(model, shared | left_out)
    for name in state:
        delattr(replica, name)
    for module, copied in zip(model.modules(), replica.modules(), strict=True):
        for name in wrappers_of(module):
            vars(copied).pop(name, None)
    return replica


def _deep_copy(model: PreTrainedModel, memo: dict[int, Any]) -> PreTrainedModel:
    """As `deepcopy`, which would spend most of its time on each module's names and empty dicts for hooks."""
    modules = list(model.modules())
    kinds = {
        kind
        for kind in set(map(type, modules))
        if all(getattr(kind, name, None) is getattr(nn.Module, name, None) for name in _PROTOCOL)
    }
    owned = (value for module in modules for value in vars(module).values())
    memo = {id(value): type(value)() for value in owned if type(value) in _COLLECTIONS and not value} | memo
    plain = [module for module in modules if type(module) in kinds]
    memo |= {id(module): object.__new__(type(module)) for module in plain}
    for module in plain:
        vars(memo[id(module)]).update(
            (name, memo[id(value)] if id(value) in memo else copy.deepcopy(value, memo))
            for name, value in vars(module).items()
        )
    return copy.deepcopy(model, memo)
