"""Draws tokens as transformers' warpers and `torch.multinomial` do, and leaves the generator alike."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from kvpass.kernels.cpu.extension import native
from kvpass.system import forks

# In a CPU generator's state: one more than its words that are left, and the next one's index. Then the words.
_PLACE, _PLACE_AT = struct.Struct("=iiQ"), 8
_WORDS = 624
_WORDS_AT = slice(24, 24 + 8 * _WORDS)
# A generator's state is read and written in two calls.
_turn = forks.new_lock()


class Truncation(NamedTuple):
    """Applied in this order."""

    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0


def draw(scores: Tensor, truncation: Truncation, generator: torch.Generator | None = None) -> list[int]:
    """A token for each row of [rows, vocabulary]."""
    is_usual = scores.is_cpu and scores.dtype == torch.float32 and 1e-30 < truncation.temperature < 1e30
    is_native = is_usual and _native_draws_alike()
    tokens = is_native and draw_natively(scores, truncation, generator or torch.default_generator)
    return tokens or draw_on_torch(scores, truncation, generator)


def skip(rows: int, vocabulary: int, generator: torch.Generator) -> bool:
    """Moves the generator on as a draw for so many rows would. False, with nothing changed, if it cannot."""
    if generator.device.type != "cpu" or not _native_draws_alike():
        return False
    scores = torch.full((1, vocabulary), -torch.inf, dtype=torch.float32, device="cpu")
    scores[0, 0] = 0
    for _ in range(rows):
        draw_natively(scores, Truncation(min_p=1), generator)
    return True


def draw_on_torch(scores: Tensor, truncation: Truncation, generator: torch.Generator | None) -> list[int]:
    temperature, top_k, top_p, min_p = truncation
    scores = scores / temperature
    if 0 < top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        ascending = scores.sort().values
        dropped = (ascending.softmax(-1).cumsum(-1)[:, :-1] <= 1 - top_p).sum(-1, keepdim=True)
        scores = scores.masked_fill(scores < ascending.gather(-1, dropped), -torch.inf)
    if min_p > 0:
        scores = scores.masked_fill((scores - scores.amax(-1, keepdim=True)).exp() < min_p, -torch.inf)
    return torch.multinomial(scores.softmax(-1), 1, generator=generator)[:, 0].tolist()


def draw_natively(scores: Tensor, truncation: Truncation, generator: torch.Generator) -> list[int] | None:
    """None, with nothing drawn, for scores that torch would refuse."""
    with _turn:
        state = generator.get_state()
        raw = state.numpy()
        left, is_seeded, _ = _PLACE.unpack_from(raw.data, _PLACE_AT)
        rows = scores.detach().contiguous().numpy()
        *tokens, used = native.draw(rows, *truncation, raw[None, _WORDS_AT], _WORDS + 1 - left)
        if -1 in tokens:
            return None
        _PLACE.pack_into(raw.data, _PLACE_AT, _WORDS + 1 - used, is_seeded, used)
        generator.set_state(state)
    return tokens


@functools.cache
def _native_draws_alike() -> bool:
    """torch promises neither how it draws nor how it lays out a generator's state."""
    if native is None:
        return False
    ours, theirs = (torch.Generator("cpu").manual_seed(1) for _ in range(2))
    scores, plain = torch.zeros(4, 500, dtype=torch.float32, device="cpu"), Truncation()
    try:
        is_same = draw_natively(scores, plain, ours) == draw_on_torch(scores, plain, theirs)
    except (ValueError, RuntimeError, struct.error):
        return False
    return is_same and torch.equal(ours.get_state(), theirs.get_state())
