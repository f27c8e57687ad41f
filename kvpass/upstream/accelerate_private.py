"""Every use of accelerate's private names, so that an upgrade has one file to check."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, SequentialHook
from accelerate.utils import PrefixedDataset
from accelerate.utils.operations import ConvertOutputsToFp32
from torch import nn

# What `prepare` and `dispatch_model` note on a model. A forward pass reads none of it.
ACCELERATE_STATE = frozenset({"_is_accelerate_prepared", "hf_device_map"})


def accelerate_wrappers(module: nn.Module) -> list[str]:
    """The attributes with which accelerate moves a module's tensors, or runs it in mixed precision."""
    own = vars(module)
    if "forward" not in own:
        return []
    forward = own["forward"]
    moves = getattr(getattr(forward, "func", None), "__module__", None) == AlignDevicesHook.__module__
    if moves and _is_own_forward(module, "_old_forward") and device_hooks(module):
        guards = [name for name, value in own.items() if hasattr(value, "_accelerate_added_attribute")]
        return ["forward", "_old_forward", "_hf_hook", *guards]
    casts = isinstance(getattr(forward, "__wrapped__", None), ConvertOutputsToFp32)
    return ["forward", "_original_forward"] if casts and _is_own_forward(module, "_original_forward") else []


def device_hooks(module: nn.Module) -> list[AlignDevicesHook]:
    """None if it has hooks of another kind too."""
    hooks = list(_flattened(vars(module).get("_hf_hook")))
    return hooks if all(type(hook) is AlignDevicesHook for hook in hooks) else []


def main_device(model: nn.Module) -> torch.device | None:
    """Where a dispatched model takes its inputs, and runs what is offloaded."""
    if "_hf_hook" not in vars(model):
        return None
    devices = (hook.execution_device for module in model.modules() for hook in device_hooks(module))
    device = next((device for device in devices if device is not None), None)
    return None if device is None else torch.empty(0, device=device).device  # with its index


def offloaded_tensors(model: nn.Module) -> Iterator[tuple[str, Mapping[str, Any], str]]:
    """Each one's name in the model, the store that has its values, and its name there."""
    for prefix, module in model.named_modules():
        for hook in (hook for hook in device_hooks(module) if hook.offload):
            store, outer = hook.weights_map, ""
            while isinstance(store, PrefixedDataset):
                store, outer = store.dataset, store.prefix + outer
            deep = hook.place_submodules
            for name, tensor in (*module.named_parameters(recurse=deep), *module.named_buffers(recurse=deep)):
                if tensor.is_meta:
                    yield f"{prefix}.{name}".lstrip("."), store, outer + name


def _flattened(hook: Any) -> Iterator[Any]:
    if type(hook) is SequentialHook:
        for inner in hook.hooks:
            yield from _flattened(inner)
    elif hook is not None:
        yield hook


def _is_own_forward(module: nn.Module, name: str) -> bool:
    return getattr(vars(module).get(name), "__func__", None) is type(module).forward
