"""Every use of accelerate's private names, so that an upgrade has one file to check."""

from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, SequentialHook
from accelerate.utils import PrefixedDataset
from accelerate.utils.operations import ConvertOutputsToFp32
from torch import nn

# What `prepare` and `dispatch_model` note on a model. A forward pass reads none of it.
ACCELERATE_STATE = frozenset({"_is_accelerate_prepared", "hf_device_map"})
BEFORE_MIXED_PRECISION = "_original_forward"


def moving_wrappers(module: nn.Module) -> tuple[Any, list[str]]:
    """If accelerate's `forward` moves the module's tensors: the one that it calls, and all its attributes."""
    own = vars(module)
    if getattr(getattr(own.get("forward"), "func", None), "__module__", None) != AlignDevicesHook.__module__:
        return None, []
    guards = [name for name, value in own.items() if hasattr(value, "_accelerate_added_attribute")]
    return own.get("_old_forward") if device_hooks(module) else None, ["_old_forward", "_hf_hook", *guards]


def under_mixed_precision(forward: Any) -> Any:
    """The `forward` that accelerate's runs under autocast. None if this is not accelerate's."""
    converting = getattr(forward, "__wrapped__", None)
    if not isinstance(converting, ConvertOutputsToFp32) or not hasattr(
        converting.model_forward, "__wrapped__"
    ):
        return None
    inner = converting.model_forward.__wrapped__
    return MethodType(inner, forward.__self__) if isinstance(forward, MethodType) else inner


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
