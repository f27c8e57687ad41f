"""GGUF's block types that look their weights up in a grid, eight or four at a time. They stay indices."""

from typing import Any

import numpy as np
import torch
from gguf import quants
from torch import Tensor

from kvpass.kernels.packed import Format, Rounded

_SIGN = 8  # the bit of a code that negates its level


def _signed(kind: Any, bits: int, group: int, factor: int = 1) -> Format:
    """The grid has magnitudes, and each weight a sign. `factor` makes eighths of the type's steps."""
    magnitudes = [*(factor * value for value in kind.grid_map), *[0] * _SIGN][:_SIGN]
    return _format(_codes_of(kind), [*magnitudes, *(-value for value in magnitudes)], bits, group)


def _shifted(group: int) -> Format:
    """The grid has -1, 0 and 1. An index's top bit says whether an eighth is added to them or taken away."""
    codes = _codes_of(quants.IQ1_S)
    eighths = [8 * value + shift for shift in (1, -1) for value in (*quants.IQ1_S.grid_map, 0, 0, 0, 0, 0)]
    return _format(np.concatenate([codes, codes | _SIGN]), eighths, 1, group)


def _codes_of(kind: Any) -> np.ndarray:
    kind.init_grid()
    return np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)


def _format(codes: np.ndarray, values: list[int], bits: int, group: int) -> Format:
    words = codes[:, :4] | codes[:, 4:] << 4 if codes.shape[1] == 8 else codes
    levels = tuple(value - min(values) for value in values)
    return Format(bits, group, -min(values), levels, step_bits=4, grid=words.tobytes())


def _as(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.flatten().clone().view(dtype).view(*data.shape[:-1], -1)


def _split(words: Tensor, bits: int, count: int) -> Tensor:
    """Each word's first fields, from the lowest bits up."""
    return torch.stack([words >> bits * index & (1 << bits) - 1 for index in range(count)], -1).flatten(-2)


def _merged(fields: Tensor, bits: int) -> Tensor:
    """The reverse, into words of 32 bits."""
    columns = fields.int().unflatten(-1, (-1, 32 // bits)).unbind(-1)
    return torch.as_tensor(sum(column << bits * index for index, column in enumerate(columns)))


def _with_parity(signs: Tensor) -> Tensor:
    """The eighth of seven signs makes the number of negative weights even."""
    odd = signs ^ signs >> 4
    odd = odd ^ odd >> 2
    return signs | ((odd ^ odd >> 1) & 1) << 7


def _sign_words(signs: Tensor) -> Tensor:
    """From a byte for eight weights. Bit i of a half byte is for that half byte of a chunk's word i."""
    signs = signs.int()
    spread = sum((signs >> weight & 1) << weight % 4 * 8 + weight // 4 * 4 for weight in range(8))
    of_words = torch.as_tensor(spread).unflatten(-1, (-1, 4)).unbind(-1)
    words = torch.as_tensor(sum(word << index for index, word in enumerate(of_words)))
    return words[..., None].view(torch.uint8)


def _rounded(
    scale: Tensor, steps: Tensor, indices: Tensor, width: int, signs: Tensor | None = None
) -> Rounded:
    """`width` is the number of each index's bits above its low byte."""
    # Where a word of codes has two indices, those of the first fours come first.
    by_chunk = indices.unflatten(-1, (8, 4, -1)).mT.flatten(-2)
    chunks = by_chunk.byte() if signs is None else torch.cat([by_chunk.byte(), _sign_words(signs)], -1)
    high_bits = _merged(by_chunk.flatten(-2) >> 8, width) if width else None
    pairs = (steps[..., 0::2] | steps[..., 1::2] << 4).byte()
    return Rounded(chunks, _as(scale, torch.float16), steps=pairs, high_bits=high_bits)


def _iq2_xxs(scale: Tensor, chunks: Tensor) -> Rounded:
    indices, rest = (part.flatten(-2) for part in chunks.unflatten(-1, (8, 2, 4)).unbind(-2))
    words = _as(rest, torch.int32)
    return _rounded(scale, words >> 28 & 15, indices, 0, _with_parity(_split(words, 7, 4)))


def _iq2_xs(scale: Tensor, pairs: Tensor, steps: Tensor) -> Rounded:
    both = _as(pairs, torch.int16)
    return _rounded(scale, _split(steps, 4, 2), both & 511, 1, _with_parity(both >> 9 & 127))


def _iq2_s(scale: Tensor, low: Tensor, signs: Tensor, high: Tensor, steps: Tensor) -> Rounded:
    return _rounded(scale, _split(steps, 4, 2), _split(high, 2, 4).short() << 8 | low, 2, signs)


def _iq3_xxs(scale: Tensor, indices: Tensor, rest: Tensor) -> Rounded:
    words = _as(rest, torch.int32)
    return _rounded(scale, words >> 28 & 15, indices, 0, _with_parity(_split(words, 7, 4)))


def _iq3_s(scale: Tensor, low: Tensor, high: Tensor, signs: Tensor, steps: Tensor) -> Rounded:
    return _rounded(scale, _split(steps, 4, 2), _split(high, 1, 8).short() << 8 | low, 1, signs)


def _iq1_s(scale: Tensor, low: Tensor, rest: Tensor) -> Rounded:
    words = _as(rest, torch.int16)
    high = _split(words, 3, 4) | (words >> 15 & 1).repeat_interleave(4, -1) << 3
    return _rounded(scale, words >> 12 & 7, high << 8 | low, 4)


def _iq1_m(low: Tensor, high: Tensor, rest: Tensor) -> Rounded:
    # The scale lies in the top four bits of the four words of steps.
    words, tops = _as(rest, torch.int16), rest[..., 1::2] >> 4
    scale = tops[..., 0::2] | tops[..., 1::2] << 4
    return _rounded(scale, _split(words, 3, 4), _split(high, 4, 2).short() << 8 | low, 4)


GRID_TYPES: dict[str, Any] = {
    "IQ1_S": (_shifted(32), (2, 32, 16), _iq1_s),
    "IQ1_M": (_shifted(16), (32, 16, 8), _iq1_m),
    "IQ2_XXS": (_signed(quants.IQ2_XXS, 2, 32), (2, 64), _iq2_xxs),
    "IQ2_XS": (_signed(quants.IQ2_XS, 2, 16), (2, 64, 8), _iq2_xs),
    "IQ2_S": (_signed(quants.IQ2_S, 2, 16), (2, 32, 32, 8, 8), _iq2_s),
    "IQ3_XXS": (_signed(quants.IQ3_XXS, 3, 32, 2), (2, 64, 32), _iq3_xxs),
    "IQ3_S": (_signed(quants.IQ3_S, 3, 32, 8), (2, 64, 8, 32, 4), _iq3_s),
}
