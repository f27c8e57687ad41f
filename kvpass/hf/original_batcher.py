"""Serves jobs on transformers' own `generate`, where the engine cannot. A batch runs to its end."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from kvpass.hf.settings import GREEDY
from kvpass.runtime.batching.batcher import Batcher, Job
from kvpass.runtime.position_table import MAX_POSITIONS

_KEPT = ("use_cache", "cache_implementation", "transformers_version")


class _Complete(Exception):
    pass


class OriginalBatcher(Batcher):
    def __init__(self, model: PreTrainedModel, generate: Callable[..., Any], max_running: int = 1) -> None:
        super().__init__(max_running, MAX_POSITIONS, len(model.get_input_embeddings().weight))
        self._model, self._generate = model, generate

    def advance(self) -> None:
        self._drop_cancelled()
        self.running += [self.waiting.popleft() for _ in range(min(len(self.waiting), self.max_running))]
        failure = None
        try:
            with suppress(_Complete):
                self._run(self.running.copy())
        except Exception as error:
            failure = error
        finally:
            while self.running:
                self.running.pop().end(failure)

    def arguments_for(self, jobs: list[Job]) -> dict[str, Any]:
        """Beside their ids and settings. One that has images runs alone."""
        return {name: tensor.to(self._model.device) for name, tensor in jobs[0].images.items()}

    @torch.no_grad()
    def _run(self, jobs: list[Job]) -> None:
        def choose(job: Job, logits: Tensor) -> int:
            if job in self.running:
                if not job.is_cancelled and (token := job.choose(logits[: self.vocabulary])) is not None:
                    return token
                self.running.remove(job)
                job.end(None)
            return 0

        def leave_only_the_choices(_: Tensor, scores: Tensor) -> Tensor:
            tokens = torch.tensor(list(map(choose, jobs, scores)), device=scores.device)
            if not self.running:
                raise _Complete
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0)

        if not jobs:
            return
        given = self.arguments_for(jobs)
        rows = [torch.tensor(job.prompt, device=self._model.device) for job in jobs]
        for job, row in zip(jobs, rows, strict=True):
            if job.scores_prompt and len(row) > 1:
                job.score(0, self._model(row[None, :-1]).logits[0].float())
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        # The jobs apply penalties and know the end ids, so the model's own settings must stay out.
        own = self._model.generation_config.to_diff_dict()
        unset = dict.fromkeys(name for name in own if name not in _KEPT and name[0] != "_")
        settings = unset | GREEDY | {"max_new_tokens": max(job.max_tokens for job in jobs) + 1}
        mask, processors = (ids >= 0).long(), [leave_only_the_choices]
        self._generate(
            ids.clamp(min=0), attention_mask=mask, logits_processor=processors, **settings, **given
        )
