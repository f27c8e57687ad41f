"""What keeps a model off the fast path before capture is even tried."""

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from kvpass.passes.graph import FLOAT_DTYPES
from kvpass.upstream.torch_private import forward_hooks, global_forward_hooks
from kvpass.upstream.transformers_private import (
    attention_implementation,
    experts_implementation,
    has_original_loop,
    is_idle_hook,
)
from kvpass.weights.dispatched import is_dispatched
from kvpass.weights.model_tensors import wrappers_of
from kvpass.weights.packed_tensor import PackedTensor

_PLAIN_ATTENTION = ("eager", "sdpa", "flash_attention", "flex_attention")
_PLAIN_EXPERTS = (None, "eager", "auto", "batched_mm", "grouped_mm", "deepgemm", "sonicmoe")


def unsupported_reason(model: PreTrainedModel) -> str | None:
    if type(model).generate is not GenerationMixin.generate or not has_original_loop(model):
        return "its class has its own generate"
    implementation = attention_implementation(model.config) or "eager"
    if not implementation.startswith(_PLAIN_ATTENTION):
        return f"it uses the custom attention {implementation!r}"
    if (experts := experts_implementation(model.config)) not in _PLAIN_EXPERTS:
        return f"it uses the custom experts {experts!r}"
    if global_forward_hooks():
        return "a global forward hook is registered"
    for name, module in model.named_modules():
        where = f"the module {name!r}" if name else "the model"
        if not all(map(is_idle_hook, forward_hooks(module))):
            return f"{where} has a forward hook"
        for method in ("forward", "prepare_inputs_for_generation"):
            if _is_replaced(module, method) and method not in wrappers_of(module):
                return f"{where} has had its {method} replaced"
    for name, parameter in model.named_parameters():
        is_plain = type(parameter.data) is Tensor and type(parameter) is nn.Parameter
        if not is_plain and type(parameter) is not PackedTensor:
            return f"the parameter {name!r} is a {type(parameter).__name__}"
        if parameter.dtype not in FLOAT_DTYPES or parameter.layout != torch.strided:
            return f"the parameter {name!r} is not a dense fp32, bf16 or fp16 tensor"
    devices = {parameter.device for parameter in model.parameters()}
    if not is_dispatched(model) and (len(devices) > 1 or torch.device("meta") in devices):
        return "its weights are not all in the memory of one device"
    return None


def _is_replaced(module: nn.Module, method: str) -> bool:
    # Libraries that patch a method for a while put the original back as an instance attribute.
    own = vars(module).get(method)
    return own is not None and getattr(own, "__func__", own) is not getattr(type(module), method, None)
