"""The sizes and the kinds of a GGUF file's layers, as fields of a transformers config.

Configs spell one thing in many ways. Each key goes to the first of its spellings that the config has. A key
with no such field stays in the section, which then refuses it.
"""

import dataclasses
from typing import Any

from transformers import CONFIG_MAPPING

from kvpass.weights.checkpoints.gguf.architectures import Architecture
from kvpass.weights.checkpoints.gguf.file import GgufFile
from kvpass.weights.checkpoints.gguf.metadata import Section

_EXPERTS = "num_local_experts num_experts n_routed_experts"
# The tensors' shapes are checked against all of these, so a missing one cannot pass for the config's default.
_SIZES = {
    "expert_shared_feed_forward_length": (
        "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size"
    ),
    "expert_shared_count": "n_shared_experts",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "moe_latent_size": "moe_latent_size",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel mamba_d_conv linear_conv_kernel_dim",
    "ssm.state_size": "state_size ssm_state_size mamba_d_state linear_key_head_dim",
    "ssm.group_count": "n_groups mamba_n_groups linear_num_key_heads",
    "kda.head_dim": "linear_head_dim",
}
# Each with its type, and its value where the file has none or 0.
_SETTINGS: dict[str, tuple[str, type, Any]] = {
    "expert_group_count": ("n_group", int, 1),
    "expert_group_used_count": ("topk_group", int, 1),
    "expert_weights_scale": ("routed_scaling_factor", float, 1.0),
    "expert_weights_norm": ("norm_topk_prob", bool, False),
    "leading_dense_block_count": ("first_k_dense_replace num_dense_layers mlp_layer_types", int, 0),
    "attention.shared_kv_layers": ("num_kv_shared_layers", int, 0),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input", int, 0),
    "attention.q_lora_rank": ("q_lora_rank", int, None),
}
# Each is true if the file has such a tensor.
_SWITCHES = {
    "attention_bias qkv_bias": "attn_q.bias",
    "use_qk_norm": "attn_q_norm",
    "use_expert_bias": "exp_probs_b",
    "use_conv_bias mamba_conv_bias": "ssm_conv1d.bias",
    "enable_moe_block": "ffn_gate_inp",
    "mamba_rms_norm": "ssm_norm",
}


class _Fields(dict[str, Any]):
    def __init__(self, architecture: Architecture) -> None:
        config = CONFIG_MAPPING[architecture.model_type]
        known = {field.name for field in dataclasses.fields(config)} | config.attribute_map.keys()
        self._known = known - architecture.fixed.keys()
        self._declared = self._known - (config.attribute_map.keys() - vars(config).keys())

    def has(self, name: str) -> bool:
        return name in self._known

    def spelling(self, names: str) -> str | None:
        return next((name for name in names.split() if name in self._declared), None)

    def offer(self, names: str, value: Any) -> None:
        if name := self.spelling(names):
            self[name] = value


def sizes_of(given: Section, file: GgufFile, architecture: Architecture) -> dict[str, Any]:
    fields = _Fields(architecture)
    blocks, predicting = given.take_size("block_count"), given.take("nextn_predict_layers", int, 0)
    if not 0 <= predicting < blocks:
        raise given.refusal("nextn_predict_layers", predicting)
    given.drop_last_layers(blocks, predicting)
    fields["num_hidden_layers"] = blocks - predicting
    fields["hidden_size"] = given.take_size("embedding_length")
    if fields.has("max_position_embeddings"):
        fields["max_position_embeddings"] = given.take_size("context_length")
    given.ignore("context_length")  # the converter makes one up for a model that has none

    _layers(given, fields, architecture)
    for key, names in _SIZES.items():
        _take(given, fields, key, names)
    for key, (names, kind, default) in _SETTINGS.items():
        if fields.spelling(names):
            fields.offer(names, kind(value) if (value := given.take(key, kind)) else default)
    for names, tensor in _SWITCHES.items():
        fields.offer(names, bool(file.layers_with(tensor)))
    fields.offer("attention_k_eq_v", file.layers_with("attn_k") != file.layers_with("attn_v"))
    fields.offer("vocab_size_per_layer_input", file.tensors["token_embd.weight"].shape[0])
    _experts(given, fields, file)
    _recurrence(given, fields, file)
    if fields.has("kv_lora_rank"):
        _latent_attention(given, fields)
    return dict(fields)


def _take(given: Section, fields: _Fields, key: str, names: str) -> None:
    if fields.spelling(names) and (size := given.take(key, int)) is not None:
        fields.offer(names, size)


