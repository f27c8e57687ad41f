"""A transformers config from a GGUF file's metadata."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from kvpass.weights.checkpoints.gguf.architectures import Architecture
from kvpass.weights.checkpoints.gguf.file import GgufFile
from kvpass.weights.checkpoints.gguf.metadata import Section
from kvpass.weights.checkpoints.gguf.rope import rope_fields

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
    "nextn_predict_layers": (0,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}
# Beside the architecture's own, llama.cpp computes with these: adapters, and rotated weights.
_OTHER_SECTIONS = ("adapter.", "prism.")


def config_of(file: GgufFile, architecture: Architecture) -> PreTrainedConfig:
    """Raises ValueError for what it cannot express, and for any key that it does not know."""
    given = Section(file.metadata, file.metadata["general.architecture"] + ".")
    if given.take("expert_count", int):
        raise ValueError("it has an expert_count, and mixtures of experts are not supported in GGUF")
    if "token_embd.weight" not in file.tensors:
        raise ValueError("it has no tensor token_embd.weight")

    fields = _sizes(given, architecture) | _epsilons(given, architecture)
    for key, (name, for_zero) in architecture.keys.items():
        if (value := given.take(key, float)) is not None:
            fields[name] = value or for_zero
    fields |= _attention_scale(given, fields, architecture) | _windows(given, fields, architecture)
    fields |= {name: True for name, tensor in _BIASES.items() if tensor in file.tensors}
    fields["vocab_size"] = rows = file.tensors["token_embd.weight"].shape[0]
    for name, key in _TOKENS.items():
        token = Section(file.metadata, "tokenizer.ggml.").take(key, int, -1)
        fields[name] = token if 0 <= token < rows else None  # some converters write -1 for none
    fields["tie_word_embeddings"] = "output.weight" not in file.tensors
    if "position_embd.weight" in file.tensors:
        given.ignore("rope.*")
    else:
        fields |= rope_fields(given, file.tensors, fields, architecture)

    given.ignore(*_HARMLESS, "expert_*")  # with no experts
    head_sizes = ("attention.value_length", "attention.key_length_swa", "attention.value_length_swa")
    given.expect(_NEUTRAL | dict.fromkeys(head_sizes, (fields["head_dim"],)))
    given.expect({"embedding_length_out": (0, fields["hidden_size"])})
    for section in (given, *(Section(file.metadata, prefix) for prefix in _OTHER_SECTIONS)):
        section.refuse_rest()
    return AutoConfig.for_model(architecture.model_type, **fields)


def _sizes(given: Section, architecture: Architecture) -> dict[str, Any]:
    layers, width = given.take_size("block_count"), given.take_size("embedding_length")

    def of_every_layer(key: str, default: int | None = None) -> int:
        if not given.holds_list(key):
            return given.take_size(key, default=default)
        sizes = given.take_list(key, int, layers) or []
        if min(sizes) != max(sizes) or sizes[0] < 1:
            raise ValueError(f"{given.shown(key, sizes)}, but all layers must have one positive size")
        return sizes[0]

    heads = of_every_layer("attention.head_count")
    return {
        "max_position_embeddings": given.take_size("context_length"),
        "hidden_size": width,
        "num_hidden_layers": layers,
        architecture.mlp_size: of_every_layer("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": of_every_layer("attention.head_count_kv", heads),
        "head_dim": given.take_size("attention.key_length", default=width // heads),
    }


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
    window = given.take("attention.sliding_window", int, architecture.default_window)
    if architecture.window_period is None:
        if 0 < window < sizes["max_position_embeddings"]:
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
