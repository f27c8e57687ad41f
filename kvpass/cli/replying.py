"""Runs `generate` for the commands, and turns its tokens into text as they come."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import kvpass
from kvpass.cli.decoding import Decoding
from kvpass.text.prompts import end_tokens
from kvpass.text.stream import Detokenizer, TextStream


@dataclass
class Reply:
    prompt_tokens: int
    text: str = ""
    finish_reason: str = "length"
    new_tokens: int = 0
    reused_tokens: int = 0


class Replier:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        decoding: Decoding,
        continues_prompts: bool = False,
    ) -> None:
        self._continues_prompts = continues_prompts
        self._model, self._decoding = model, decoding
        self._detokenizer, self._ends = Detokenizer(tokenizer), end_tokens(model, tokenizer)
        self._pad = next(iter(self._ends), 0)
        torch.seed() if decoding.seed is None else torch.manual_seed(decoding.seed)

    def replies(
        self, prompts: list[list[int]], on_text: Callable[[str], None] = lambda text: None
    ) -> list[Reply]:
        replies = [Reply(len(prompt)) for prompt in prompts]
        stops = list(filter(None, self._decoding.stop or ()))
        texts = [
            TextStream(self._detokenizer, stops, prompt if self._continues_prompts else ())
            for prompt in prompts
        ]

        def say(reply: Reply, text: str) -> None:
            reply.text += text
            on_text(text)

        def has_stopped(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            for reply, text, token in zip(replies, texts, ids[:, -1].tolist(), strict=True):
                if reply.finish_reason != "stop":
                    reply.new_tokens += 1
                    say(reply, "" if token in self._ends else text.add(token))
                    reply.finish_reason = "stop" if token in self._ends or text.has_stopped else "length"
            return torch.tensor([reply.finish_reason == "stop" for reply in replies], device=ids.device)

        self._model.generate(
            **self._batch(prompts),
            **self._decoding.settings,
            stopping_criteria=[has_stopped],
            pad_token_id=self._pad,
        )
        for reply, text in zip(replies, texts, strict=True):
            say(reply, text.flush())
        last = kvpass.report(self._model).last
        for reply, reuse in zip(replies, last.reuse if last else (), strict=False):
            reply.reused_tokens = reuse.tokens
        return replies

    def figures_of(self, reply: Reply) -> dict[str, Any]:
        """Of the latest call's only reply."""
        last = kvpass.report(self._model).last
        assert last is not None
        return vars(reply) | {
            "accelerated": last.accelerated,
            "ttft_s": last.ttft_s,
            "tokens_per_s": last.tokens_per_s,
        }

    def _batch(self, prompts: list[list[int]]) -> dict[str, Tensor]:
        length, device = max(map(len, prompts)), self._model.device
        ids = [[self._pad] * (length - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        return {
            "input_ids": torch.tensor(ids, device=device),
            "attention_mask": torch.tensor(mask, device=device),
        }
