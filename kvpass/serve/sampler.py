"""From a step's logits to one choice's next token. It depends on nothing outside that choice."""

import hashlib
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from kvpass.kernels.sampling import Truncation, draw
from kvpass.serve.bodies import Body
from kvpass.serve.constraint import Constraint
from kvpass.serve.refusal import Refusal

_COLDEST = 1e-5  # below this temperature, greedy


@dataclass(frozen=True)
class Sampling:
    truncation: Truncation | None  # None is greedy
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    biased_tokens: np.ndarray
    biases: np.ndarray

    @staticmethod
    def of(body: Body, config: GenerationConfig, vocabulary: int) -> "Sampling":
        """What the body leaves out is as the model's makers set it, and else neutral."""

        def setting(name: str, neutral: float, is_the_models: bool = bool(config.do_sample)) -> float:
            values = getattr(body, name), getattr(config, name) if is_the_models else None, neutral
            return next(value for value in values if value is not None)

        biases = {int(token): bias for token, bias in body.logit_bias.items()}
        if max(biases, default=0) >= vocabulary:
            raise Refusal(
                f"logit_bias has the token {max(biases)}. Use ids from 0 to {vocabulary - 1}.", "logit_bias"
            )
        biases |= {token: -np.inf for token in config.suppress_tokens or () if 0 <= token < vocabulary}
        truncation = Truncation(
            setting("temperature", 1),
            max(0, int(setting("top_k", 0))),
            setting("top_p", 1),
            setting("min_p", 0),
        )
        return Sampling(
            truncation if truncation.temperature >= _COLDEST else None,
            setting("repetition_penalty", 1, is_the_models=True),
            body.presence_penalty,
            body.frequency_penalty,
            np.fromiter(biases, np.intp),
            np.fromiter(biases.values(), np.float64),
        )


def generator_for(seed: int | None, choice: int) -> torch.Generator:
    """The first choice draws what `generate` does after `torch.manual_seed(seed)`."""
    generator = torch.Generator("cpu")
    if seed is None:
        generator.seed()
        return generator
    # Not seed + choice, which would repeat the replies of neighbouring seeds.
    mixed = int.from_bytes(hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest(), "little")
    return generator.manual_seed(mixed if choice else seed)


class Sampler:
    def __init__(
        self, sampling: Sampling, prompt: list[int], generator: torch.Generator, constraint: Constraint | None
    ) -> None:
        self._sampling, self._generator, self._constraint = sampling, generator, constraint
        self._seen = set(prompt if sampling.repetition_penalty != 1 else ())
        self._counts: Counter[int] = Counter()  # in the reply

    @property
    def is_complete(self) -> bool:
        """Whether a grammar allows no more."""
        return self._constraint is not None and self._constraint.is_complete

    def is_ready(self) -> bool:
        return self._constraint is None or self._constraint.is_ready()

    def close(self) -> None:
        if self._constraint:
            self._constraint.close()

    def choose(self, logits: Tensor) -> int:  # [vocabulary], fp32 on the CPU
        scores = self._scores(logits.numpy())
        if truncation := self._sampling.truncation:
            [token] = draw(torch.from_numpy(scores[None]), truncation, self._generator)
        else:
            token = int(scores.argmax())
        self._counts[token] += 1
        if self._constraint:
            self._constraint.take(token)
        return token

    def _scores(self, logits: np.ndarray) -> np.ndarray:
        sampling, scores = self._sampling, logits.copy()
        scores[sampling.biased_tokens] += sampling.biases
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen.union(self._counts), np.intp)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        if self._counts and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if self._constraint:
            np.putmask(scores, self._constraint.forbidden(len(scores)), -np.inf)
        return scores
