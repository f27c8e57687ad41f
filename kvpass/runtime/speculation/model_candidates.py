"""Candidates from the logits of a model that is nearly the target."""

import math

import torch
from torch import Tensor

from kvpass.kernels.sampling import Truncation, draw, skip, top_tokens
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.drafter import Candidate, Source

_LIKELY = Source("a close model's likeliest tokens", 30.0)
_DRAWN = Source("what a close model draws with the same random numbers", 1.0)
_DRAWN_NEXT = Source("what it draws in the place of that", 0.15)
_OFFERED = 3
# Rounding moves a logit by a few tenths, so a lead of 1 is nearly always kept.
_SHARPNESS = 3


def likeliest(logits: Tensor) -> list[list[Candidate]]:  # [rows, vocabulary]
    """For greedy search."""
    rows = ({token: p**_SHARPNESS for token, p in row.items()} for row in top_tokens(logits, _OFFERED))
    return [[Candidate(t, _LIKELY, p / sum(row.values())) for t, p in row.items()] for row in rows]


class Foresight:
    """The random numbers that a request's next tokens will be drawn with, from a copy of its generator.

    A draw gives each token noise of its own, and takes the highest score. With the same noise, a close model
    draws the same token far more often than its likeliest one comes.
    """

    def __init__(self, truncation: Truncation, generator: torch.Generator) -> None:
        self._truncation, self._states = truncation, [generator.get_state()]  # before each draw
        self._generator = torch.Generator("cpu")

    @staticmethod
    def of(request: Request) -> "Foresight | None":
        return request.draws and Foresight(*request.draws)

    def candidates(self, logits: Tensor, depth: int) -> list[Candidate]:
        """For the draw after `depth` others. The logits, [vocabulary], are overwritten."""
        while len(self._states) <= depth:
            if not skip(1, len(logits), self._generator.set_state(self._states[-1])):
                return []
            self._states.append(self._generator.get_state())
        try:
            first = self._draw(logits, depth)
            doubt = 1 - float((logits / self._truncation.temperature).softmax(0)[first])
            odds = 1 / (0.03 + 0.2 * doubt)
            if doubt < 0.1:
                return [Candidate(first, _DRAWN, odds)]
            logits[first] = -math.inf
            return [
                Candidate(first, _DRAWN, odds),
                Candidate(self._draw(logits, depth), _DRAWN_NEXT, odds * doubt),
            ]
        except RuntimeError:  # they are not finite
            return []

    def _draw(self, logits: Tensor, depth: int) -> int:
        [token] = draw(logits[None], self._truncation, self._generator.set_state(self._states[depth]))
        self._states[depth + 1 :] = self._states[depth + 1 :] or [self._generator.get_state()]
        return token
