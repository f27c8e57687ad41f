"""compressed-tensors' layouts: whole numbers packed into words, and floats of 4 and 8 bits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvpass.weights.checkpoints import float4, float8
from kvpass.weights.checkpoints.checkpoint import Quantised
from kvpass.weights.checkpoints.grouped import Layout, Parts, Settings, fields_of, grouped, order_of

# For each format: the type of its weights, their bits, and what may share a scale.
_FORMATS = {
    "pack-quantized": ("int", (4, 8), ("group", "channel")),
    **dict.fromkeys(
        ("float-quantized", "naive-quantized", "mxfp8-quantized"),
        ("float", (8,), ("tensor", "channel", "group", "block")),
    ),
    "mxfp4-pack-quantized": ("float", (4,), ("group",)),
    "nvfp4-pack-quantized": ("float", (4,), ("tensor_group",)),
}


def check_settings(settings: Settings) -> None:
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("it is stored sparse")
    if settings.get("transform_config"):
        raise ValueError("it has a transform_config")
    for scheme in filter(lambda scheme: scheme["weights"], settings["config_groups"].values()):
        if (layout := scheme.get("format") or settings.get("format")) not in _FORMATS:
            raise ValueError(f"its compressed-tensors format is {layout}, not one of {', '.join(_FORMATS)}")
        weights, (kind, bits, strategies) = scheme["weights"], _FORMATS[layout]
        if weights.get("type", "int") != kind or weights["num_bits"] not in bits:
            wanted = " or ".join(f"{kind}{each}" for each in bits)
            raise ValueError(f"its weights are {weights.get('type')}{weights['num_bits']}, not {wanted}")
        if (strategy := weights.get("strategy") or strategies[0]) not in strategies:
            raise ValueError(f"its scales are by {strategy}, not by {' or '.join(strategies)}")
        # Those of floats nearly all ask for activations as narrow, and get more precise ones.
        if kind == "int" and (scheme.get("input_activations") or scheme.get("output_activations")):
            raise ValueError("it quantises activations too")
        if kind == "int" and settings.get("kv_cache_scheme"):
            raise ValueError("it has a kv_cache_scheme")
    for block in _blocks(settings):
        float8.check_block(block)


def _schemes(settings: Settings, kind: str) -> list[Settings]:
    schemes = (scheme["weights"] for scheme in settings["config_groups"].values())
    return [scheme for scheme in schemes if scheme and scheme.get("type", "int") == kind]


def _blocks(settings: Settings) -> list[Sequence[int]]:
    blocks = []
    for scheme in _schemes(settings, "float"):
        if block := scheme.get("block_structure"):
            blocks.append(list(map(int, block.split("x"))) if isinstance(block, str) else block)
        elif (group := scheme.get("group_size") or 0) > 0:
            blocks.append([1, group])
    return blocks


def _packed(parts: Parts, settings: Settings) -> Quantised:
    if (pairs := parts[".weight_packed"]).dtype != torch.uint8:
        return _of_words(parts, settings)
    outputs, inputs = len(pairs), 2 * pairs.shape[-1]
    parts.require(".weight_packed", (outputs, inputs // 2), torch.uint8)
    if (zeros := parts.tensors.get(".weight_zero_point")) is not None and zeros.float().any():
        raise ValueError(f"{parts.stem} has zero points")
    if ".weight_g_idx" in parts.tensors:
        raise ValueError(f"{parts.stem} has floats in groups of an order of their own")
    if parts[".weight_scale"].dtype == torch.uint8:
        return float4.mxfp4(pairs, parts.require(".weight_scale", (outputs, -(-inputs // 32)), torch.uint8))
    scales = parts.require(".weight_scale", (outputs, -(-inputs // 16)), torch.float8_e4m3fn)
    divisor = parts.require(".weight_global_scale", (1,) * parts[".weight_global_scale"].dim())
    return float4.nvfp4(pairs, scales, divisor)


def _of_words(parts: Parts, settings: Settings) -> Quantised:
    if parts[".weight_shape"].shape != (2,):
        raise ValueError(f"{parts.stem}.weight_shape is not that of a matrix")
    (outputs, inputs), zeros = parts[".weight_shape"].tolist(), parts.tensors.get(".weight_zero_point")
    scheme = _scheme_for(parts, inputs, settings)
    bits, group = scheme["num_bits"], _group_of(scheme, inputs)
    each, groups = 32 // bits, -(-inputs // group)
    words = parts.require(".weight_packed", (outputs, -(-inputs // each)), torch.int32)
    scales = parts.require(".weight_scale", (outputs, groups))

    def read_zero_points(rows: slice) -> Tensor:
        assert zeros is not None
        if zeros.dtype == torch.int8:  # as older releases wrote them
            return (zeros[rows].int() + (1 << bits - 1)).to(torch.uint8)
        fields = fields_of(zeros[rows.start // each : -(-rows.stop // each)].T, bits).T
        return fields[: rows.stop - rows.start]

    if zeros is not None:
        is_packed = zeros.dtype != torch.int8
        rows, dtype = (-(-outputs // each), torch.int32) if is_packed else (outputs, torch.int8)
        parts.require(".weight_zero_point", (rows, groups), dtype)
    elif not scheme.get("symmetric", True):
        raise ValueError(f"{parts.stem} lacks its weight_zero_point")
    return grouped(
        (outputs, inputs),
        bits,
        group,
        lambda rows: fields_of(words[rows], bits)[:, :inputs],
        scales,
        None if zeros is None else read_zero_points,
        order_of(f"{parts.stem}.weight_g_idx", parts.tensors.get(".weight_g_idx"), inputs, group),
    )


def _group_of(scheme: Settings, inputs: int) -> int:
    group = scheme.get("group_size") or 0
    return group if group > 0 else inputs


def _scheme_for(parts: Parts, inputs: int, settings: Settings) -> Settings:
    """The one that gives these shapes. If none does, the first, whose shapes will then be in the error."""
    if not (schemes := _schemes(settings, "int")):
        raise ValueError(f"{parts.stem} has whole numbers for weights, but the settings name only floats")
    found = parts[".weight_packed"].shape[-1], parts[".weight_scale"].shape[-1]
    fitting = (
        s for s in schemes if found == (-(-inputs * s["num_bits"] // 32), -(-inputs // _group_of(s, inputs)))
    )
    return next(fitting, schemes[0])


_PARTS = ("packed", "scale", "global_scale", "zero_point", "g_idx", "shape")
LAYOUTS = [
    Layout(tuple(f".weight_{part}" for part in _PARTS), _packed),
    float8.LAYOUT._replace(matrix=lambda parts, settings: float8.matrix(parts, _blocks(settings))),
]
