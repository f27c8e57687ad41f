"""What a lossy option costs, from the logits of one text with it and without."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Metrics:
    """Sums over tokens, so that those of several texts add up."""

    tokens: int = 0
    divergence: float = 0.0
    agreements: int = 0
    known: int = 0  # of the tokens, those whose successor was given and not generated
    loss: float = 0.0
    baseline_loss: float = 0.0

    @classmethod
    def of(cls, logits: Tensor, truth: Tensor, successors: Tensor) -> "Metrics":
        """`successors` are the true next tokens, for as many of the first rows as they are known."""
        known = len(successors)
        losses = (
            float(torch.nn.functional.cross_entropy(x[:known], successors, reduction="sum"))
            for x in (logits, truth)
        )
        agreements = int((logits.argmax(-1) == truth.argmax(-1)).sum())
        return cls(len(logits), len(logits) * divergence(logits, truth), agreements, known, *losses)

    def __add__(self, other: "Metrics") -> "Metrics":
        return Metrics(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def summary(self) -> dict[str, float | None]:
        def perplexity(loss: float) -> float | None:
            return math.exp(min(loss / self.known, 700)) if self.known else None

        return {
            "perplexity": perplexity(self.loss),
            "baseline_perplexity": perplexity(self.baseline_loss),
            "divergence": self.divergence / self.tokens,
            "top1_agreement": self.agreements / self.tokens,
        }


def divergence(logits: Tensor, truth: Tensor) -> float:
    """The mean KL divergence, in nats."""
    ours, true = logits.log_softmax(-1), truth.log_softmax(-1)
    return float(torch.where(true.isneginf(), 0, true.exp() * (true - ours)).sum(-1).mean())
