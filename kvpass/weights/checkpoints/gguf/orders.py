"""Where in a GGUF file's tensor each of the model's rows and columns lies, if the converter moved it."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvpass.weights.checkpoints.gguf.architectures import Architecture


def row_order(stem: str, rows: int, config: PreTrainedConfig, architecture: Architecture) -> Tensor | None:
    """Of one expert's rows, if it is a stack."""
    places = torch.arange(rows, device="cpu")
    if stem in ("attn_q", "attn_k") and architecture.interleaved_rope:
        # In each head, the file's rows 2i and 2i + 1 are the model's rows i and i + head_dim / 2.
        return places.view(-1, config.head_dim // 2, 2).mT.flatten()
    if stem == "ffn_gate_up_exps" and architecture.interleaved_gate:
        return _by_group(places, [rows // 2] * 2, rows // 2)
    if stem == "attn_qkv" and architecture.qkv_by_head:
        return _by_group(places, [rows // 3] * 3, config.num_attention_heads)
    if stem == "attn_qkv_gate":
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        return _by_group(places, [keys, keys, *[rows // 2 - keys] * 2], config.linear_num_key_heads)
    if stem in ("attn_qkv", "attn_gate", "ssm_conv1d") and architecture.tiled_value_heads:
        return _untiled(places, config, config.linear_value_head_dim)
    if stem in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") and architecture.tiled_value_heads:
        return _untiled(places, config, 1)
    return None


def column_order(
    stem: str, columns: int, config: PreTrainedConfig, architecture: Architecture
) -> Tensor | None:
    if stem == "ssm_out" and architecture.tiled_value_heads:
        return _untiled(torch.arange(columns, device="cpu"), config, config.linear_value_head_dim)
    return None


def _by_group(places: Tensor, sizes: list[int], groups: int) -> Tensor:
    """The file has sections of these sizes. The model has a piece of each for one group after another."""
    return torch.cat([section.view(groups, -1) for section in places.split(sizes)], 1).flatten()


def _untiled(places: Tensor, config: PreTrainedConfig, head_size: int) -> Tensor | None:
    """The value heads come last."""
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    others, values = places.split([len(places) - heads * head_size, heads * head_size])
    tiles = [key_heads * head_size] * (heads // key_heads)
    return torch.cat([others, _by_group(values, tiles, key_heads)]) if heads > key_heads else None
