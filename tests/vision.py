"""Tiny random-weight models with a vision tower, and what their processors would give them."""

import copy
from itertools import chain

import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    CLIPImageProcessorPil,
    LlavaProcessor,
)

import kvpass

import tiny

IMAGE, VIDEO, START = 130, 129, 128
_TEXT = {name: value for name, value in tiny.COMMON.items() if name != "eos_token_id"}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
_QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 4, "initializer_range": 0.2}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
_QWEN = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_CONFIGS = {
    "llava": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model"},
        "image_token_index": IMAGE,
    },
    "idefics3": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _TOWER,
        "image_token_id": IMAGE,
        "scale_factor": 1,
        "pad_token_id": tiny.PAD,
    },
    "gemma3": {
        "text_config": _TEXT | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _TOWER,
        "image_token_index": IMAGE,
        "mm_tokens_per_image": 16,
    },
    # Its image tokens see each other only in the window, and each layer reads the tokens' ids again.
    "gemma4": {
        "text_config": _TEXT
        | {
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention"],
            "global_head_dim": 16,
        }
        | {
            "use_bidirectional_attention": "vision",
            "vocab_size_per_layer_input": tiny.VOCABULARY,
            "hidden_size_per_layer_input": 8,
        },
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2, "position_embedding_size": 8},
        "image_token_id": IMAGE,
    },
    "qwen2_5_vl": _QWEN
    | {
        "text_config": _TEXT | {"rope_parameters": _AXES},
        "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": _QWEN
    | {
        "text_config": _TEXT | {"rope_parameters": _AXES},
        "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": _QWEN
    | {
        "text_config": _TEXT
        | _HYBRID
        | {"rope_parameters": _AXES | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
        "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16},
    },
}
KINDS = list(_CONFIGS)


def model(kind="llava", dtype=torch.float32, **text):
    settings = copy.deepcopy(_CONFIGS[kind])
    settings["text_config"] |= text
    torch.manual_seed(0)
    made = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **settings), dtype=dtype).eval()
    made.generation_config.eos_token_id, made.generation_config.pad_token_id = None, tiny.PAD
    with torch.no_grad():
        # Some start as zeros, and would hide the image.
        for parameter in made.parameters():
            if parameter.dim() == 1 or parameter.std() < 0.05:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return made


def pair(kind="llava", dtype=torch.float32, options=None, **text):
    baseline = model(kind, dtype, **text)
    return kvpass.optimize(copy.deepcopy(baseline), **{"strict": True} | (options or {})), baseline


_TEMPLATE = tiny.CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}",
)


def saved_for_chat(folder):
    """A LLaVA with its processor, whose template reads only lists of parts."""
    (tokenizer := tiny.byte_tokenizer(None)).add_special_tokens({"extra_special_tokens": ["<image>"]})
    made = model(vocab_size=len(tokenizer))
    made.config.image_token_index, made.generation_config.eos_token_id = len(tokenizer) - 1, tiny.END
    made.save_pretrained(folder)
    images = CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    LlavaProcessor(images, tokenizer, 4, "default", _TEMPLATE, num_additional_image_tokens=1).save_pretrained(
        folder
    )
    return folder


def picture(seed=0, mode="RGB"):
    pixels = torch.randint(256, (20, 28, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return Image.fromarray(pixels.numpy()).convert(mode)


def reply(folder, *turns):
    """Of unoptimized transformers. A turn is a role, and then its texts and its images' paths."""

    def part(given):
        return (
            {"type": "text", "text": given}
            if isinstance(given, str)
            else {"type": "image", "path": str(given)}
        )

    processor, chat = (
        AutoProcessor.from_pretrained(folder),
        [{"role": role, "content": [*map(part, parts)]} for role, *parts in turns],
    )
    given = processor.apply_chat_template(
        chat,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"add_special_tokens": False},
    )
    ids = AutoModelForImageTextToText.from_pretrained(folder).generate(**given, max_new_tokens=12)
    return processor.decode(ids[0, given["input_ids"].shape[1] :], skip_special_tokens=True)


def inputs(kind, *rows, side="left"):
    """A row is a list of parts: a number of tokens of text, or a text that names an image."""
    texts, images = [], []
    for row in rows:
        texts.append([])
        images.append([])
        for number, part in enumerate(row):
            if isinstance(part, int):
                texts[-1] += [token % (START - 3) + 3 for token in tiny.text(300, seed=number)[:part]]
            else:
                pixels, count = _image(kind, part)
                texts[-1] += [START, *[IMAGE] * count]
                images[-1].append(pixels)
    ids = pad_sequence(list(map(torch.tensor, texts)), True, padding_value=-1, padding_side=side)
    given, flat = (
        {"input_ids": ids.clamp(min=tiny.PAD), "attention_mask": (ids >= 0).long()},
        [*chain(*images)],
    )
    if "gemma" in kind or "qwen" in kind:
        given["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE).long()
    if not flat:
        return given
    if "qwen" in kind:
        grids = torch.tensor([[1, *pixels.shape[:2]] for pixels in flat])
        return given | {
            "pixel_values": torch.cat([pixels.flatten(0, 1) for pixels in flat]),
            "image_grid_thw": grids,
        }
    if kind == "gemma4":
        places = torch.cartesian_prod(torch.arange(8), torch.arange(8)).expand(len(flat), -1, -1)
        return given | {
            "pixel_values": torch.stack(flat).view(-1, 16, 48).repeat(1, 4, 1),
            "image_position_ids": places,
        }
    if kind == "idefics3":
        tiles = pad_sequence([torch.stack(own) if own else torch.zeros(0, 3, 16, 16) for own in images], True)
        return given | {"pixel_values": tiles, "pixel_attention_mask": torch.ones_like(tiles[:, :, 0]).long()}
    return given | {"pixel_values": torch.stack(flat)}


def _image(kind, name):
    """Its pixels, and how many tokens it takes."""
    generator = torch.Generator().manual_seed(sum(map(ord, name)))
    if "qwen" not in kind:
        return torch.randn(3, 16, 16, generator=generator), 16
    height = 4 + 2 * len(name)
    return torch.randn(height, 8, 3 * 2 * 4 * 4, generator=generator), 2 * height
