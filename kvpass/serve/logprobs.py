"""How likely the model found each token, before any penalty, bias or temperature."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

LEAST = -9999.0  # JSON has no infinity


class Chance(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    rivals: dict[int, float]  # the likeliest in its place
    offset: int = 0  # where its text begins


def chances_of(logits: Tensor, tokens: Sequence[int], rivals: int) -> list[Chance]:  # [tokens, vocabulary]
    logprobs = logits.float().log_softmax(-1).nan_to_num_(LEAST, neginf=LEAST)
    own = logprobs[range(len(tokens)), tokens].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(rivals, logprobs.shape[1])))
    return [
        Chance(token, own[i], dict(zip(ids[i], values[i], strict=True))) for i, token in enumerate(tokens)
    ]
