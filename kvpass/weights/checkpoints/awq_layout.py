"""AutoAWQ's GEMM layout, read and written."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvpass.weights.checkpoints.checkpoint import Quantised
from kvpass.weights.checkpoints.grouped import fields_of, grouped, require_shape

MARK = ".qweight"
# The output that each half byte of a word holds, from the lowest up.
_OUTPUTS = [0, 2, 4, 6, 1, 3, 5, 7]


def check_settings(settings: dict[str, Any]) -> None:
    # transformers now writes `format` for `version`, and `quant_config.json` has the older names.
    layout = str(settings.get("format") or settings.get("version") or "gemm")
    if layout.lower() != "gemm":
        raise ValueError(f"its AWQ layout is {layout}, and only GEMM is supported")
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise ValueError(f"its AWQ weights have {bits} bits, and only 4 are supported")


def take(tensors: dict[str, Any], module: str, settings: dict[str, Any]) -> Quantised:
    """Removes a module's tensors, and returns the matrix that they hold."""
    words, zeros, scales = (tensors.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
    inputs, outputs = words.shape[0], 8 * words.shape[1]
    group = settings.get("group_size", settings.get("q_group_size", 128))
    group = group if group > 0 else inputs
    groups = -(-inputs // group)
    require_shape(f"{module}.qweight", words, (inputs, outputs // 8), torch.int32)
    require_shape(f"{module}.qzeros", zeros, (groups, outputs // 8), torch.int32)
    require_shape(f"{module}.scales", scales, (groups, outputs))
    return grouped((outputs, inputs), 4, group, partial(_rows, words), scales.T, partial(_rows, zeros))


def _rows(words: Tensor, rows: slice) -> Tensor:
    fields = fields_of(words[:, rows.start // 8 : rows.stop // 8], 4).T.unflatten(0, (-1, 8))
    return fields[:, [_OUTPUTS.index(output) for output in range(8)]].flatten(0, 1)


def tensors_for(module: str, codes: Tensor, scales: Tensor, zero_points: Tensor) -> dict[str, Tensor]:
    """Each argument has a row for each output."""

    def words(fields: Tensor) -> Tensor:
        ordered = fields.to(torch.uint8).T.unflatten(1, (-1, 8))[..., _OUTPUTS].flatten(1)
        return (ordered[:, 0::2] | ordered[:, 1::2] << 4).contiguous().view(torch.int32)

    parts = {"qweight": words(codes), "qzeros": words(zero_points), "scales": scales.half().T.contiguous()}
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
