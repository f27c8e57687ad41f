"""Tiny models with each kind of attention."""

_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", *["full_attention"] * 2],
    "num_kv_shared_layers": 3,
    "sliding_window": 24,
    "vocab_size_per_layer_input": 131,
    "hidden_size_per_layer_input": 8,
    "initializer_range": 0.1,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 20,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 6,
    "head_dim": 6,
    "v_head_dim": 10,
    "first_k_dense_replace": 2,
    "initializer_range": 0.2,
}
KINDS = {
    "sinks": ("granite_swa", {"sliding_window": 24}),
    "chunks": (
        "llama4_text",
        {"attention_chunk_size": 50, "no_rope_layer_interval": 2, "intermediate_size_mlp": 40, **_EXPERTS},
    ),
    "shared": ("gemma4_text", _GEMMA | {"global_head_dim": 32}),
    "latent": ("deepseek_v2", LATENT),
}
MORE_KINDS = {
    "sinks and experts": ("gpt_oss", {"sliding_window": 24, **_EXPERTS}),
    "shared by gemma3n": ("gemma3n_text", _GEMMA | {"laurel_rank": 4}),
    "interleaved latent": ("deepseek_v3", LATENT | {"q_lora_rank": None, "kv_lora_rank": 32}),
    "scaled latent": ("minicpm3", LATENT),
}
