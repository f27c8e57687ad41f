"""A tiny config for any model type, from the names of its fields, with a layer of each kind that it has."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

VOCABULARY = 131
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: """hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size word_embed_proj_dim d_embed
        input_embedding_size output_embedding_size lru_width attention_hidden_size embedding_dim""",
    96: """intermediate_size ffn_dim n_inner d_inner dff dim_ff decoder_ffn_dim encoder_ffn_dim
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank""",
    24: """linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size state_size attention_chunk_size
        router_hidden_size""",
    16: """head_dim d_head dim_head kv_channels attention_head_dim v_head_dim qk_nope_head_dim global_head_dim
        hidden_size_per_layer_input linear_key_head_dim mamba_d_head mamba_head_dim mamba_chunk_size
        chunk_size block_size index_head_dim""",
    8: """sliding_window window_size attention_window_size rotary_dim qk_rope_head_dim mamba_n_heads
        num_experts num_local_experts n_routed_experts moe_num_experts adapter_rank""",
    6: "linear_num_value_heads mamba_num_heads",
    5: "mamba_dt_rank time_step_rank",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads index_n_heads n_group num_expert_group""",
    3: "linear_num_heads",
    2: """num_key_value_heads num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts
        topk_group linear_num_key_heads n_groups mamba_n_groups mamba_ngroups""",
    1: "first_k_dense_replace num_dense_layers bos_token_id",
    0: "pad_token_id num_nextn_predict_layers",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
_LAYERS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
)
# Large, so that a wrong position moves the logits far.
_OTHERS = {"initializer_range": 0.2, "init_std": 0.2, "is_decoder": True}
# Fields that switch on a kind of layer, or list the layers that are of it.
_SWITCHES = {"use_sliding_window": True, "enable_moe_block": True, "max_window_layers": 1}
_SWITCHES |= {"attn_layer_indices": [1], "cross_attention_layers": [1], "mlp_only_layers": [0]}
# A default config may have one kind of layer where checkpoints mix several. Its source then names the others.
_KINDS = {
    "layer_types": ("conv", "linear_attention", "sliding_attention", "indexed_attention", "full_attention"),
    "mlp_layer_types": ("dense", "sparse"),
}
# Where a type's default is one, its checkpoints have one too.
_STAY_ONE = ("n_group", "num_expert_group", "topk_group", "num_experts_per_tok")
_ALL_HEADS = {"num_key_value_heads": 4, "head_dim": ...}
_TWO_LATENTS = {
    **_ALL_HEADS,
    **dict.fromkeys(("adapter_in_dim", "adapter_out_dim", "adapter_input_size"), 64),
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "swa_q_lora_rank": 32,
    "swa_kv_lora_rank": 48,
    "swa_head_dim": 32,
    "swa_qk_nope_head_dim": 24,
    "swa_v_head_dim": 16,
}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 2048}
_INDEXER |= {"indexer_compress_ratio": 4}
# For types whose defaults do not run, or whose sizes depend on each other.
_OF_TYPE: dict[str, dict[str, Any]] = {
    "bailing_hybrid": _ALL_HEADS,
    "big_bird": {"attention_type": "original_full"},
    "bloom": {"n_head": 6, "hidden_size": 96},
    "cohere_compass_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
            "full_attention": None,
        },
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}, "moe_top_k": 3},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": _TWO_LATENTS,
    "dots3_note_text": _TWO_LATENTS,
    "falcon_h1": {
        "mamba_d_ssm": 96,
        "mamba_n_heads": 6,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "mlp_multipliers": [0.8, 0.4],
        "ssm_multipliers": [0.4, 0.3, 0.2, 0.5, 0.35],
        **dict.fromkeys(("key_multiplier", "ssm_in_multiplier", "ssm_out_multiplier"), 0.7),
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "residual_multiplier": 0.6},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ...},
    "inkling2_loop_text": {"num_hidden_layers": 4, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _ALL_HEADS,
    "kolibri1_1": {"index_num_heads": 2, "mlp_only_intermediate_size": 96},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8, "num_key_value_heads": 4, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "mpt": {"n_heads": 6, "d_model": 96},
    "qwen4_exp": _INDEXER,
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "num_hidden_layers": 9},
    "zamba2": {
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "num_hidden_layers": ...,
        "kv_channels": ...,
        "use_shared_attention_adapter": True,
        "use_mem_rope": True,
        "num_key_value_heads": 4,
    },
}


