"""The searches for scales and for clipping. Both weigh a rounding error by the inputs that it meets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpass.kernels.packed import row_runs

_TOP = 15
_SAMPLED_ROWS = 384
_STRENGTHS = [step / 10 for step in range(11)]
_WIDEST_SCALE = 64.0
_CLIPS = [1 - step / 25 for step in range(8)]


class Int4(NamedTuple):
    """weight = scale * (code - zero point). Each is [rows, groups, 1 or the group's size]."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor

    @property
    def values(self) -> Tensor:
        return (self.codes - self.zero_points) * self.scales


def nearest(groups: Tensor, clip: Tensor | float = 1.0) -> Int4:
    """Round to nearest, over this share of each group's range."""
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scales = ((high - low) * clip / _TOP).clamp(min=1e-7).half().float()
    zero_points = (-low * clip / scales).round().clamp(0, _TOP)
    return Int4((groups / scales).round_().add_(zero_points).clamp_(0, _TOP), scales, zero_points)


def moments_of(x: Tensor, group: int) -> Tensor:
    """[groups, group, group]: the sums over tokens of the products of each group's inputs.

    Every token counts alike. Else the first ones, which are thousands of times larger, would count alone.
    """
    x = x.float()
    x = x / x.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-20)
    x = x.unflatten(-1, (-1, group)).transpose(0, 1)
    return x.mT @ x


def best_scales(consumers: Sequence[Tensor], moments: Tensor, channels: Tensor) -> Tensor:
    """For each channel. A large input's weights are scaled up, which makes their rounding finer."""
    step = max(1, sum(map(len, consumers)) // _SAMPLED_ROWS)
    weights = torch.cat([consumer[::step].float().cpu() for consumer in consumers])

    def by_channel(squares: Tensor) -> Tensor:
        sums = torch.zeros(int(channels.max()) + 1).index_add_(0, channels, squares)
        return (sums / sums.mean().clamp(min=1e-30)).clamp(min=1e-4).sqrt()

    inputs = by_channel(moments.diagonal(dim1=1, dim2=2).flatten())
    sizes = by_channel(weights.square().sum(0))
    candidates = [inputs**a / sizes**b for a in _STRENGTHS for b in (0, 1 - a)]
    candidates = [(s / s.median()).clamp(1 / _WIDEST_SCALE, _WIDEST_SCALE) for s in candidates]
    groups = weights.unflatten(1, moments.shape[:2])

    def error(scales: Tensor) -> float:
        factors = scales[channels].view(moments.shape[:2])
        return float(_errors(nearest(groups * factors).values / factors - groups, moments).sum())

    return min(candidates, key=error)


def best_clipped(weights: Tensor, moments: Tensor) -> Int4:
    """Each group is rounded over the share of its range that changes the outputs least."""
    parts = []
    for run in row_runs(*weights.shape):
        groups = weights[run].unflatten(1, moments.shape[:2])
        errors = torch.stack([_errors(nearest(groups, clip).values - groups, moments) for clip in _CLIPS], -1)
        best = nearest(groups, torch.tensor(_CLIPS)[errors.argmin(-1, keepdim=True)])
        parts.append(best._replace(codes=best.codes.to(torch.uint8)))
    return stacked(parts)


def stacked(parts: Sequence[Int4]) -> Int4:
    """The rows of one after another."""
    return Int4(*map(torch.cat, zip(*parts, strict=True)))


def _errors(differences: Tensor, moments: Tensor) -> Tensor:
    """[rows, groups]: the squared error that each group adds to its output."""
    by_group = differences.transpose(0, 1)
    return ((by_group @ moments) * by_group).sum(-1).T
