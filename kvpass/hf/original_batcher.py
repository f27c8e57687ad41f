"""Serves a model that has fallen back: one job after the other, on transformers' own `generate`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from kvpass.runtime.batching.batcher import Batcher, Job
from kvpass.runtime.position_table import MOST_POSITIONS


class _Complete(Exception):
    pass


class OriginalBatcher(Batcher):
    def __init__(self, model: PreTrainedModel, generate: Callable[..., Any]) -> None:
        super().__init__(1, MOST_POSITIONS, len(model.get_input_embeddings().weight))
        self._model, self._generate = model, generate

    def advance(self) -> None:
        self._drop_cancelled()
        if not self.waiting:
            return
        self.running.append(job := self.waiting.popleft())
        failure = None
        try:
            self._run(job)
        except _Complete:
            pass
        except Exception as error:
            failure = error
        self.running.clear()
        job.end(failure)

    @torch.no_grad()
    def _run(self, job: Job) -> None:
        def leave_only_the_choice(_: Tensor, scores: Tensor) -> Tensor:
            if job.is_cancelled or (token := job.choose(scores[0, : self.vocabulary])) is None:
                raise _Complete
            return torch.where(torch.arange(scores.shape[1], device=scores.device) == token, 0.0, -torch.inf)[
                None
            ]

        ids = torch.tensor([job.prompt], device=self._model.device)
        if job.scores_prompt and len(job.prompt) > 1:
            job.score(0, self._model(ids[:, :-1]).logits[0].float())
        # The job applies penalties and knows the end ids, so the model's own settings must stay out.
        own, self._model.generation_config = self._model.generation_config, GenerationConfig()
        try:
            settings = {"max_new_tokens": job.max_tokens + 1, "logits_processor": [leave_only_the_choice]}
            self._generate(ids, attention_mask=torch.ones_like(ids), **settings)
        finally:
            self._model.generation_config = own