def _layers(given: Section, fields: _Fields, architecture: Architecture) -> None:
    layers, is_hybrid = fields["num_hidden_layers"], architecture.recurrent_layer is not None
    mlp_sizes = []
    if fields.has(architecture.mlp_size):
        gaps, kinds = architecture.has_mlp_layers, 1 + fields.has("use_double_wide_mlp")
        mlp_sizes = given.take_by_layer("feed_forward_length", layers, gaps=gaps, kinds=kinds)
        fields[architecture.mlp_size] = min(filter(None, mlp_sizes))
        fields.offer("use_double_wide_mlp", len(set(mlp_sizes)) > 1)
    given.ignore("feed_forward_length")
    if not fields.has("num_attention_heads"):
        given.expect({"attention.head_count": (0,)})
        return

    heads = max(given.take_by_layer("attention.head_count", layers, gaps=is_hybrid))
    kv_heads = given.take_by_layer(
        "attention.head_count_kv", layers, heads, is_hybrid, 1 + architecture.has_local_heads
    )
    fields.update(num_attention_heads=heads, num_key_value_heads=max(kv_heads))
    fields["head_dim"] = given.take_size("attention.key_length", default=fields["hidden_size"] // heads)
    fields.offer("linear_num_heads", heads)
    if architecture.has_local_heads:
        fields["per_layer_config"] = {layer: {"num_key_value_heads": n} for layer, n in enumerate(kv_heads)}
    if is_hybrid:
        _kinds_of_layer(given, fields, architecture, kv_heads, mlp_sizes)


def _kinds_of_layer(
    given: Section, fields: _Fields, architecture: Architecture, kv_heads: list[int], mlp_sizes: list[int]
) -> None:
    layers = len(kv_heads)
    recurs = [count == 0 for count in kv_heads]
    if "full_attention_interval" in architecture.defaults:
        interval = given.take_size("full_attention_interval")
        recurs = given.take_list("attention.recurrent_layers", bool, layers) or [
            (layer + 1) % interval != 0 for layer in range(layers)
        ]
    kinds = [architecture.recurrent_layer if each else "full_attention" for each in recurs]
    if architecture.has_mlp_layers:
        kinds = ["mlp" if size else kind for size, kind in zip(mlp_sizes, kinds, strict=True)]
    fields.offer("layer_types layers_block_type", kinds)
    attending = [layer for layer in range(layers) if not recurs[layer]]
    fields.offer("attn_layer_indices", attending)
    _offer_period(fields, "attn_layer", attending)


def _offer_period(fields: _Fields, name: str, layers: list[int]) -> None:
    """If they have no period, the file will lack some tensor."""
    fields.offer(f"{name}_offset", layers[0] if layers else 0)
    fields.offer(f"{name}_period", layers[1] - layers[0] if layers[1:] else fields["num_hidden_layers"])


def _experts(given: Section, fields: _Fields, file: GgufFile) -> None:
    count = given.take("expert_count", int, 0)
    fields.offer(_EXPERTS, count)
    if count == 0:
        given.ignore("expert_*")
        return
    if not fields.spelling(_EXPERTS):
        raise given.refusal("expert_count", count)
    _take(given, fields, "expert_feed_forward_length", "moe_intermediate_size intermediate_size")
    used, groups = given.take_size("expert_used_count"), fields.get("n_group", 1)
    used_groups = fields.get("topk_group", 1)
    if count % groups or not 0 < used_groups <= groups or used > count // groups * used_groups:
        raise ValueError(f"it chooses {used} of {count} experts, from {used_groups} of {groups} groups")
    fields.offer("num_experts_per_tok top_k_experts", used)
    fields.offer("topk_method", "greedy" if groups == 1 else "group_limited_greedy")

    routing = file.layers_with("ffn_gate_inp")
    _offer_period(fields, "expert_layer", routing)
    layers = range(fields["num_hidden_layers"])
    fields.offer("mlp_layer_types", ["sparse" if layer in routing else "dense" for layer in layers])
    if "layers_block_type" in fields:
        fields["layers_block_type"] = [
            "moe" if layer in routing else fields["layers_block_type"][layer] for layer in layers
        ]


def _recurrence(given: Section, fields: _Fields, file: GgufFile) -> None:
    if not file.layers_with("ssm_a"):
        given.ignore("ssm.*")  # the dense members of a hybrid's family have them too
    elif file.layers_with("ssm_out"):
        inner, heads = given.take_size("ssm.inner_size"), given.take_size("ssm.time_step_rank")
        fields.offer("mamba_d_ssm", inner)
        fields.offer("expand mamba_expand", max(1, inner // fields["hidden_size"]))
        # For Mamba that key is what it says. Later mixers have a time step for each head.
        names = "num_heads mamba_num_heads mamba_n_heads linear_num_value_heads time_step_rank mamba_dt_rank"
        fields.offer(names, heads)
        fields.offer("mamba_head_dim mamba_d_head linear_value_head_dim head_dim", inner // heads)


def _latent_attention(given: Section, fields: _Fields) -> None:
    """Older files give a head's sizes by the plain keys. In newer ones those are the latent's."""
    rotated = given.take_size("rope.dimension_count")
    fields.update(
        kv_lora_rank=given.take_size("attention.kv_lora_rank"),
        qk_rope_head_dim=rotated,
        qk_nope_head_dim=given.take_size("attention.key_length_mla", default=fields["head_dim"]) - rotated,
        v_head_dim=given.take_size(
            "attention.value_length_mla", default=given.take("attention.value_length", int)
        ),
        head_dim=rotated,
        num_key_value_heads=fields["num_attention_heads"],
    )
