"""The layout of AutoGPTQ and GPTQModel: a word holds the codes of neighbouring inputs."""

import torch
from torch import Tensor

from kvpass.weights.checkpoints.checkpoint import Quantised
from kvpass.weights.checkpoints.grouped import Layout, Parts, Settings, fields_of, grouped, order_of


def check_settings(settings: Settings) -> None:
    if (layout := _layout_of(settings)) not in ("gptq", "gptq_v2"):
        raise ValueError(f"its GPTQ format is {layout}, and only gptq and gptq_v2 are supported")
    for extra in ("rotation", "adapter"):
        if settings.get(extra):
            raise ValueError(f"it has the {extra} {settings[extra]}")
    if (words := settings.get("pack_dtype") or "int32") not in ("int32", "torch.int32"):
        raise ValueError(f"its words are {words}, not int32")
    for bits, group in _schemes(settings):
        if not isinstance(bits, int) or bits not in (2, 3, 4, 8):
            raise ValueError(f"its GPTQ weights have {bits!r} bits, not 2, 3, 4 or 8")
        if not isinstance(group, int):
            raise ValueError(f"its group_size is {group!r}, not a whole number")


def _layout_of(settings: Settings) -> str:
    named = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    return "marlin" if settings.get("is_marlin_format") else str(named).lower()


def _schemes(settings: Settings) -> list[tuple[int, int]]:
    """The bits and the group size of most matrices, and of those that `dynamic` names."""
    usual = {"bits": 4, "group_size": 128} | settings
    overrides = (usual | (own or {}) for own in (settings.get("dynamic") or {}).values())
    return [(each["bits"], each["group_size"]) for each in (usual, *overrides)]


def _matrix(parts: Parts, settings: Settings) -> Quantised:
    words, outputs = parts[".qweight"], parts[".qweight"].shape[-1]
    groups_of = parts.tensors.get(".g_idx")
    groups_of = groups_of if groups_of is not None and groups_of.numel() else None

    def sizes(bits: int, group: int) -> tuple[int, int, int, int]:
        inputs = len(words) * 32 // bits if groups_of is None else groups_of.numel()
        group = group if group > 0 else max(inputs, 1)
        return bits, inputs, group, -(-inputs // group)

    # The shapes tell which scheme a matrix has, so the patterns of `dynamic` need not be run.
    schemes = [sizes(*scheme) for scheme in _schemes(settings)]
    fitting = (s for s in schemes if parts[".qzeros"].shape == (s[3], -(-outputs * s[0] // 32)))
    bits, inputs, group, groups = next(fitting, schemes[0])
    parts.require(".qweight", (-(-inputs * bits // 32), outputs), torch.int32)
    zeros = parts.require(".qzeros", (groups, -(-outputs * bits // 32)), torch.int32)
    scales = parts.require(".scales", (groups, outputs))
    convention = _convention(bits, settings)

    def read_zero_points(rows: slice) -> Tensor:
        own = zeros[:, rows.start * bits // 32 : -(-rows.stop * bits // 32)]
        return _zero_points(own, bits, convention).T[: rows.stop - rows.start]

    is_centred = settings.get("sym", True) and (read_zero_points(slice(0, outputs)) == 1 << bits - 1).all()
    is_plain = groups_of is None or torch.equal(groups_of.long(), torch.arange(inputs, device="cpu") // group)
    return grouped(
        (outputs, inputs),
        bits,
        group,
        lambda rows: fields_of(words[:, rows].T, bits)[:, :inputs],
        scales.T,
        None if is_centred else read_zero_points,
        None if is_plain else order_of(f"{parts.stem}.g_idx", groups_of, inputs, group),
    )._replace(reading=f"{convention} {group} ")


def _convention(bits: int, settings: Settings) -> str:
    """The first format stores one less. For a zero point of 0, GPTQModel borrows from the next field."""
    if _layout_of(settings) == "gptq_v2":
        return "as it is"
    return "borrowed" if bits != 3 and "gptqmodel" in str(settings.get("meta")).lower() else "wrapped"


def _zero_points(words: Tensor, bits: int, convention: str) -> Tensor:
    top = (1 << bits) - 1
    if convention == "wrapped":
        return fields_of(words, bits) + 1 & top
    return fields_of(words + 0xFFFFFFFF // top if convention == "borrowed" else words, bits)


LAYOUT = Layout((".qweight", ".qzeros", ".scales", ".g_idx"), _matrix)
