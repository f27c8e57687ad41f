"""What a GGUF file leaves unsaid about each architecture, as llama.cpp and its converter fix it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # Rotary pairs lie side by side in the rows of Q and K, not half a head apart.
    interleaved_rope: bool = False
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


_CAPS = {key: (key, None) for key in ("attn_logit_softcapping", "final_logit_softcapping")}
_MULTIPLIERS = {
    "embedding_scale": ("embedding_multiplier", 1.0),
    "residual_scale": ("residual_multiplier", 1.0),
    "logit_scale": ("logits_scaling", 1.0),
}

ARCHITECTURES = {
    "llama": Architecture("llama", interleaved_rope=True),
    "smollm3": Architecture("smollm3", interleaved_rope=True, has_nope_layers=True),
    "granite": Architecture(
        "granite",
        interleaved_rope=True,
        finetuned_means_rope=True,
        keys=_MULTIPLIERS,
        attention_scale="attention_multiplier",
    ),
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
    "gpt2": Architecture("gpt2", epsilon="layer_norm_epsilon", mlp_size="n_inner"),
}
