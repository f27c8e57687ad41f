"""Draws tokens as transformers' warpers and `torch.multinomial` do, and leaves the generator alike.

After a step the CPU's caches are cold, and a few calls into torch take as long as a draw. So tensors go to
the kernels as capsules, unchecked, and what the kernels refuse is left to torch.
"""

import functools
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from kvpass.kernels.cpu.extension import native
from kvpass.system import forks

# A generator's state is read and written in two calls.
_turn = forks.new_lock()
_REFUSALS = (TypeError, ValueError, BufferError, RuntimeError)

TopTokens = dict[int, float]  # tokens and their probabilities, the likeliest first
_LEAST_PROBABILITY = 0.001


class Truncation(NamedTuple):
    """Applied in this order."""

    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0


def argmax(scores: Tensor) -> list[int]:
    """The likeliest token of each row of [rows, vocabulary]."""
    try:
        tokens = (variant := scores.is_cpu and _native_variant()) and native.argmax(
            variant, to_dlpack(scores)
        )
    except _REFUSALS:
        tokens = None
    return tokens or scores.argmax(-1).tolist()


def top_tokens(scores: Tensor, count: int) -> list[TopTokens]:
    """For each row of [rows, vocabulary]. The probabilities are rough. A row with a NaN has none."""
    with suppress(*_REFUSALS):
        if variant := scores.is_cpu and _native_variant():
            return list(native.likeliest(variant, to_dlpack(scores), count, _LEAST_PROBABILITY))
    probabilities, tokens = scores.softmax(-1).topk(min(count, scores.shape[-1]))
    rows = zip(tokens.tolist(), probabilities.tolist(), strict=True)
    return [{t: p for t, p in zip(*row, strict=True) if p > _LEAST_PROBABILITY} for row in rows]


def draw(scores: Tensor, truncation: Truncation, generator: torch.Generator | None = None) -> list[int]:
    """A token for each row of [rows, vocabulary]."""
    try:
        variant = scores.is_cpu and _native_variant()
        tokens = variant and draw_natively(variant, scores, truncation, generator or torch.default_generator)
    except _REFUSALS:
        tokens = None
    return tokens or draw_on_torch(scores, truncation, generator)


def skip(rows: int, vocabulary: int, generator: torch.Generator) -> bool:
    """Moves the generator on as a draw for so many rows would. False, with nothing changed, if it cannot."""
    if generator.device.type != "cpu" or not (variant := _native_variant()):
        return False
    with _turn:
        native.skip_draws(variant, rows, vocabulary, to_dlpack(state := generator.get_state()))
        generator.set_state(state)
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


def draw_natively(
    variant: str, scores: Tensor, truncation: Truncation, generator: torch.Generator
) -> list[int]:
    """No tokens, with nothing drawn, for scores that torch would refuse."""
    with _turn:
        state = generator.get_state()
        tokens = native.draw(variant, to_dlpack(scores), *truncation, to_dlpack(state))
        generator.set_state(state)
    return tokens


@functools.cache
def _native_variant() -> str | None:
    """The fastest, if it draws as torch does, which promises neither that nor the layout of a state."""
    if native is None:
        return None
    ours, theirs = (torch.Generator("cpu").manual_seed(1) for _ in range(2))
    scores, variant = torch.zeros(4, 500, dtype=torch.float32, device="cpu"), native.supported_variants()[0]
    try:
        is_same = draw_natively(variant, scores, Truncation(), ours) == draw_on_torch(
            scores, Truncation(), theirs
        )
    except _REFUSALS:
        return None
    return variant if is_same and torch.equal(ours.get_state(), theirs.get_state()) else None
