"""Tiny models with each kind of recurrent layer, in the odd sizes that real ones have."""

import torch

import tiny

_MIXED = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12}
_MAMBA2 = {
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_n_groups": 2,
    "mamba_d_state": 20,
    "mamba_chunk_size": 32,
}
SETTINGS = {
    "qwen3_5_text": _MIXED | _DELTA | {"linear_value_head_dim": 20},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
    "granitemoehybrid": _MIXED | _MAMBA2 | {"num_local_experts": 0, "shared_intermediate_size": 48},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 128},
    "mamba": {"state_size": 10, "time_step_rank": 5, "initializer_range": 0.1},
    "kimi_linear": _MIXED
    | {
        "linear_num_heads": 3,
        "linear_head_dim": 12,
        "num_key_value_heads": 4,
        "head_dim": 8,
        "kv_lora_rank": 24,
    }
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "mlp_layer_types": ["dense"] * 3},
}
KINDS = list(SETTINGS)
# One with attention and one without, for what does not depend on the kind.
FEW = ["qwen3_5_text", "mamba"]


def model(kind="qwen3_5_text", dtype=torch.float32, **overrides):
    return tiny.model(kind, dtype, **SETTINGS[kind] | overrides)


def pair(kind="qwen3_5_text", dtype=torch.float32, options=None, **overrides):
    return tiny.pair(kind, dtype, {"strict": True} | (options or {}), **SETTINGS[kind] | overrides)


def warm_and_cold(kind="qwen3_5_text", dtype=torch.float32, options=None, **overrides):
    return tiny.warm_and_cold(kind, dtype, options, **SETTINGS[kind] | overrides)
