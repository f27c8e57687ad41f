"""Tiny models as GGUF files, written by the `gguf` package."""

import gguf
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
    numbers = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": getattr(config, "n_inner", None) or config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", 1e-5),
    }
    add_metadata(writer, {f"{kind}.{key}": value for key, value in (numbers | (keys or {})).items()})
    add_metadata(writer, BYTE_LEVEL | (metadata or {}))
    names = gguf.get_tensor_name_map(
        next((a for a, n in gguf.MODEL_ARCH_NAMES.items() if n == kind), gguf.MODEL_ARCH.LLAMA), 9
    )
    tensors = {}
    for own, tensor in model.named_parameters():
        name = names.get_name(own, try_suffixes=(".weight", ".bias"))
        if kind in ("llama", "granite", "smollm3") and ("attn_q." in name or "attn_k." in name):
            tensor = interleaved(tensor, config.head_dim)
        tensor = tensor + 1 if kind.startswith("gemma") and "norm" in name else tensor
        tensors[name] = tensor.T if kind == "gpt2" and tensor.dim() == 2 and "blk" in name else tensor
    for name, tensor in (tensors | (extra or {})).items():
        values = tensor.detach().contiguous().numpy()
        data, raw = encode(values) if values.ndim == 2 else (values, None)
        writer.add_tensor(name, data, raw_dtype=raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
