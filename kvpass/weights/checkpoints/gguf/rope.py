"""The rotary embedding of a GGUF file, as fields of a transformers config."""

import math
from collections.abc import Mapping
from typing import Any

from kvpass.weights.checkpoints.gguf.architectures import Architecture
from kvpass.weights.checkpoints.gguf.file import FileTensor
from kvpass.weights.checkpoints.gguf.metadata import Section

# These become a part of the config.
ROPE_TENSORS = _FACTORS, _LONG, _SHORT = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)
_STOPPED = 1e29
_YARN = {"beta_fast": float, "beta_slow": float, "truncate": bool}


def rope_fields(
    given: Section, tensors: Mapping[str, FileTensor], sizes: dict[str, Any], architecture: Architecture
) -> dict[str, Any]:
    head_size = sizes["head_dim"]
    size = given.take_size("rope.dimension_count", default=head_size)
    if size > head_size or (size < head_size and not architecture.partial_rope):
        raise ValueError(f"by rope.dimension_count it rotates only {size} of a head's {head_size} channels")
    if any(tensors[name].shape != (size // 2,) for name in ROPE_TENSORS if name in tensors):
        raise ValueError(f"its rotary factors are not {size // 2} numbers")
    if not given.take("rope.scaling.finetuned", bool, True) and architecture.finetuned_means_rope:
        raise given.refusal("rope.scaling.finetuned", False)

    base = given.take_size("rope.freq_base", float, 10000.0)
    rotary = _scaling(given, tensors, sizes["max_position_embeddings"]) | {"rope_theta": base}
    if architecture.partial_rope:
        rotary["partial_rotary_factor"] = size / head_size
    # Latent attention alone scales its scores by YaRN's factor.
    if "kv_lora_rank" in sizes and (multiplier := given.take("rope.scaling.yarn_log_multiplier", float)):
        rotary |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 6))
    if architecture.tiled_value_heads:
        given.ignore("rope.dimension_sections")  # a text has the same position on every axis
    given.expect({"rope.dimension_count_swa": (size,)})
    if architecture.local_rope_theta:
        local_base = given.take_size("rope.freq_base_swa", float, architecture.local_rope_theta)
        local = {"rope_type": "default", "rope_theta": local_base}
        return {"rope_parameters": {"full_attention": rotary, "sliding_attention": local}}
    given.expect({"rope.freq_base_swa": (base,)})

    # Some configs keep this beside the rest, and would put their own default in its place.
    fields = {name: rotary[name] for name in ("original_max_position_embeddings",) if name in rotary}
    if architecture.has_nope_layers and (
        rotates := given.take_list("attention.rope_pattern", bool, sizes["num_hidden_layers"])
    ):
        fields["no_rope_layers"] = list(map(int, rotates))  # despite the name, 1 is a layer that rotates
    return {"rope_parameters": rotary} | fields


def _scaling(given: Section, tensors: Mapping[str, FileTensor], length: int) -> dict[str, Any]:
    kind = given.take("rope.scaling.type", str, "linear")
    factor = given.take("rope.scaling.factor", float, given.take("rope.scale_linear", float)) or 1.0
    original = given.take("rope.scaling.original_context_length", int) or length
    magnitude = given.take_size("rope.scaling.attn_factor", float, 1.0)
    if factor < 0:
        raise given.refusal("rope.scaling.factor", factor)
    given.expect({"rope.scaling.alpha": (0,)})

    if tensors.keys() & ROPE_TENSORS:
        if factor != 1:
            raise given.refusal("rope.scaling.factor", factor)
        if _FACTORS in tensors and magnitude == 1 and (share := _rotating_share(tensors[_FACTORS])):
            return {"rope_type": "proportional", "partial_rotary_factor": share}
        # longrope divides each frequency by its own factor, which is all that Llama 3's scaling does too.
        short, long = (tensors[_FACTORS],) * 2 if _FACTORS in tensors else (tensors[_SHORT], tensors[_LONG])
        original = length if _FACTORS in tensors else original
        return {
            "rope_type": "longrope",
            "short_factor": short.data.float().tolist(),
            "long_factor": long.data.float().tolist(),
            "original_max_position_embeddings": original,
            "factor": length / original,
            "attention_factor": magnitude,
        }
    if kind not in ("none", "linear", "yarn"):
        raise given.refusal("rope.scaling.type", kind)
    if kind == "yarn" and factor != 1:
        given.expect({"rope.scaling.yarn_ext_factor": (1,)})
        yarn = {name: given.take(f"rope.scaling.yarn_{name}", of) for name, of in _YARN.items()}
        yarn["attention_factor"] = None if magnitude == 1 else magnitude * (1 + 0.1 * math.log(factor))
        result = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        return result | {name: value for name, value in yarn.items() if value is not None}
    if magnitude != 1:
        raise given.refusal("rope.scaling.attn_factor", magnitude)
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    return {"rope_type": "linear", "factor": factor}


def _rotating_share(factors: FileTensor) -> float | None:
    """If the factors leave the first frequencies as they are, and stop the others."""
    values = factors.data.float()
    count = int((values == 1).sum())
    return count / len(values) if count < len(values) and (values[count:] >= _STOPPED).all() else None
