"""The shapes of popular models, each with as few layers as show all its kinds."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

_SIZES = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
]
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "Llama-3.2-1B": ("llama", (128256, 2048, 8192, 32, 8, 64), {}),
    "Llama-3.1-8B": ("llama", (128256, 4096, 14336, 32, 8, 128), {}),
    "SmolLM2-360M": ("llama", (49152, 960, 2560, 15, 5, 64), {}),
    "Qwen2.5-7B": ("qwen2", (152064, 3584, 18944, 28, 4, 128), {}),
    "Gemma-3-4B": ("gemma3_text", (262208, 2560, 10240, 8, 4, 256), {"sliding_window": 1024, **_WINDOWED}),
    "Phi-3.5-mini": ("phi3", (32064, 3072, 8192, 32, 32, 96), {}),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        (151936, 2048, 6144, 32, 4, 128),
        {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    ),
    "gpt-oss-20b": ("gpt_oss", (201088, 2880, 2880, 64, 8, 64), {"num_local_experts": 32, **_WINDOWED}),
    "DeepSeek-V2-Lite": (
        "deepseek_v2",
        (102400, 2048, 10944, 16, 16, 64),
        {"q_lora_rank": None, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
        | {"first_k_dense_replace": 1, "n_routed_experts": 64, "n_shared_experts": 2, "kv_lora_rank": 512},
    ),
    "Qwen3.5-9B": (
        "qwen3_5_text",
        (248320, 4096, 12288, 16, 4, 256),
        {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 32},
    ),
}


def unfilled(name, dtype):
    """Its weights are never written, and so take no memory."""
    kind, sizes, more = MODELS[name]
    config = AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes, strict=True)), num_hidden_layers=2, **more)
    with no_init_weights():
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
