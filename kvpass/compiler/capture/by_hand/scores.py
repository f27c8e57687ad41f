"""What hand-written attention does to its scores, read from their values."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpass.compiler.capture.by_hand.matching import Attention
from kvpass.compiler.capture.evaluation import Evaluator
from kvpass.passes.graph import Depends, aten

# A score so far below its query's own counts as masked. Old models mask with -10,000.
_MASKED = -9000.0
_LARGE = float(1 << 60)  # beside which no bias is left in fp32
_ROUNDING = 4 * torch.finfo(torch.float32).eps


class Pattern(NamedTuple):
    """All that CausalAttention can do to them."""

    scale: float
    window: int
    slopes: Tensor  # [heads]


class Scores:
    """Each score becomes `gain * score + bias`."""

    def __init__(self, attention: Attention, evaluator: Evaluator) -> None:
        self._attention, self._evaluator = attention, evaluator
        _, tokens, keys = attention.product.like.shape
        self._ages = torch.arange(keys - tokens, keys)[:, None] - torch.arange(keys)  # [tokens, keys]
        self._bias = self._after(0.0)  # [heads, tokens, keys]
        self._gain = (self._after(_LARGE) - self._bias) / _LARGE
        self._own = self._bias.diagonal(keys - tokens, 1, 2)[..., None]  # of each query's own key

    def pattern(self) -> Pattern:
        """As the last query shows it."""
        bias = self._bias[:, -1].double() - self._own[:, -1]
        seen = max(1, int((bias > _MASKED).any(0).sum()))
        slopes = (-bias[:, -seen] / max(1, seen - 1)).float() + 0.0
        return Pattern(float(self._gain[0, -1, -1]), seen * (seen < bias.shape[1]), slopes)

    def follow(self, pattern: Pattern, pads: int) -> bool:
        keys = self._ages.shape[1]
        is_seen = (self._ages >= 0) & (self._ages < (pattern.window or keys)) & (torch.arange(keys) >= pads)
        bias = self._bias - self._own
        # The model's own rounding of each bias, and no more.
        allowed = _ROUNDING * (self._bias.abs() + self._own.abs())
        is_linear = (bias + pattern.slopes[:, None, None] * self._ages).abs() <= allowed
        is_scaled = (self._gain - pattern.scale).abs() <= _ROUNDING * pattern.scale
        is_right = torch.where(is_seen, is_linear & is_scaled, bias <= _MASKED)
        return bool(is_right[:, is_seen.any(1)].all()) and all(map(self._is_idle, self._floors()))

    def _after(self, score: float) -> Tensor:
        product, steps, _ = self._attention
        scores = torch.full(product.like.shape, score * product.kwargs.get("alpha", 1))
        if product.target is aten.baddbmm.default and (beta := product.kwargs.get("beta", 1)):
            scores = scores + beta * self._evaluator(product.args[0])
        for before, step in zip([product, *steps], steps, strict=False):
            scores = self._evaluator.call(step, {before: scores})
        return scores.reshape(product.like.shape)

    def _floors(self) -> list[Tensor]:
        floors = (step for step in self._attention.steps if step.target is aten.maximum.default)
        return [self._evaluator(x) for step in floors for x in step.inputs if x.depends != Depends.TOKENS]

    def _is_idle(self, floor: Tensor) -> bool:
        return bool(floor.max() <= self._own.min() + _MASKED)
