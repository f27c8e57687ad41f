"""A call's logits processors and stopping criteria. The sampler and the stop matcher do the commonest."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    LogitsProcessorList,
    MaxLengthCriteria,
    MinPLogitsWarper,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvpass.kernels.sampling import Truncation
from kvpass.runtime.sampler import sample
from kvpass.runtime.stop_matcher import StopMatcher

# In the order of a Truncation's fields, each of which is also its warper's attribute.
_WARPERS = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)


class PaddedIds:
    """The padded [batch, length] ids. They become a tensor only when someone asks."""

    def __init__(self, prompt: Tensor) -> None:
        self.length = prompt.shape[1]
        self._tensor = prompt
        self._new: list[list[int]] = []

    def append(self, tokens: list[int]) -> None:
        self._new.append(tokens)
        self.length += 1

    @property
    def tensor(self) -> Tensor:
        if self._new:
            new = torch.tensor(self._new, dtype=torch.long, device=self._tensor.device)
            self._tensor, self._new = torch.cat([self._tensor, new.T], dim=1), []
        return self._tensor


class Chooser:
    def __init__(self, processors: LogitsProcessorList, samples: bool, shows_scores: bool) -> None:
        self._processors = processors
        warped: dict[str, Any] = {}  # by the last processors, if the draw can do their work
        if samples and not shows_scores and type(processors) is LogitsProcessorList:
            self._processors = LogitsProcessorList(processors)
            for name, kind in reversed(list(zip(Truncation._fields, _WARPERS, strict=True))):
                if self._processors and _is_plain(self._processors[-1], kind):
                    warped[name] = getattr(self._processors.pop(), name)
        self.truncation = Truncation(**warped) if samples else None
        self.calls_processors = bool(self._processors)

    def scores(self, ids: PaddedIds, logits: Tensor) -> Tensor:
        return self._processors(ids.tensor, logits) if self._processors else logits

    def choose(self, scores: Tensor, generator: torch.Generator | None = None) -> list[int]:
        return sample(scores, self.truncation, generator)


def _is_plain(processor: Any, kind: type) -> bool:
    given = vars(processor) if type(processor) is kind else {"filter_value": None}
    return given.get("filter_value", -torch.inf) == -torch.inf and given.get("min_tokens_to_keep", 1) == 1


class Stopper:
    def __init__(self, criteria: StoppingCriteriaList) -> None:
        self.knows_an_end = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        lengths = [criterion for criterion in criteria if _is_plain_length(criterion)]
        ends = [criterion for criterion in criteria if type(criterion) is EosTokenCriteria]
        self._matcher = StopMatcher(
            {token for criterion in ends for token in criterion.eos_token_id.flatten().tolist()},
            min((criterion.max_length for criterion in lengths), default=math.inf),
        )
        known = set(map(id, lengths + ends))
        self._others = StoppingCriteriaList(criterion for criterion in criteria if id(criterion) not in known)

    def stops(self, ids: PaddedIds, tokens: list[int], scores: tuple[Tensor, ...] | None) -> list[bool]:
        """For each row, after these latest tokens."""
        others = self._others(ids.tensor, scores).tolist() if self._others else [False] * len(tokens)
        reason = self._matcher.finish_reason
        return [bool(other or reason(token, ids.length)) for token, other in zip(tokens, others, strict=True)]


def _is_plain_length(criterion: Any) -> bool:
    """Past the model's own length it has a warning to give."""
    return type(criterion) is MaxLengthCriteria and criterion.max_length <= (
        criterion.max_position_embeddings or criterion.max_length
    )
