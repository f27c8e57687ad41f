"""The decoding loop that takes the place of transformers' own. transformers still parses the call."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, StoppingCriteriaList
from transformers.generation.utils import GenerateDecoderOnlyOutput

from kvpass.errors import Unsupported
from kvpass.hf.beams import Beams
from kvpass.hf.choosing import Chooser, PaddedIds, Stopper
from kvpass.hf.progress import Progress
from kvpass.hf.returned_cache import PassedCache, fill_cache, whole_prompt
from kvpass.hf.rows import requests_for
from kvpass.hf.settings import BEAM_MODES
from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.speculator import Speculator
from kvpass.system import debug
from kvpass.upstream.transformers_private import (
    CACHE_ARGUMENT,
    DecodingLoop,
    original_loop,
    pad_token,
    search_beams,
)


class EngineLoop(DecodingLoop):
    """Serves one call. `progress` stays None if the call turns out to need the original loop."""

    def __init__(
        self,
        engine: Engine,
        speculator: Speculator | None,
        salt: str | None,
        passed: PassedCache | None,
        on_fallback: Callable[[Unsupported], None],
    ) -> None:
        self._engine = engine
        self._speculator = speculator
        self._salt = salt
        self._passed = passed
        self._on_fallback = on_fallback
        self.progress: Progress | None = None

    def __call__(self, model: PreTrainedModel, input_ids: Tensor, **call: Any) -> Any:
        config, mask, engine = call["generation_config"], call.get("attention_mask"), self._engine
        has_beams = config.get_generation_mode() in BEAM_MODES
        growth = config.max_length - input_ids.shape[1] - 1  # the last token is returned but never computed
        try:
            columns = input_ids if (embeddings := call.get("inputs_embeds")) is None else embeddings
            if self._passed:
                columns = whole_prompt(self._passed, engine, columns, mask)
            requests = requests_for(model, engine.decoder, columns, growth, self._salt, call)
        except Unsupported as reason:
            self._on_fallback(reason)
            call.pop("tokenizer", None)
            return original_loop(model, has_beams)(model, input_ids, **call)

        requests = requests[:: config.num_beams if has_beams else 1]
        self.progress = progress = Progress(prompt_tokens=sum(len(request.tokens) for request in requests))
        cache = call.get(CACHE_ARGUMENT) if self._passed or config.return_dict_in_generate else None
        with engine.serving(requests), self._speculator or nullcontext():
            if has_beams:
                beams = Beams(engine, requests, config.num_beams, progress)
                call["stopping_criteria"] = functools.partial(self._stopped, call["stopping_criteria"])
                output, rows = search_beams(model, beams.logits, beams.reorder, input_ids, call), beams.rows
            else:
                output, rows = self._decode(requests, input_ids, call, progress), requests
            if cache is not None:
                fill_cache(cache, engine, rows, mask, columns.shape[1] + progress.rounds)
            return output

    def _stopped(self, criteria: StoppingCriteriaList, *arguments: Any) -> Tensor:
        return self._engine.ranks.leaders_tensor("deciding to stop", criteria(*arguments))

    def _decode(
        self, requests: list[Request], input_ids: Tensor, call: dict[str, Any], progress: Progress
    ) -> Any:
        """Processors, criteria, the streamer and the generator see the calls that transformers would make."""
        config, streamer = call["generation_config"], call.get("streamer")
        times = (debug.OpTimes(), debug.OpTimes()) if debug.enabled("ops") else (None, None)
        returns_details = config.return_dict_in_generate
        scores: tuple[Tensor, ...] | None = () if returns_details and config.output_scores else None
        raw_logits: tuple[Tensor, ...] | None = () if returns_details and config.output_logits else None
        chooser = Chooser(call["logits_processor"], config.do_sample, shows_scores=scores is not None)
        ids, stopper = PaddedIds(input_ids), Stopper(call["stopping_criteria"])
        # With no end id, finished rows go on generating until all have stopped.
        pad = pad_token(config) if stopper.knows_an_end else None
        running, stopped, ranks = requests, [False] * len(requests), self._engine.ranks
        # Logits that a processor or the caller gets must be a copy.
        is_unseen, device = not (chooser.calls_processors or returns_details), input_ids.device

        self._engine.run(running, times[0])
        progress.reuse = [request.reuse for request in requests if request.reuse]
        while True:
            # A row that has stopped keeps its last logits: what is drawn from them is thrown away.
            rows: list[Any] = [request.logits for request in requests]
            logits = rows[0][None] if is_unseen and len(rows) == 1 else torch.stack(rows)
            logits = logits.to(device)
            processed = chooser.scores(ids, logits)
            scores = None if scores is None else (*scores, processed)
            raw_logits = None if raw_logits is None else (*raw_logits, logits)
            tokens = ranks.leaders("choosing tokens", chooser.choose(processed))
            if pad is not None and any(stopped):
                tokens = [int(pad) if done else token for token, done in zip(tokens, stopped, strict=True)]
            progress.add_tokens(len(requests) - (0 if pad is None else sum(stopped)))
            ids.append(tokens)
            stops = ranks.leaders("deciding to stop", stopper.stops(ids, tokens, scores))
            stopped = [bool(before or now) for before, now in zip(stopped, stops, strict=True)]
            if streamer is not None:
                streamer.put(torch.tensor(tokens, device="cpu"))
            if all(stopped):
                break

            for request, token in zip(requests, tokens, strict=True):
                if request in running:
                    request.tokens.append(token)
            # Returned scores and caches are real for finished rows too, computed on their pads.
            if pad is not None and not (returns_details or self._passed) and any(stopped):
                running = [request for request, done in zip(requests, stopped, strict=True) if not done]
                self._engine.release(
                    [request for request, done in zip(requests, stopped, strict=True) if done]
                )
            progress.rounds += 1
            progress.steps += (self._speculator or self._engine).run(running, times[1])

        if streamer is not None:
            streamer.end()
        for phase, table in zip(("prefill", "decode"), times, strict=True):
            if table is not None:
                debug.show(f"{phase} ops", str(table))
        if not returns_details:
            return ids.tensor
        cache = {CACHE_ARGUMENT: call.get(CACHE_ARGUMENT)}
        return GenerateDecoderOnlyOutput(sequences=ids.tensor, scores=scores, logits=raw_logits, **cache)
