"""What a GGUF file leaves unsaid about each architecture, as llama.cpp and its converter fix it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gguf import ExpertGatingFuncType


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # Rotary pairs lie side by side in the rows of Q and K, not half a head apart.
    interleaved_rope: bool = False
    interleaved_gate: bool = False  # the model alternates the rows of its experts' gate and up
    transposed_experts: bool = False  # in the model
    qkv_by_head: bool = False  # the model has a head's query, key and value side by side
    has_rope: bool = True
    partial_rope: bool = False  # transformers can rotate only some of a head's channels
    has_nope_layers: bool = False
    finetuned_means_rope: bool = False  # rope.scaling.finetuned = false turns the rotation off
    rstrip_special_tokens: bool = False  # a chat's special tokens swallow the white space after them
    overflows_fp16: bool = False
    norm_offset: float = 0.0  # what was added to each norm's weights
    epsilon: str = "rms_norm_eps"  # the field that its norms read
    mlp_size: str = "intermediate_size"  # the field that its MLPs read
    # More metadata: the config's field for each key, and its value where the file has 0.
    keys: Mapping[str, tuple[str, float | None]] = field(default_factory=dict)
    attention_scale: str | None = None  # the field for attention.scale
    # The field that scales the queries. It is the head size, or at this many layers the width over the heads.
    query_scale: tuple[str, int] | None = None
    window_period: int | None = None  # unless the file says otherwise, one layer in so many has no window
    default_window: int = 0
    local_rope_theta: float | None = None  # of windowed layers, if they have their own
    recurrent_layer: str | None = None  # the config's name for a layer with no KV heads
    has_mlp_layers: bool = False  # a layer is a mixer or an MLP, not both
    has_local_heads: bool = False  # windowed layers have their own head size and number of KV heads
    # A recurrent layer's value heads go round its key heads. In the model, one key head's are adjacent.
    tiled_value_heads: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of keys; all that a key with no field may be
    fixed: Mapping[str, Any] = field(default_factory=dict)  # fields that no key sets
    # What it is instead if the file has this kind of tensor, or this value for this key.
    variant: "tuple[str | tuple[str, Any], Architecture] | None" = None

    def unless(self, sign: str | tuple[str, Any], **changes: Any) -> "Architecture":
        return replace(self, variant=(sign, replace(self, **changes)))


_CAPS = {key: (key, None) for key in ("attn_logit_softcapping", "final_logit_softcapping")}
_MULTIPLIERS = {
    "embedding_scale": ("embedding_multiplier", 1.0),
    "residual_scale": ("residual_multiplier", 1.0),
    "logit_scale": ("logits_scaling", 1.0),
}
_SIGMOID = {"expert_gating_func": ExpertGatingFuncType.SIGMOID}
_NORMALISED = {"expert_weights_norm": True}
_GRANITE = Architecture(
    "granite",
    interleaved_rope=True,
    finetuned_means_rope=True,
    keys=_MULTIPLIERS,
    attention_scale="attention_multiplier",
)
_QWEN3_NEXT = Architecture(
    "qwen3_next",
    partial_rope=True,
    norm_offset=1,
    recurrent_layer="linear_attention",
    defaults=_NORMALISED | {"full_attention_interval": 4},
)
_LFM2 = Architecture("lfm2", epsilon="norm_eps", recurrent_layer="conv")
_HYBRID = Architecture("jamba", has_rope=False, recurrent_layer="linear_attention")
_NEMOTRON_H = replace(
    _HYBRID,
    model_type="nemotron_h",
    interleaved_rope=True,
    epsilon="layer_norm_epsilon",
    has_mlp_layers=True,
    defaults=_SIGMOID,
)
_NO_ROPE = Architecture("mamba", has_rope=False, epsilon="layer_norm_epsilon")

ARCHITECTURES = {
    "llama": Architecture("llama", interleaved_rope=True).unless("ffn_gate_inp", model_type="mixtral"),
    "smollm3": Architecture("smollm3", interleaved_rope=True, has_nope_layers=True),
    "granite": _GRANITE,
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "phi3": Architecture(
        "phi3",
        partial_rope=True,
        rstrip_special_tokens=True,
        keys={"attention.sliding_window": ("sliding_window", None)},
    ),
    "gemma": Architecture("gemma", norm_offset=1),
    "gemma2": Architecture(
        "gemma2",
        overflows_fp16=True,
        norm_offset=1,
        keys=_CAPS,
        query_scale=("query_pre_attn_scalar", 46),
        window_period=2,
        default_window=4096,
    ),
    "gemma3": Architecture(
        "gemma3_text",
        overflows_fp16=True,
        norm_offset=1,
        keys=_CAPS,
        query_scale=("query_pre_attn_scalar", 62),
        window_period=6,
        local_rope_theta=10000.0,
    ),
    "gemma4": Architecture(
        "gemma4_text",
        overflows_fp16=True,
        keys={"final_logit_softcapping": _CAPS["final_logit_softcapping"]},
        window_period=6,
        local_rope_theta=10000.0,
        has_local_heads=True,
    ),
    "gpt2": Architecture("gpt2", epsilon="layer_norm_epsilon", mlp_size="n_inner"),
    "bloom": replace(
        _NO_ROPE, model_type="bloom", qkv_by_head=True, defaults={"attention.max_alibi_bias": 8}
    ),
    # Mixtures of experts.
    "qwen2moe": Architecture("qwen2_moe"),
    "qwen3moe": Architecture("qwen3_moe", defaults=_NORMALISED),
    "olmoe": Architecture("olmoe"),
    "granitemoe": replace(_GRANITE, model_type="granitemoe").unless(
        "ffn_up_shexp", model_type="granitemoeshared"
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        transposed_experts=True,
        interleaved_gate=True,
        overflows_fp16=True,
        window_period=2,
        defaults={"rope.scaling.yarn_truncate": False},
    ),
    "glm4moe": Architecture("glm4_moe", partial_rope=True, defaults=_SIGMOID),
    "deepseek2": Architecture("deepseek_v2", fixed={"norm_topk_prob": False}).unless(
        "exp_probs_b", model_type="deepseek_v3", defaults=_SIGMOID, fixed={}
    ),
    "llama4": Architecture(
        "llama4_text",
        transposed_experts=True,
        has_nope_layers=True,
        mlp_size="intermediate_size_mlp",
        defaults=_SIGMOID | {"attention.sliding_window": 8192},
        fixed={"use_qk_norm": True},
    ).unless(("expert_count", 128), fixed={"use_qk_norm": False}),
    # With recurrent layers.
    "qwen3next": _QWEN3_NEXT,
    "qwen35": replace(_QWEN3_NEXT, model_type="qwen3_5_text", tiled_value_heads=True),
    "qwen35moe": replace(_QWEN3_NEXT, model_type="qwen3_5_moe_text", tiled_value_heads=True),
    "lfm2": replace(_LFM2, fixed={"block_auto_adjust_ff_dim": False}),
    "lfm2moe": replace(_LFM2, model_type="lfm2_moe", defaults=_SIGMOID | _NORMALISED),
    "granitehybrid": replace(
        _HYBRID, model_type="bamba", interleaved_rope=True, has_rope=True, partial_rope=True
    ).unless(
        ("rope.scaling.finetuned", False),
        model_type="granitemoehybrid",
        has_rope=False,
        keys=_MULTIPLIERS,
        attention_scale="attention_multiplier",
    ),
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    # Its multipliers are folded into the weights.
    "falcon-h1": Architecture("falcon_h1", fixed={"mamba_norm_before_gate": False}),
    "kimi-linear": replace(_HYBRID, model_type="kimi_linear", defaults=_SIGMOID | _NORMALISED),
    "jamba": _HYBRID,
    "mamba": _NO_ROPE.unless(
        ("ssm.dt_b_c_rms", True), model_type="falcon_mamba", defaults={"ssm.dt_b_c_rms": True}
    ),
    "mamba2": replace(_NO_ROPE, model_type="mamba2"),
}
