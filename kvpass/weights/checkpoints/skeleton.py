"""A model with shapes but no values, which takes no memory whatever its config claims."""

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from kvpass.errors import KVPassError
from kvpass.weights.checkpoints.checkpoint import wrap_errors
from kvpass.weights.checkpoints.source import Source

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_layers(layers: object, tensors: int, file: str) -> None:
    """Even empty layers take time and memory."""
    if isinstance(layers, int) and layers > tensors:
        raise KVPassError(
            f"{file} claims {layers:,} layers, but there are only {tensors:,} tensors. "
            "Check that the config belongs to these weights."
        )


def skeleton_for(
    config: PreTrainedConfig,
    dtype: torch.dtype,
    tensors: int,
    file: str,
    source: Source,
    has_tower: bool = False,
) -> PreTrainedModel:
    check_layers(getattr(config.get_text_config(), "num_hidden_layers", 0), tensors, file)
    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_causal = is_remote or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    # Where a config has both classes, the causal one may leave the tower out.
    takes_images = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (has_tower or not is_causal)
    if config.is_encoder_decoder or not (is_causal or takes_images):
        raise KVPassError(
            f"{file} describes a {config.model_type!r} model, which is not a causal language model. "
            "kvpass runs only those."
        )
    with wrap_errors(f"No model can be built from {file}", "Check its sizes."), torch.device("meta"):
        return (AutoModelForImageTextToText if takes_images else AutoModelForCausalLM).from_config(
            config, dtype=dtype, trust_remote_code=source.trust_remote_code
        )
