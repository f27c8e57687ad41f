"""A transformers config from a GGUF file's metadata."""

import math
from typing import Any

from gguf import ExpertGatingFuncType
from transformers import AutoConfig, PreTrainedConfig

from kvpass.weights.checkpoints.gguf.architectures import Architecture
from kvpass.weights.checkpoints.gguf.file import GgufFile
from kvpass.weights.checkpoints.gguf.metadata import Section
from kvpass.weights.checkpoints.gguf.rope import rope_fields
from kvpass.weights.checkpoints.gguf.sizes import sizes_of

_EPSILONS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}
_BIASES = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_down.bias"}
_TOKENS = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "pad_token_id": "padding_token_id"}
# The embedding's shape gives the first, and the others are for embeddings and images.
_HARMLESS = ("vocab_size", "pooling_type", "vision.*", "mm.*", "deepstack_mapping", "n_deepstack_layers")
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.rope_pattern": (True,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attention.shared_kv_layers": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "use_parallel_residual": (False,),
    "expert_gating_func": (0, ExpertGatingFuncType.SOFTMAX),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_weights_norm": (False,),
    "expert_weights_scale": (0, 1),
    "leading_dense_block_count": (0,),
    "ssm.dt_b_c_rms": (False,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}
# Beside the architecture's own, llama.cpp computes with these: adapters, and rotated weights.
_OTHER_SECTIONS = ("adapter.", "prism.")


def config_of(file: GgufFile, architecture: Architecture) -> PreTrainedConfig:
    """Raises ValueError for what it cannot express, and for any key that it does not know."""
    given = Section(file.metadata, file.metadata["general.architecture"] + ".", architecture.defaults)
    if "token_embd.weight" not in file.tensors:
        raise ValueError("it has no tensor token_embd.weight")

    fields = sizes_of(given, file, architecture) | _epsilons(given, architecture)
    for key, (name, for_zero) in architecture.keys.items():
        if (value := given.take(key, float)) is not None:
            fields[name] = value or for_zero
    if "num_attention_heads" in fields:
        fields |= _attention_scale(given, fields, architecture) | _windows(given, fields, architecture)
    fields |= {name: True for name, tensor in _BIASES.items() if tensor in file.tensors}
    fields["vocab_size"] = rows = file.tensors["token_embd.weight"].shape[0]
    for name, key in _TOKENS.items():
        token = Section(file.metadata, "tokenizer.ggml.").take(key, int, -1)
        fields[name] = token if 0 <= token < rows else None  # some converters write -1 for none
    fields["tie_word_embeddings"] = "output.weight" not in file.tensors
    if "position_embd.weight" in file.tensors or not architecture.has_rope:
        given.ignore("rope.*")
    else:
        fields |= rope_fields(given, file.tensors, fields, architecture)

    if "head_dim" in fields:
        fields |= _local_heads(given, fields, architecture)
    given.ignore(*_HARMLESS)
    given.expect(_NEUTRAL | {key: (value,) for key, value in architecture.defaults.items()})
    given.expect({"embedding_length_out": (0, fields["hidden_size"])})
    for section in (given, *(Section(file.metadata, prefix) for prefix in _OTHER_SECTIONS)):
        section.refuse_rest()
    return AutoConfig.for_model(architecture.model_type, **{**fields, **architecture.fixed})


def _epsilons(given: Section, architecture: Architecture) -> dict[str, float]:
    """A converter writes whichever the original config names, and some write both."""
    found = {name: value for key, name in _EPSILONS.items() if (value := given.take(key, float)) is not None}
    if not found or min(found.values()) < 0:
        raise ValueError(f"it has no {' or '.join(_EPSILONS)}, or a negative one")
    return {architecture.epsilon: next(iter(found.values()))} | found


def _attention_scale(given: Section, sizes: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    size, fields = sizes["head_dim"], {}
    if architecture.attention_scale:
        return {architecture.attention_scale: given.take("attention.scale", float) or size**-0.5}
    if architecture.query_scale:
        name, layers = architecture.query_scale
        if sizes["num_hidden_layers"] == layers:
            size = sizes["hidden_size"] // sizes["num_attention_heads"]
        fields[name] = size
    given.expect({"attention.scale": (0, size**-0.5)})
    return fields


def _windows(given: Section, sizes: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    layers, key = sizes["num_hidden_layers"], "attention.sliding_window_pattern"
    if "attention.sliding_window" in architecture.defaults:  # a chunk, which is the config's own default
        return {}
    window = given.take("attention.sliding_window", int, architecture.default_window)
    if architecture.window_period is None:
        if 0 < window < sizes.get("max_position_embeddings", math.inf):
            raise given.refusal("attention.sliding_window", window)
        if not sizes.get("sliding_window"):
            given.ignore(key)
        return {}
    if given.holds_list(key):
        slides = given.take_list(key, bool, layers) or []
    else:
        period = given.take(key, int, architecture.window_period)
        slides = [period == 0 or (layer + 1) % period != 0 for layer in range(layers)]
    kinds = ["sliding_attention" if each and window > 0 else "full_attention" for each in slides]
    # These models make a windowed mask even if no layer has a use for it.
    return {"layer_types": kinds} | ({"sliding_window": window} if window > 0 else {})


def _local_heads(given: Section, sizes: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """If windowed layers have their own head size, that is the config's, and the other layers override it."""
    size = local = sizes["head_dim"]
    if architecture.has_local_heads:
        local = given.take_size("attention.key_length_swa")
        given.expect({"rope.dimension_count_swa": (local,)})
    local_keys = ("attention.key_length_swa", "attention.value_length_swa")
    given.expect({"attention.value_length": (size,)} | dict.fromkeys(local_keys, (local,)))
    if not architecture.has_local_heads:
        return {}
    by_layer = {
        layer: sizes["per_layer_config"][layer] | {"head_dim": size if kind == "full_attention" else local}
        for layer, kind in enumerate(sizes["layer_types"])
    }
    return {"head_dim": local, "per_layer_config": by_layer}
