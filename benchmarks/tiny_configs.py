"""A tiny config for any model type, from the names of its fields."""

from collections.abc import Iterator
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 131
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: """hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size word_embed_proj_dim d_embed
        input_embedding_size output_embedding_size lru_width attention_hidden_size embedding_dim""",
    96: """intermediate_size ffn_dim n_inner d_inner dff dim_ff decoder_ffn_dim encoder_ffn_dim
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank""",
    16: """head_dim d_head dim_head kv_channels attention_head_dim v_head_dim qk_nope_head_dim global_head_dim
        hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim mamba_d_state mamba_chunk_size
        state_size chunk_size index_head_dim""",
    8: "sliding_window window_size rotary_dim qk_rope_head_dim",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_key_heads linear_num_value_heads index_n_heads""",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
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
_OTHERS = {"initializer_range": 0.2, "init_std": 0.2, "is_decoder": True, "use_sliding_window": True}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
_ALL_HEADS = {"num_key_value_heads": 4, "head_dim": ...}
# For types whose defaults do not run, or whose sizes depend on each other.
_OF_TYPE: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"num_experts_per_token": 2, "num_expert_group": 1, **_ALL_HEADS},
    "bamba": {"attn_layer_indices": [1], **_MAMBA},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": _ALL_HEADS,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], **_MAMBA},
    "kimi_linear": {"num_experts_per_token": 2, **_ALL_HEADS},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8, "num_key_value_heads": 4, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "num_hidden_layers": 9},
    "zamba2": {
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "num_hidden_layers": ...,
        "kv_channels": ...,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_configs(model_type: str) -> Iterator[PreTrainedConfig]:
    """Several guesses. Most types take the first."""
    default = CONFIG_MAPPING[model_type]()
    for changes in (
        _OF_TYPE.get(model_type, {}),
        _ALL_HEADS,
        {"num_hidden_layers": ..., "num_layers": ..., "num_key_value_heads": 4},
        {"head_dim": ...},
        _MAMBA,
    ):
        try:
            yield type(default)(**_shrunk(default, changes))
        except Exception:  # a config's own checks raise what they like
            continue


def _shrunk(default: PreTrainedConfig, changes: dict[str, Any]) -> dict[str, Any]:
    """A field that `changes` gives as `...` keeps its default."""
    fields = vars(default)
    wanted: dict[str, Any] = {
        name: size for size, names in _SIZES.items() for name in names.split()
    } | _OTHERS
    # One layer of each kind.
    kinds = list(dict.fromkeys(fields.get("layer_types") or ()))
    layers = max(2, len(kinds))
    wanted |= dict.fromkeys(_LAYERS, layers) | changes
    if len(kinds) > 1 and changes.get("num_hidden_layers") is not ...:
        wanted["layer_types"] = kinds
    shrunk = {name: value for name, value in wanted.items() if name in fields and value is not ...}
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
