"""Finds out by experiment whether an op that has no kernel treats each token alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def output_token_axis(
    op: Callable[[list[Tensor]], Tensor], operands: Sequence[tuple[Tensor, int]], tokens: int
) -> int | None:
    """The result's token axis, or None if a token's result depends on its neighbours or its row.

    `operands` has a tensor of the right shape and dtype, and the token axis, for each of `op`'s inputs.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = [(_sample(like, generator), axis) for like, axis in operands]
    subsets = [torch.tensor(rows, device="cpu") for rows in ([tokens - 1, 0, 2], [1])]
    try:
        try:
            whole = op([sample for sample, _ in inputs])
        except (RuntimeError, IndexError):
            # It may index a dimension of one, as a router with a single group of experts does.
            inputs = [(sample * (sample.dtype != torch.long), axis) for sample, axis in inputs]
            whole = op([sample for sample, _ in inputs])
        parts = [op([sample.index_select(axis, rows) for sample, axis in inputs]) for rows in subsets]
    except (RuntimeError, IndexError):
        return None
    for axis, size in enumerate(whole.shape):
        if size == tokens and all(
            _agree(part, whole.index_select(axis, rows)) for part, rows in zip(parts, subsets, strict=True)
        ):
            return axis
    return None


def _sample(like: Tensor, generator: torch.Generator) -> Tensor:
    if like.is_floating_point() or like.is_complex():
        # Positive, to stay within the domain of roots and logarithms.
        return torch.rand(like.shape, generator=generator, dtype=like.dtype, device="cpu") + 0.1
    # Valid as an index into almost anything, and different in neighbouring tokens.
    return torch.randint(2, like.shape, generator=generator, device="cpu").to(like.dtype)


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True)
