"""AutoAWQ's GEMM layout, read and written."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvpass.weights.checkpoints.checkpoint import Quantised
from kvpass.weights.checkpoints.grouped import Layout, Parts, Settings, fields_of, grouped

# The output that each half byte of a word holds, from the lowest up.
_OUTPUTS = [0, 2, 4, 6, 1, 3, 5, 7]


def check_settings(settings: Settings) -> None:
    # transformers now writes `format` for `version`, and `quant_config.json` has the older names.
    layout = str(settings.get("format") or settings.get("version") or "gemm")
    if layout.lower() != "gemm":
        raise ValueError(f"its AWQ layout is {layout}, and only GEMM is supported")
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise ValueError(f"its AWQ weights have {bits} bits, and only 4 are supported")


def _matrix(parts: Parts, settings: Settings) -> Quantised:
    inputs, outputs = len(parts[".qweight"]), 8 * parts[".qweight"].shape[-1]
    group: Any = settings.get("group_size", settings.get("q_group_size", 128))
    group = group if group > 0 else inputs
    groups = -(-inputs // group)
    words = parts.require(".qweight", (inputs, outputs // 8), torch.int32)
    zeros = parts.require(".qzeros", (groups, outputs // 8), torch.int32)
    scales = parts.require(".scales", (groups, outputs))
    return grouped((outputs, inputs), 4, group, partial(_rows, words), scales.T, partial(_rows, zeros))


LAYOUT = Layout((".qweight", ".qzeros", ".scales"), _matrix)


def _rows(words: Tensor, rows: slice) -> Tensor:
    fields = fields_of(words[:, rows.start // 8 : rows.stop // 8], 4).T.unflatten(0, (-1, 8))
    return fields[:, [_OUTPUTS.index(output) for output in range(8)]].flatten(0, 1)


def tensors_for(module: str, codes: Tensor, scales: Tensor, zero_points: Tensor) -> dict[str, Tensor]:
    """Each argument has a row for each output, and may have a first dimension for experts."""

    def words(fields: Tensor) -> Tensor:
        ordered = fields.to(torch.uint8).mT.unflatten(-1, (-1, 8))[..., _OUTPUTS].flatten(-2)
        return (ordered[..., 0::2] | ordered[..., 1::2] << 4).contiguous().view(torch.int32)

    parts = {"qweight": words(codes), "qzeros": words(zero_points), "scales": scales.half().mT.contiguous()}
    return {f"{module}.{name}": tensor for name, tensor in parts.items()}


def settings_for(group: int, left_out: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": group,
        "zero_point": True,
        "modules_to_not_convert": left_out or None,
    }
