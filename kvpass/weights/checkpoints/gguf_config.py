"""A transformers config from a GGUF file's metadata."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from kvpass.weights.checkpoints.gguf_architectures import Architecture
from kvpass.weights.checkpoints.gguf_file import FileTensor, GgufFile

# These become a part of the config.
ROTARY_TENSORS = _FACTORS, _LONG, _SHORT = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)
_REQUIRED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_OPTIONAL = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}
_BIASES = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_down.bias"}
_TOKENS = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "pad_token_id": "padding_token_id"}
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}


def config_of(file: GgufFile, architecture: Architecture) -> PreTrainedConfig:
    """Raises ValueError for what it cannot express."""
    prefix = file.metadata["general.architecture"] + "."
    given = {
        key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)
    }
    for key in _REQUIRED:
        if not isinstance(given.get(key), int) or given[key] < 1:
            raise ValueError(f"{prefix}{key} is {given.get(key, 'missing')}, not a positive number")
    if given.get("expert_count") or not given.get("attention.causal", True):
        raise ValueError("mixtures of experts, and attention that is not causal, are not supported in GGUF")
    if "token_embd.weight" not in file.tensors:
        raise ValueError("it has no tensor token_embd.weight")

    keys = _REQUIRED | _OPTIONAL | dict(architecture.keys)
    # A window or a cap of 0 is none.
    fields: dict[str, Any] = {name: given[key] or None for key, name in keys.items() if key in given}
    heads, width = fields["num_attention_heads"], fields["hidden_size"]
    fields.setdefault("num_key_value_heads", heads)
    head_size = fields.setdefault("head_dim", width // heads)
    fields |= {name: True for name, tensor in _BIASES.items() if tensor in file.tensors}
    fields |= {name: file.metadata.get(f"tokenizer.ggml.{key}") for name, key in _TOKENS.items()}
    fields["vocab_size"] = file.tensors["token_embd.weight"].shape[0]
    fields["tie_word_embeddings"] = "output.weight" not in file.tensors
    if architecture.query_scale:
        name, layers = architecture.query_scale
        fields[name] = width // heads if fields["num_hidden_layers"] == layers else head_size
    if "position_embd.weight" not in file.tensors:
        fields |= _rotary_fields(given, file.tensors, head_size, architecture)
    return AutoConfig.for_model(architecture.model_type, **fields)


def _rotary_fields(
    given: dict[str, Any], tensors: Mapping[str, FileTensor], head_size: int, architecture: Architecture
) -> dict[str, Any]:
    rotary = _scaling(given, tensors) | {"rope_theta": given.get("rope.freq_base", 10000.0)}
    size = given.get("rope.dimension_count", head_size)
    if size != head_size:
        if not architecture.rotates_in_part:
            raise ValueError(f"it rotates only {size} of each head's {head_size} channels")
        rotary["partial_rotary_factor"] = size / head_size
    if any(tensors[name].shape != (size // 2,) for name in ROTARY_TENSORS if name in tensors):
        raise ValueError(f"its rotary factors are not {size // 2} numbers")
    if architecture.local_rotary_base:
        local = {
            "rope_type": "default",
            "rope_theta": given.get("rope.freq_base_swa", architecture.local_rotary_base),
        }
        return {"rope_parameters": {"full_attention": rotary, "sliding_attention": local}}
    # Some configs keep this beside the rest, and would put their own default in its place.
    beside = {name: rotary[name] for name in ("original_max_position_embeddings",) if name in rotary}
    return {"rope_parameters": rotary} | beside


def _scaling(given: dict[str, Any], tensors: Mapping[str, FileTensor]) -> dict[str, Any]:
    scaling = {
        key.removeprefix("rope.scaling."): v for key, v in given.items() if key.startswith("rope.scaling.")
    }
    kind, length = scaling.pop("type", "linear"), given["context_length"]
    factor = scaling.pop("factor", given.get("rope.scale_linear")) or 1.0
    original = scaling.pop("original_context_length", length)
    scaling.pop("finetuned", None)

    if _FACTORS in tensors or _LONG in tensors:
        # longrope divides each frequency by its own factor, which is all that Llama 3's scaling does too.
        short, long = (tensors[_FACTORS],) * 2 if _FACTORS in tensors else (tensors[_SHORT], tensors[_LONG])
        original = length if _FACTORS in tensors else original
        result = {
            "rope_type": "longrope",
            "short_factor": short.data.float().tolist(),
            "long_factor": long.data.float().tolist(),
            "original_max_position_embeddings": original,
            "factor": length / original,
            "attention_factor": scaling.pop("attn_factor", 1.0),
        }
        scaling |= {} if factor == 1 else {"factor": factor}
    elif kind == "none" or (factor == 1 and kind in ("linear", "yarn")):
        result = {"rope_type": "default"}
    elif kind == "linear":
        result = {"rope_type": "linear", "factor": factor}
    elif kind == "yarn":
        result = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        result |= {name: scaling.pop(key) for key, name in _YARN.items() if key in scaling}
    else:
        raise ValueError(f"its rope.scaling.type is {kind}")
    for key, value in scaling.items():
        raise ValueError(f"kvpass cannot apply its rope.scaling.{key} of {value}")
    return result
