"""compressed-tensors' "pack-quantized" layout."""

from typing import Any

import torch
from torch import Tensor

from kvpass.weights.checkpoints.checkpoint import Quantised
from kvpass.weights.checkpoints.grouped import fields_of, grouped, require_shape

MARK = ".weight_packed"
_PARTS = ("packed", "scale", "zero_point", "g_idx", "shape")


def check_settings(settings: dict[str, Any]) -> None:
    schemes = list(settings["config_groups"].values())
    for layout in {scheme.get("format") or settings.get("format") for scheme in schemes} - {"pack-quantized"}:
        raise ValueError(f"its compressed-tensors format is {layout}, and only pack-quantized is supported")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("it is stored sparse")
    for extra in ("transform_config", "kv_cache_scheme"):
        if settings.get(extra):
            raise ValueError(f"it has a {extra}")
    for scheme in schemes:
        weights = scheme["weights"]
        if scheme.get("input_activations") or scheme.get("output_activations"):
            raise ValueError("it quantises activations too")
        if weights.get("type", "int") != "int" or weights["num_bits"] not in (4, 8):
            raise ValueError(f"its weights are {weights.get('type')}{weights['num_bits']}, not int4 or int8")
        if (strategy := weights.get("strategy") or "group") not in ("group", "channel"):
            raise ValueError(f"its scales are by {strategy}, not by group or channel")


def take(tensors: dict[str, Any], module: str, settings: dict[str, Any]) -> Quantised:
    """Removes a module's tensors, and returns the matrix that they hold."""
    words, scales, zeros, groups_of, shape = (tensors.pop(f"{module}.weight_{part}", None) for part in _PARTS)
    if scales is None or shape is None or shape.shape != (2,):
        raise ValueError(f"{module} lacks its weight_scale or its weight_shape")
    outputs, inputs = shape.tolist()
    scheme = _scheme_for(words, scales, inputs, settings)
    bits, group = scheme["num_bits"], _group_of(scheme, inputs)
    each, groups = 32 // bits, -(-inputs // group)
    require_shape(f"{module}.weight_packed", words, (outputs, -(-inputs // each)), torch.int32)
    require_shape(f"{module}.weight_scale", scales, (outputs, groups))

    def read_zero_points(rows: slice) -> Tensor:
        if zeros.dtype == torch.int8:  # as older releases wrote them
            return (zeros[rows].int() + (1 << bits - 1)).to(torch.uint8)
        fields = fields_of(zeros[rows.start // each : -(-rows.stop // each)].T, bits).T
        return fields[: rows.stop - rows.start]

    if zeros is not None:
        is_packed = zeros.dtype != torch.int8
        rows, dtype = (-(-outputs // each), torch.int32) if is_packed else (outputs, torch.int8)
        require_shape(f"{module}.weight_zero_point", zeros, (rows, groups), dtype)
    elif not scheme.get("symmetric", True):
        raise ValueError(f"{module} lacks its weight_zero_point")
    return grouped(
        (outputs, inputs),
        bits,
        group,
        lambda rows: fields_of(words[rows], bits)[:, :inputs],
        scales,
        None if zeros is None else read_zero_points,
        _order(module, groups_of, inputs, group),
    )


def _group_of(scheme: dict[str, Any], inputs: int) -> int:
    group = scheme.get("group_size") or 0
    return group if group > 0 else inputs


def _scheme_for(words: Tensor, scales: Tensor, inputs: int, settings: dict[str, Any]) -> dict[str, Any]:
    """The one that gives these shapes. If none does, the first, whose shapes will then be in the error."""
    schemes = [scheme["weights"] for scheme in settings["config_groups"].values()]
    found = words.shape[-1], scales.shape[-1]
    fitting = (
        s for s in schemes if found == (-(-inputs * s["num_bits"] // 32), -(-inputs // _group_of(s, inputs)))
    )
    return next(fitting, schemes[0])


def _order(module: str, groups_of: Tensor | None, inputs: int, group: int) -> Tensor | None:
    """The inputs, group by group."""
    if groups_of is None or (groups_of == -1).all():
        return None
    groups, order = groups_of.flatten().long().sort(stable=True)
    if len(groups) != inputs or not torch.equal(groups, torch.arange(inputs, device="cpu") // group):
        raise ValueError(f"{module}.weight_g_idx does not put {group} inputs in each group")
    return order
