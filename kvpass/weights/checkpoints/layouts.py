"""Finds the quantised matrices among the tensors of a safetensors checkpoint."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvpass.errors import KVPassError
from kvpass.weights.checkpoints import awq_layout, compressed_layout, float4, float8, gptq_layout
from kvpass.weights.checkpoints.checkpoint import Quantised, wrap_errors
from kvpass.weights.checkpoints.grouped import Layout, Parts, Settings
from kvpass.weights.checkpoints.joining import joined
from kvpass.weights.checkpoints.source import Source, read_json
from kvpass.weights.origin import releasing

# For each method: what checks its settings, and the layouts that its matrices may have.
_METHODS: dict[str, tuple[Callable[[Settings], None], list[Layout]]] = {
    "awq": (awq_layout.check_settings, [awq_layout.LAYOUT]),
    "compressed-tensors": (compressed_layout.check_settings, compressed_layout.LAYOUTS),
    "fbgemm_fp8": (float8.check_settings, [float8.LAYOUT]),
    "fp8": (float8.check_settings, [float8.LAYOUT]),
    "gptq": (gptq_layout.check_settings, [gptq_layout.LAYOUT]),
    "mxfp4": (lambda settings: None, [float4.BLOCKS_LAYOUT]),
}
# Where a method's early releases wrote their settings.
SETTINGS_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}
_OTHER_VERSION = "Choose a 16-bit, FP8, MXFP4, GPTQ, AWQ (GEMM, 4 bits) or GGUF version of the model."


def checked_settings(settings: Any, file: Path) -> Settings:
    with wrap_errors(f"The quantisation in {file} is not supported", _OTHER_VERSION):
        if (method := str(settings.get("quant_method")).lower()) not in _METHODS:
            raise ValueError(f"its method is {method}")
        _METHODS[method][0](settings)
    return settings | {"quant_method": method}


def completed_settings(source: Source, settings: Settings | None, names: Collection[str]) -> Settings | None:
    """With those of a file of their own. GPTQ's config.json may lack some that its file has."""
    if not any(name.endswith(".qweight") for name in names):
        return settings
    for method, name in SETTINGS_FILES.items():
        if (not settings or settings["quant_method"] == method == "gptq") and (file := source.find(name)):
            return checked_settings({"quant_method": method} | read_json(file) | (settings or {}), file)
    return settings


def with_matrices(
    source: Source,
    stored: Mapping[str, Tensor],
    settings: Settings | None,
    transposed: Collection[str],
    release: Callable[[], None],
) -> dict[str, Tensor | Quantised]:
    """Each matrix takes the place of its tensors. The model keeps the `transposed` ones so."""
    tensors: dict[str, Any] = dict(stored)
    problem = f"The quantised weights of {source.name} do not fit its config.json"
    with wrap_errors(problem, "Check that the files belong together."):
        for layout in _METHODS[settings["quant_method"]][1] if settings else ():
            marks = [name for name, tensor in stored.items() if layout.is_mark(name, tensor)]
            for mark in releasing(marks, release):
                stem = mark.removesuffix(layout.parts[0])
                parts = {part: tensors.pop(stem + part) for part in layout.parts if stem + part in tensors}
                name = stem + layout.name
                tensors[name] = _matrices(layout, Parts(stem, parts, name in transposed), settings or {})
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor):
            _check_is_plain(source, name, tensor, settings)
    return tensors


def _matrices(layout: Layout, parts: Parts, settings: Settings) -> Quantised:
    """One, or a stack if the tensors have a first dimension for the experts."""
    if (mark := parts[layout.parts[0]]).dim() != layout.dimensions + 1:
        return layout.matrix(parts, settings)
    if not mark.numel():
        raise ValueError(f"{parts.stem}{layout.parts[0]} has the shape {list(mark.shape)}")
    return joined(
        [layout.matrix(parts.of_expert(i, len(mark)), settings) for i in range(len(mark))], len(mark)
    )


def _check_is_plain(source: Source, name: str, tensor: Tensor, settings: Settings | None) -> None:
    """Else transformers would take its numbers for weights, or pass over a factor of them."""
    is_awq = settings and settings["quant_method"] == "awq"
    if is_awq and name.endswith(".scales") and not (tensor == 1).all():
        raise KVPassError(
            f"{source.name} scales an activation by {name!r}, which kvpass cannot apply. "
            "Load the 16-bit model with weights='int4', or make a checkpoint with kvpass.quantize."
        )
    is_codes = name.endswith(".weight") and tensor.dim() > 1 and not tensor.is_floating_point()
    is_narrow = tensor.dtype in (torch.float8_e4m3fn, torch.float8_e8m0fnu) and tensor.numel() > 1
    if is_codes or is_narrow or name.endswith(".weight_scale_inv"):
        raise KVPassError(
            f"{source.name} has {name!r} as {tensor.dtype}, which belongs to no quantised matrix that its "
            f"config.json describes. {_OTHER_VERSION}"
        )
