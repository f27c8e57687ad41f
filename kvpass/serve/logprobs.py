"""How likely the model found each token, before any penalty, bias or temperature."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

LEAST = -9999.0  # JSON has no infinity


class TokenLogprob(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    top_logprobs: dict[int, float]
    offset: int = 0  # where its text begins


def logprobs_of(
    logits: Tensor, tokens: Sequence[int], offsets: Sequence[int], top: int
) -> list[TokenLogprob]:
    """The logits are [tokens, vocabulary]."""
    logprobs = logits.float().log_softmax(-1).nan_to_num_(LEAST, neginf=LEAST)
    own = logprobs[range(len(tokens)), tokens].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(top, logprobs.shape[1])))
    return list(map(TokenLogprob, tokens, own, map(dict, map(zip, ids, values)), offsets))
