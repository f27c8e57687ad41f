"""Greedy search and sampling. Processors, criteria and the streamer see the calls of transformers' loop."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from kvpass.hf.choosing import Chooser, PaddedIds, Stopper
from kvpass.hf.overflow import Overflow
from kvpass.hf.progress import Progress
from kvpass.hf.turns import Turns
from kvpass.runtime.engine import Engine
from kvpass.runtime.parallel.ranks import Ranks
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.speculator import MAX_ROWS
from kvpass.system import debug
from kvpass.upstream.transformers_private import CACHE_ARGUMENT, pad_token


class Decoding:
    """All rows take each token together, for as long as they fit, unless they gain by going apart."""

    def __init__(
        self,
        engine: Engine,
        ranks: Ranks,
        requests: list[Request],
        input_ids: Tensor,
        call: dict[str, Any],
        progress: Progress,
        computes_pads: bool,
    ) -> None:
        config, self.overflow = call["generation_config"], Overflow(engine, call)
        self.engine, self.ranks, self.requests = engine, ranks, requests
        self.progress, self._call = progress, call
        self._returns_details, self.samples = config.return_dict_in_generate, config.do_sample
        # For each token, [batch, vocabulary].
        self.scores: list[Tensor] | None = [] if self._returns_details and config.output_scores else None
        self.logits: list[Tensor] | None = [] if self._returns_details and config.output_logits else None
        self.chooser = Chooser(
            call["logits_processor"], config.do_sample, shows_scores=self.scores is not None
        )
        if self.chooser.truncation and len(requests) == 1 and input_ids.is_cpu:
            requests[0].draws = self.chooser.truncation, torch.default_generator
        self.stopper = Stopper(call["stopping_criteria"])
        self.ids, self.device, self.stopped = PaddedIds(input_ids), input_ids.device, [False] * len(requests)
        # With no end id, finished rows go on generating until all have stopped.
        self.pad = int(pad) if self.stopper.knows_an_end and (pad := pad_token(config)) is not None else None
        self.keeps_stopped_rows = computes_pads or self.pad is None
        # A returned cache would need the rows that have left computed again. A GPU cannot skip draws.
        is_free = not computes_pads and ranks.count == 1 and (input_ids.is_cpu or not self.samples)
        self._goes_apart = is_free and self.overflow.rows_are_independent and 1 < len(requests) <= MAX_ROWS

    def run(self) -> Any:
        decoder, overflow = self.engine.decoder, self.overflow
        overflow.check(self.requests)
        times = {phase: debug.OpTimes() for phase in ("prefill", "decode") if debug.enabled("ops")}
        decoder.times, running = times.get("prefill"), self.requests

        def stays_in_lockstep() -> bool:
            return not overflow.rows_are_independent and overflow.check(running)

        while running and self.engine.run(running, stays_in_lockstep):
            decoder.times = times.get("decode")
            running = self._take_a_token(running)
            if self._goes_apart and running and (proposer := running[0].proposer):
                proposer.leave_lockstep()
                self.engine.run(running, stays_in_lockstep)
                break
        self.progress.steps = max(request.steps for request in self.requests)
        sequences = Turns(self).run() if running else self.ids.tensor
        decoder.times = None
        if (streamer := self._call.get("streamer")) is not None:
            streamer.end()
        for phase, table in times.items():
            debug.show(f"{phase} ops", str(table))
        if not self._returns_details:
            return sequences
        scores, logits = (None if steps is None else tuple(steps) for steps in (self.scores, self.logits))
        cache = {CACHE_ARGUMENT: self._call.get(CACHE_ARGUMENT)}
        return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits, **cache)

    def _take_a_token(self, running: list[Request]) -> list[Request]:
        """Returns the requests that go on."""
        requests, stopped, ids, is_parallel = self.requests, self.stopped, self.ids, self.ranks.count > 1
        # A row that has stopped keeps its last logits: what is drawn from them is thrown away.
        rows: list[Any] = [request.logits for request in requests]
        # Logits that a processor or the caller gets must be a copy.
        is_unseen = len(rows) == 1 and not (self.chooser.calls_processors or self._returns_details)
        logits = rows[0] if is_unseen else torch.cat(rows)
        logits = logits if logits.device == self.device else logits.to(self.device)
        tokens = self.chooser.choose(scores := self.chooser.scores(ids, logits))
        if self.scores is not None:
            self.scores.append(scores)
        if self.logits is not None:
            self.logits.append(logits)
        tokens = self.ranks.leaders("choosing tokens", tokens) if is_parallel else tokens
        if padded := self.pad is not None and sum(stopped):
            tokens = [self.pad if done else token for token, done in zip(tokens, stopped, strict=True)]
        self.progress.add_tokens(len(requests) - padded)
        ids.append(tokens)
        stops: list[Any] = self.stopper.stops(
            ids, tokens, None if self.scores is None else tuple(self.scores)
        )
        stops = self.ranks.leaders("deciding to stop", stops) if is_parallel else stops
        if (streamer := self._call.get("streamer")) is not None:
            streamer.put(torch.tensor(tokens, device="cpu"))
        if any(stops):
            self.stopped = [bool(before or now) for before, now in zip(stopped, stops, strict=True)]
            if all(self.stopped):
                return []
            if not self.keeps_stopped_rows and self.stopped != stopped:
                self.engine.remove(
                    [r for r, was, now in zip(requests, stopped, stops, strict=True) if now and not was]
                )
                running = [request for request, done in zip(requests, self.stopped, strict=True) if not done]
        for request, token, done in zip(requests, tokens, self.stopped, strict=True):
            if self.keeps_stopped_rows or not done:
                request.tokens.append(token)
        self.progress.rounds += 1
        return running
