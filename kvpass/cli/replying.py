"""Generates the commands' replies, and turns their tokens into text as they come."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import kvpass
from kvpass.cli.decoding import Decoding
from kvpass.hf.batching.completion import Completion
from kvpass.hf.batching.runner import Runner, ranks_of
from kvpass.hf.choosing import Chooser
from kvpass.runtime.sampler import generator_for
from kvpass.runtime.stop_matcher import StopMatcher
from kvpass.text.images import ProcessedImages
from kvpass.text.prompts import end_tokens
from kvpass.text.stream import Detokenizer
from kvpass.text.syntax.learning import Dialect
from kvpass.text.syntax.reader import Piece
from kvpass.text.syntax.reply_stream import ReplyStream


class Reply:
    def __init__(
        self, prompt_tokens: int, stream: ReplyStream, on_piece: Callable[[Piece], None] | None
    ) -> None:
        self._prompt_tokens, self._stream, self._on_piece = prompt_tokens, stream, on_piece
        self._texts = {"text": ""}  # and any thought

    def add(self, token: int) -> bool:
        self._show(self._stream.add(token))
        return self._stream.stop is not None

    def finish(self, reason: str | None, new_tokens: int, reused_tokens: int) -> dict[str, Any]:
        self._show(self._stream.finish(is_whole=reason == "stop"))
        return {
            "prompt_tokens": self._prompt_tokens,
            **self._texts,
            "finish_reason": reason or "length",
            "new_tokens": new_tokens,
            "reused_tokens": reused_tokens,
        }

    def _show(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._texts[piece.kind] = self._texts.get(piece.kind, "") + piece.text
            if self._on_piece:
                self._on_piece(piece)


class Replier:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        decoding: Decoding,
        continues_prompts: bool = False,
        dialect: Dialect | None = None,  # to set thoughts apart
    ) -> None:
        self._dialect = dialect
        self._model, self._decoding, self._continues_prompts = model, decoding, continues_prompts
        self._detokenizer, self._ends = Detokenizer(tokenizer), end_tokens(model, tokenizer)
        torch.seed() if decoding.seed is None else torch.manual_seed(decoding.seed)

    def reply(
        self,
        prompt: list[int],
        on_piece: Callable[[Piece], None] | None,
        images: ProcessedImages | None = None,
    ) -> dict[str, Any]:
        reply, stops = self._begin(prompt, on_piece)
        reasons: list[str | None] = []

        def has_stopped(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            reasons.append(stops.finish_reason(int(ids[0, -1]), len(reasons) + 1))
            return torch.tensor([bool(reasons[-1])], device=ids.device)

        given = (
            {name: own.to(self._model.device) for name, own in images.inputs_for(prompt).items()}
            if images
            else {}
        )
        self._model.generate(**self._call(prompt), **given, stopping_criteria=[has_stopped])
        last = kvpass.report(self._model).last
        assert last is not None
        figures = {name: getattr(last, name) for name in ("accelerated", "ttft_s", "tokens_per_s")}
        return reply.finish(reasons[-1], len(reasons), last.reused_tokens) | figures

    def reply_to_all(
        self, prompts: list[list[int]], max_running: int, on_end: Callable[[int, Any], None]
    ) -> None:
        """Calls `on_end` with a prompt's index and its result or its error, in the order that they end."""
        running: dict[Completion, tuple[int, Reply]] = {}

        def jobs() -> Iterator[Completion]:
            for index, prompt in enumerate(prompts):
                reply, stops = self._begin(prompt, None)
                # Unlike `generate_batch`, with all of the model's generation config, as for one prompt.
                chooser = type(self._model).generate(
                    self._model, **self._call(prompt), custom_generate=_chooser
                )
                job = Completion(prompt, chooser, stops, generator_for(self._decoding.seed, index))
                running[job] = index, reply
                yield job

        def finish(job: Completion) -> None:
            index, reply = running.pop(job)
            on_end(index, job.error or reply.finish(job.finish_reason, len(job.tokens), job.reused_tokens))

        with ranks_of(self._model).together("answering a batch"):
            Runner(self._model, max_running).run(jobs(), finish)

    def _begin(
        self, prompt: list[int], on_piece: Callable[[Piece], None] | None
    ) -> tuple[Reply, StopMatcher]:
        stops, context = (
            list(filter(None, self._decoding.stop or ())),
            prompt if self._continues_prompts else (),
        )
        reader = self._dialect.readers(self._dialect.start_after(prompt), {})() if self._dialect else None
        reply = Reply(len(prompt), ReplyStream(self._detokenizer, reader, stops, context), on_piece)
        return reply, StopMatcher(self._ends, self._decoding.max_new_tokens, reply.add)

    def _call(self, prompt: list[int]) -> dict[str, Any]:
        ids = torch.tensor([prompt], device=self._model.device)
        given = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "pad_token_id": next(iter(self._ends), 0),
        }
        return given | self._decoding.settings


def _chooser(*_: Any, **call: Any) -> Chooser:
    """In the place of a decoding loop."""
    return Chooser(call["logits_processor"], call["generation_config"].do_sample, shows_scores=False)
