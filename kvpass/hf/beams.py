"""The engine's side of a beam search. transformers' own loop chooses the beams."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from kvpass.hf.overflow import Overflow
from kvpass.hf.progress import Progress
from kvpass.runtime.cache.capacity import bytes_needed
from kvpass.runtime.engine import Engine
from kvpass.runtime.parallel.ranks import Ranks
from kvpass.runtime.request import Request
from kvpass.upstream.transformers_private import beam_filler, search_beams


def beam_search(
    model: PreTrainedModel,
    engine: Engine,
    ranks: Ranks,
    requests: list[Request],  # begins with one for each prompt, and gets all that come to hold KV
    input_ids: Tensor,
    call: dict[str, Any],
    progress: Progress,
) -> tuple[Any, list[Request]]:
    """With the requests of the beams that were still running."""
    config, overflow, criteria = call["generation_config"], Overflow(engine, call), call["stopping_criteria"]
    call["stopping_criteria"] = lambda *arguments: ranks.leaders_tensor(
        "deciding to stop", criteria(*arguments)
    )
    prompts, width, outputs = requests.copy(), config.num_beams, []
    together = len(prompts)
    if (
        together > 1
        and overflow.rows_are_independent
        and not (config.do_sample or config.return_dict_in_generate)
    ):
        longest = max(prompts, key=lambda prompt: prompt.max_length)
        with engine.exclusive() as cache:
            most = bytes_needed(cache, [longest.twin() for _ in range(width)], at_longest=True)
            together = max(1, cache.budget.limit() // most)
    for first in range(0, len(prompts), together):
        if first:
            engine.remove(requests)
        requests[:] = prompts[first : first + together]
        beams = _Beams(engine, overflow, requests, width, progress)
        overflow.narrow_to(rows := slice(first * width, (first + together) * width))
        outputs.append(search_beams(model, beams.logits, beams.reorder, input_ids[rows], call))
        progress.steps += max(request.steps for request in requests)
    if len(outputs) == 1:
        return outputs[0], beams.rows
    return pad_sequence([row for output in outputs for row in output], True, beam_filler(config)), []


class _Beams:
    def __init__(
        self, engine: Engine, overflow: Overflow, requests: list[Request], width: int, progress: Progress
    ) -> None:
        self._engine, self._overflow, self._requests, self._progress = engine, overflow, requests, progress
        self._prompts, self._has_begun = len(requests), False
        # Rows with the same text have the same request.
        self.rows = [request for request in requests for _ in range(width)]

    def reorder(self, parents: Tensor) -> None:
        self.rows = [self.rows[parent] for parent in parents.tolist()]

    def logits(self, ids: Tensor) -> Tensor:
        """After the prompts the first time, and from then on after each row's last token."""
        if self._has_begun:
            self._append(ids[:, -1].tolist())
            self._progress.rounds += 1
        self._has_begun = True
        self._engine.run(self._requests, lambda: self._overflow.check(self._requests))
        self._progress.add_tokens(self._prompts)
        return torch.cat([request.logits for request in self.rows])  # type: ignore[misc]

    def _append(self, tokens: list[int]) -> None:
        """A beam's first child is the same request, and any other a fork."""
        parents = set(self.rows)
        self._engine.remove([request for request in self._requests if request not in parents], keep=False)
        self._requests[:] = dict.fromkeys(self.rows)
        children: dict[tuple[Request, int], Request] = {}
        with self._engine.exclusive() as cache:
            for parent, token in dict.fromkeys(zip(self.rows, tokens, strict=True)):
                if parent in parents:
                    parents.remove(child := parent)
                else:
                    self._requests.append(child := parent.twin())
                    if not parent.pending:
                        cache.fork(parent, child)
                children[parent, token] = child
        for (_, token), child in children.items():
            child.tokens.append(token)
        self.rows = [children[key] for key in zip(self.rows, tokens, strict=True)]
