"""What a GGUF file calls each of a model's tensors."""

import re

from gguf import MODEL_ARCH_NAMES, get_tensor_name_map
from transformers import PreTrainedModel

# A file may have any of these whole or as its parts, and so may a model.
_PARTS = {
    "attn_qkv": "attn_q attn_k attn_v",
    "attn_qkv_gate": "attn_qkv attn_gate",
    "attn_kv_b": "attn_k_b attn_v_b",
    "ffn_gate_up": "ffn_gate ffn_up",
    "ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps",
    "ffn_gate_up_shexp": "ffn_gate_shexp ffn_up_shexp",
    "ssm_beta_alpha": "ssm_beta ssm_alpha",
    "ssm_conv1d": "ssm_conv1d_q ssm_conv1d_k ssm_conv1d_v",
}
# The `gguf` package knows the names in safetensors files. In a loaded model, these tensors have others.
_IN_LAYERS = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.up_proj": "ffn_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "expert_bias": "exp_probs_b.bias",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight ffn_gate_up.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight ffn_down.weight",
    "sinks": "attn_sinks.weight",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "conv1d.weight": "ssm_conv1d.weight",
    "f_a_proj.weight": "ssm_f_a.weight",
    "f_b_proj.weight": "ssm_f_b.weight",
    "in_proj_qkvz.weight": "ssm_in.weight attn_qkv_gate.weight",
}


def names_in_file(kind: str, skeleton: PreTrainedModel) -> dict[str, list[str]]:
    """For each of the model's tensors, the names that it may have."""
    (architecture,) = (key for key, name in MODEL_ARCH_NAMES.items() if name == kind)
    table = get_tensor_name_map(architecture, skeleton.config.num_hidden_layers)

    def names_of(own: str) -> list[str]:
        if layer := re.search(r"\.(\d+)\.", own):
            for ending, names in _IN_LAYERS.items():
                if own.endswith(f".{ending}"):
                    return [f"blk.{layer[1]}.{name}" for name in names.split()]
        if own == "lm_head.weight":
            return ["output.weight"]
        inner = own.removeprefix(f"{skeleton.base_model_prefix}.")
        found = (table.get_name(name, (".weight", ".bias")) for name in (own, inner, f"backbone.{inner}"))
        return [next(filter(None, found), own)]

    return {own: names_of(own) for own in skeleton.state_dict()}


def stem_of(name: str) -> str:
    """Without its layer, and without whether it is a weight or a bias."""
    return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)


def parts_of(name: str) -> list[str]:
    return [name.replace(stem_of(name), part) for part in _PARTS.get(stem_of(name), "").split()]
