"""What a GGUF file leaves unsaid about each architecture, as llama.cpp and its converter fix it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # Rotary pairs lie side by side in the rows of Q and K, not half a head apart.
    interleaves_rotary: bool = False
    rotates_in_part: bool = False  # transformers can rotate only some of a head's channels
    markers_take_spaces: bool = False  # a chat's special tokens swallow the white space after them
    overflows_fp16: bool = False
    norm_offset: float = 0.0  # what was added to each norm's weights
    keys: Mapping[str, str] = field(default_factory=dict)  # more metadata, and the config's field for each
    # The field that scales the queries. It is the head size, or at this many layers the width over the heads.
    query_scale: tuple[str, int] | None = None
    local_rotary_base: float | None = None  # of windowed layers, if they have their own


_WINDOW = {"attention.sliding_window": "sliding_window"}
_CAPS = {
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}

ARCHITECTURES = {
    "llama": Architecture("llama", interleaves_rotary=True),
    "smollm3": Architecture("smollm3", interleaves_rotary=True),
    "granite": Architecture("granite", interleaves_rotary=True, keys=_MULTIPLIERS),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "phi3": Architecture("phi3", rotates_in_part=True, markers_take_spaces=True, keys=_WINDOW),
    "gemma": Architecture("gemma", norm_offset=1),
    "gemma2": Architecture(
        "gemma2",
        overflows_fp16=True,
        norm_offset=1,
        keys=_WINDOW | _CAPS,
        query_scale=("query_pre_attn_scalar", 46),
    ),
    "gemma3": Architecture(
        "gemma3_text",
        overflows_fp16=True,
        norm_offset=1,
        keys=_WINDOW | _CAPS,
        query_scale=("query_pre_attn_scalar", 62),
        local_rotary_base=10000.0,
    ),
    "gpt2": Architecture("gpt2", keys={"feed_forward_length": "n_inner"}),
}
