import sys
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import GenerationMixin, PreTrainedModel

from kvpass.errors import KVPassError
from kvpass.upstream.torch_private import without_compile_wrapper


def is_pipeline(given: Any) -> bool:
    """Without importing them all, which takes a second."""
    return isinstance(given, getattr(sys.modules.get("transformers.pipelines.base"), "Pipeline", ()))


def causal_lm_in(model: Any, role: str = "kvpass") -> PreTrainedModel:
    """The model whose `generate` does the work, inside a pipeline, `torch.compile`, DDP or PEFT."""
    model = model.model if is_pipeline(model) else model
    if isinstance(model, nn.Module):
        model = without_compile_wrapper(model)
        if isinstance(model, DistributedDataParallel):
            model = without_compile_wrapper(model.module)
        if not isinstance(model, PreTrainedModel) and hasattr(model, "get_base_model"):
            model = model.get_base_model()
    is_generative = isinstance(model, PreTrainedModel) and isinstance(model, GenerationMixin)
    if not is_generative or model.config.is_encoder_decoder:
        raise KVPassError(
            f"{role} needs a transformers causal language model, but got {type(model).__name__}. "
            "Load one with AutoModelForCausalLM or AutoModelForImageTextToText."
        )
    return model
