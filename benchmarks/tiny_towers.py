"""A tiny model of any image-text-to-text type, and guesses at what its processor would give it."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from benchmarks.tiny_configs import VOCABULARY, tiny_configs

_SIDE, _PATCH = 48, 4
_ACROSS = _SIDE // _PATCH
_WIDTHS = "out_hidden_size projection_dim text_hidden_size output_dim vision_output_dim projector_input_dim"
_WIDTHS += " projector_output_dim output_proj_dims projector_hidden_size mm_embed_dim"
_TOWER: dict[str, Any] = dict.fromkeys(_WIDTHS.split(), 64) | {
    "image_size": _SIDE,
    "patch_size": _PATCH,
    "mm_tokens_per_image": 16,
    "image_grid_pinpoints": [[_SIDE, _SIDE], [_SIDE, 2 * _SIDE]],
    "deepstack_visual_indexes": [0, 1],
    "fullatt_block_indexes": [1],
    "vision_feature_layer": -1,
}
_OF_TYPE: dict[str, dict[str, Any]] = {
    "gemma4": {
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 1,
            "patch_size": _PATCH,
        },
        "use_bidirectional_attention": "vision",
    },
    "llama4": {"vision_config": {"intermediate_size": 256}},
    "qwen3_vl_moe": {"sliding_window": ...},
    "kimi_k25": {"projection_hidden_size": 64},
}


def tiny_image_configs(model_type: str) -> Iterator[PreTrainedConfig]:
    for config in tiny_configs(model_type, _TOWER | _OF_TYPE.get(model_type, {})):
        special = (name for name in vars(config) if name.endswith(("token_id", "token_index")))
        for number, name in enumerate(name for name in special if name[:3] not in ("pad", "bos", "eos")):
            setattr(config, name, VOCABULARY - 1 - number)
        rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
        if "rope_theta" in rope and ("mrope_section" in rope or hasattr(config, "video_token_id")):
            rope |= {"partial_rotary_factor": 1.0, "mrope_section": [3, 3, 2], "rope_theta": 100.0}
        yield config


def image_prompts(model: PreTrainedModel) -> Iterator[dict[str, Tensor]]:
    """Two left-padded rows, each with an image that lies across the end of a block."""
    taken = inspect.signature(model.forward).parameters
    for guess in _pixels():
        given = {name: value for name, value in guess.items() if name in taken}
        try:
            with torch.no_grad():
                features = model.base_model.get_image_features(**given, return_dict=True).pooler_output
            count = sum(part.shape[:-1].numel() for part in features) // 2
        except Exception:  # a tower raises what it likes at a wrong guess
            continue
        ids = torch.randint(5, VOCABULARY - 20, (2, 70 + count), generator=torch.Generator().manual_seed(0))
        ids[:, 60 : 60 + count] = model.config.image_token_id
        mask = (torch.arange(ids.shape[1]) >= torch.tensor([[0], [9]])).long()
        types = {
            name: (ids == model.config.image_token_id).long() for name in taken if name.endswith("type_ids")
        }
        yield {"input_ids": ids * mask, "attention_mask": mask, **types, **given}


def _pixels() -> Iterator[dict[str, Tensor]]:
    """Of two images: whole, in tiles, or in patches."""

    def values(*shape: int) -> dict[str, Tensor]:
        return {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0))}

    sizes, patches = {"image_sizes": torch.full((2, 2), _SIDE)}, _ACROSS**2
    for tiles in ((), (1,), (2,)):
        yield values(2, *tiles, 3, _SIDE, _SIDE)
        yield values(2, *tiles, 3, _SIDE, _SIDE) | sizes
    yield values(2, 1, 3, _SIDE, _SIDE) | {"pixel_attention_mask": torch.ones(2, 1, _SIDE, _SIDE).long()}
    grid = {
        "image_grid_thw": torch.tensor([[1, _ACROSS, _ACROSS]] * 2),
        "image_merge_sizes": torch.tensor([2, 2]),
    }
    for patch in ((6 * _PATCH**2,), (3 * _PATCH**2,), (3, _PATCH, _PATCH)):
        yield values(2 * patches, *patch) | grid
    yield values(2, patches, 3 * _PATCH**2) | {
        "image_position_ids": torch.tensor([list(itertools.product(range(_ACROSS), repeat=2))] * 2),
        "spatial_shapes": torch.full((2, 2), _ACROSS),
        "pixel_attention_mask": torch.ones(2, patches, dtype=torch.long),
    }
