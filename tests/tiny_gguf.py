"""Tiny models as GGUF files, written by the `gguf` package."""

import re

import gguf
import torch
from tokenizers.pre_tokenizers import ByteLevel

import tiny

TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(ByteLevel.alphabet()), "he", "12"]
SIZES = {
    "vocab_size": len(TOKENS),
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 64,
    "initializer_range": 0.05,
}
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
BYTE_LEVEL = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(TOKENS) - 3),
    "tokenizer.ggml.merges": ["h e", "1 2"],
    "tokenizer.ggml.eos_token_id": 0,
    "tokenizer.chat_template": TEMPLATE,
}
KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
}
# Those that the `gguf` package does not know in a loaded model.
NAMES = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.up_proj": "ffn_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "moe.router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "correction_bias": "exp_probs_b.bias",
    "expert_bias": "exp_probs_b.bias",
    "input_linear.weight": "ffn_gate_up_shexp.weight",
    "output_linear.weight": "ffn_down_shexp.weight",
    "sinks": "attn_sinks.weight",
    "dt_bias": "ssm_dt.bias",
    "gate.A_log": "ssm_a",
    "attn.conv1d.weight": "ssm_conv1d.weight",
    "f_a_proj.weight": "ssm_f_a.weight",
    "f_b_proj.weight": "ssm_f_b.weight",
}
KEPT_IN_F32 = r"gate_inp|conv1d|conv\.conv|norm"


def llama(**overrides):
    return tiny.model(**SIZES | overrides)


def interleaved(rows, size):
    return rows.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


def add_metadata(writer, metadata):
    """None leaves a key out."""
    for key, value in metadata.items():
        if value is not None:
            is_unsigned = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if is_unsigned else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)


def write(
    path,
    model,
    kind="llama",
    keys=None,
    extra=None,
    encode=lambda values: (values, None),
    metadata=None,
    **settings,
):
    """As llama.cpp's converter does. `keys` are the architecture's, and `metadata` has whole names."""
    config, writer = model.config, gguf.GGUFWriter(path, kind, **settings)
    numbers = {key: vars(config).get(config.attribute_map.get(name, name)) for key, name in KEYS.items()}
    numbers["feed_forward_length"] = getattr(config, "n_inner", None) or numbers["feed_forward_length"]
    numbers["attention.layer_norm_rms_epsilon"] = getattr(config, "rms_norm_eps", 1e-5)
    add_metadata(writer, {f"{kind}.{key}": value for key, value in (numbers | (keys or {})).items()})
    add_metadata(writer, BYTE_LEVEL | (metadata or {}))
    for name, tensor in (converted(model, kind) | (extra or {})).items():
        if tensor is not None:
            values = tensor.detach().contiguous().numpy()
            is_matrix = values.ndim > 1 and name.endswith(".weight") and not re.search(KEPT_IN_F32, name)
            data, raw = encode(values) if is_matrix else (values, None)
            writer.add_tensor(name, data, raw_dtype=raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def converted(model, kind):
    """Its tensors, by their names in a file."""
    known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    names, tensors = gguf.get_tensor_name_map(known.get(kind, gguf.MODEL_ARCH.LLAMA), 9), {}
    for own, tensor in model.state_dict().items():
        if own == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        published = own.replace("model.", "backbone.") if "nemotron" in kind else own
        name = names.get_name(
            published.removeprefix("transformer." * (kind == "bloom")), (".weight", ".bias")
        )
        name = "output.weight" if own == "lm_head.weight" else name
        for ending, new in NAMES.items():
            name = f"blk.{own.split('.')[2]}.{new}" if own.endswith(ending) else name
        if "shared_mlp" in own and not model.config.num_local_experts:
            name = name.replace("_shexp", "")
        stem = name.split(".")[2 if name.startswith("blk") else 0]
        for new, part in in_parts(kind, stem, rearranged(kind, stem, tensor, model.config), model.config):
            tensors[name.replace(stem, new)] = part
    return tensors


def rearranged(kind, stem, tensor, config):
    if kind.startswith(("llama", "granite", "smollm3", "nemotron")) and kind != "llama4":
        tensor = interleaved(tensor, config.head_dim) if stem in ("attn_q", "attn_k") else tensor
    if kind in ("gemma", "gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe") and stem != "ssm_norm":
        tensor = tensor + 1 if "norm" in stem else tensor
    if kind == "gpt2" and tensor.dim() == 2 and stem.startswith(("attn", "ffn")):
        return tensor.T
    if kind in ("gpt-oss", "llama4") and tensor.dim() == 3:
        return tensor.mT
    if kind == "bloom" and stem == "attn_qkv":
        return tensor.unflatten(0, (config.n_head, 3, -1)).transpose(0, 1).flatten(0, 2)
    tensor = -tensor.exp() if stem == "ssm_a" else tensor
    tensor = tensor.squeeze(1) if stem in ("ssm_conv1d", "shortconv") and tensor.dim() == 3 else tensor
    if kind.startswith("qwen35"):
        return with_tiled_heads(stem, tensor, config)
    if kind.startswith(("mamba2", "granite", "nemotron", "falcon")) and stem in (
        "ssm_a",
        "ssm_d",
        "ssm_norm",
    ):
        return tensor.view(2, -1) if stem == "ssm_norm" else tensor[:, None]
    return tensor


def with_tiled_heads(stem, tensor, config):
    def tiled(values):
        heads = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads
        return values.unflatten(0, (*heads, -1)).transpose(0, 1).flatten(0, 2)

    if stem in ("attn_qkv", "ssm_conv1d"):
        keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([tensor[:keys], tiled(tensor[keys:])])
    if stem in ("attn_gate", "ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        return tiled(tensor)
    return tiled(tensor.T).T if stem == "ssm_out" else tensor


def in_parts(kind, stem, tensor, config):
    if stem.startswith("ffn_gate_up") and kind != "gemma4":
        axis = int(stem.endswith("_exps"))
        halves = (tensor[:, ::2], tensor[:, 1::2]) if kind == "gpt-oss" else tensor.chunk(2, axis)
        return zip((stem.replace("_up", ""), stem.replace("_gate", "")), halves, strict=True)
    if stem == "attn_kv_b":
        keys, values = tensor.unflatten(0, (config.num_attention_heads, -1)).split(
            [config.qk_nope_head_dim, config.v_head_dim], 1
        )
        return [("attn_k_b", keys.mT), ("attn_v_b", values)]
    if stem == "ssm_in" and kind == "qwen3next":
        heads, size = config.linear_num_key_heads, config.linear_key_head_dim
        values = len(tensor) // heads // 2 - size
        *qkv, z = (
            x.flatten(0, 1) for x in tensor.unflatten(0, (heads, -1)).split([size] * 2 + [values] * 2, 1)
        )
        return [("attn_qkv", torch.cat(qkv)), ("attn_gate", z)]
    if stem == "ssm_conv1d" and kind == "kimi-linear":
        return [(f"{stem}_{x}", part[None, :, None]) for x, part in zip("qkv", tensor.chunk(3), strict=True)]
    return [(stem, tensor)]
