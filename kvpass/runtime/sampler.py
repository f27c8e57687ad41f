"""From logits to the next token. A request's token depends on nothing outside that request."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvpass.kernels.sampling import Truncation, argmax, draw


def sample(scores: Tensor, truncation: Truncation | None, generator: torch.Generator | None) -> list[int]:
    """A token for each row of [rows, vocabulary]. Without a truncation it is the likeliest."""
    return argmax(scores) if truncation is None else draw(scores, truncation, generator)


def generator_for(seed: int | None, index: int) -> torch.Generator:
    """For one of a call's replies. The first draws what `generate` does after `torch.manual_seed(seed)`."""
    generator = torch.Generator("cpu")
    if seed is None:
        generator.seed()
        return generator
    # Not seed + index, which would repeat the replies of neighbouring seeds.
    mixed = int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest(), "little")
    return generator.manual_seed(mixed if index else seed)


@dataclass(frozen=True)
class SamplingParams:
    truncation: Truncation | None  # None is greedy
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    biased_tokens: np.ndarray
    biases: np.ndarray


class Sampler:
    """Samples one reply, after its penalties and biases."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], generator: torch.Generator) -> None:
        self._params, self._generator = params, generator
        self._seen = set(prompt if params.repetition_penalty != 1 else ())
        self._counts: Counter[int] = Counter()  # in the reply
        self.draws = (params.truncation, generator) if params.truncation else None

    def choose(self, logits: Tensor, forbidden: np.ndarray | None = None) -> int:
        """Both are [vocabulary], and the logits fp32 on the CPU."""
        scores = self._penalized(logits.numpy().copy())
        if forbidden is not None:
            np.putmask(scores, forbidden, -np.inf)
        [token] = sample(torch.from_numpy(scores[None]), self._params.truncation, self._generator)
        self._counts[token] += 1
        return token

    def _penalized(self, scores: np.ndarray) -> np.ndarray:
        params = self._params
        scores[params.biased_tokens] += params.biases
        if (penalty := params.repetition_penalty) != 1:
            seen = np.fromiter(self._seen.union(self._counts), np.intp)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        if self._counts and (params.presence_penalty or params.frequency_penalty):
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[list(self._counts)] -= params.presence_penalty + params.frequency_penalty * counts
        return scores
