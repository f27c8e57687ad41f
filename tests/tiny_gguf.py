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


def llama(**overrides):
    return tiny.model(**SIZES | overrides)


def interleaved(rows, size):
    return rows.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


def write(path, model, kind="llama", keys=None, extra=None, encode=lambda values: (values, None), **settings):
    """As llama.cpp's converter does."""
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
    for key, value in (numbers | (keys or {})).items():
        {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)](
            f"{kind}.{key}", value
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(TOKENS)
    writer.add_token_types([3] * 3 + [1] * (len(TOKENS) - 3))
    writer.add_token_merges(["h e", "1 2"])
    writer.add_eos_token_id(0)
    writer.add_chat_template(TEMPLATE)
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