def tiny_configs(model_type: str, common: dict[str, Any] | None = None) -> Iterator[PreTrainedConfig]:
    """Several guesses. Most types take the first."""
    default = CONFIG_MAPPING[model_type]()
    for changes in (
        _OF_TYPE.get(model_type, {}),
        _ALL_HEADS,
        {"num_hidden_layers": ..., "num_layers": ..., "num_key_value_heads": 4},
        {"head_dim": ...},
    ):
        try:
            yield type(default)(**_shrunk(default, (common or {}) | changes))
        except Exception:  # a config's own checks raise what they like
            continue


def missing_modules(tiny: PreTrainedModel) -> set[str]:
    """The classes of module that its type has at the default size, and it lacks."""
    try:
        with torch.device("meta"):
            full = AutoModelForCausalLM.from_config(type(tiny.config)())
    except Exception:  # some defaults make no model
        return set()
    theirs, ours = ({type(module).__name__ for module in model.modules()} for model in (full, tiny))
    return theirs - ours - {"Identity"}


def _shrunk(default: PreTrainedConfig, changes: dict[str, Any]) -> dict[str, Any]:
    """A field that `changes` gives as `...` keeps its default."""
    fields = vars(default)
    wanted: dict[str, Any] = {name: size for size, names in _SIZES.items() for name in names.split()}
    wanted |= _OTHERS | _SWITCHES | {name: 1 for name in _STAY_ONE if fields.get(name) == 1}
    if (least := changes.get("num_hidden_layers", 2)) is not ...:
        wanted |= _few_layers(default, least)
    wanted |= changes
    known = fields.keys() | {name for name in changes if name.startswith("swa_")}  # which no config keeps
    shrunk = {name: value for name, value in wanted.items() if name in known and value is not ...}
    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            shrunk[name] = (
                _shrunk(value, changes)
                | changes.get(name, {})
                | ({"model_type": value.model_type} if value.model_type else {})
            )
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int) and value >= VOCABULARY:
            shrunk.setdefault(name, 2)
    return shrunk


def _kinds_of_layer(config: PreTrainedConfig) -> dict[str, list[Any]]:
    """The different values of each field that has one for every layer."""
    depth = getattr(config, "num_hidden_layers", None)
    return {
        name: [value for index, value in enumerate(values) if value not in values[:index]]
        for name, values in vars(config).items()
        if isinstance(values, list) and len(values) == depth and not name.startswith("_")
    }


def _few_layers(default: PreTrainedConfig, least: int) -> dict[str, Any]:
    source = Path(inspect.getfile(type(default))).read_text(encoding="utf-8")
    # A list that counts up names layers, and says nothing of their kinds.
    kinds = {name: values for name, values in _kinds_of_layer(default).items() if values[:3] != [0, 1, 2]}
    for name in kinds.keys() & _KINDS:
        if len(kinds[name]) == 1:
            kinds[name] = [kind for kind in _KINDS[name] if f'"{kind}"' in source] or kinds[name]
    mixed = {name: values for name, values in kinds.items() if len(values) > 1}
    layers = own = max([least, *map(len, mixed.values())])
    if hasattr(default, "num_kv_shared_layers"):
        layers *= 2  # a second layer of each kind reads the first one's KV
    cycles = {name: [values[i % len(values)] for i in range(layers)] for name, values in mixed.items()}
    return dict.fromkeys(_LAYERS, layers) | cycles | {"num_kv_shared_layers": layers - own}
