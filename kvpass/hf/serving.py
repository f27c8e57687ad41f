"""The batcher for a model that will not change while it is served, with its images and its adapters."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from kvpass.compiler.compile import compile_model
from kvpass.errors import Unsupported
from kvpass.hf.images.inputs import pixels_among
from kvpass.hf.original_batcher import OriginalBatcher
from kvpass.hf.rows import request_for_job
from kvpass.runtime.batching.batcher import Batcher, Job
from kvpass.runtime.batching.continuous import ContinuousBatcher
from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request
from kvpass.runtime.setup import make_engine
from kvpass.runtime.stacked_adapters import StackedDecoder
from kvpass.upstream.transformers_private import positions_for
from kvpass.weights.lora import with_one_adapter

if TYPE_CHECKING:
    from kvpass.hf.optimized import OptimizedGenerate


def batcher_for(
    generate: "OptimizedGenerate", max_running: int, context: int, adapters: Sequence[str]
) -> Batcher:
    """For texts of up to `context` tokens."""
    one_by_one = _OneByOne(generate, adapters)
    if (engine := generate.current_engine()) is None:
        return one_by_one
    try:
        if not ((plan := engine.decoder.plan).rescales or plan.serves(context)):
            cause = f"the model's attention is served only up to {plan.stable_length} tokens"
            raise Unsupported(
                cause, remedy=f"Pass --max-context {plan.stable_length} for continuous batching."
            )
        engine = _stacked_engine(generate, engine, adapters) if adapters else engine
    except Unsupported as cause:
        generate.note_fallback(cause, "requests run one at a time")
        return one_by_one
    return _Continuous(generate, engine, max_running, adapters, one_by_one)


def _stacked_engine(generate: "OptimizedGenerate", plain: Engine, adapters: Sequence[str]) -> Engine:
    twin, values = with_one_adapter(generate.model, list(adapters))
    make = functools.partial(StackedDecoder, values)
    decoder = compile_model(twin, plain.decoder.backend_name, generate.options, make)
    return make_engine(decoder, generate.options, generate.note_fallback)


class _OneByOne(OriginalBatcher):
    """Through the optimized `generate`, which falls back by itself where it has to."""

    def __init__(self, generate: "OptimizedGenerate", adapters: Sequence[str]) -> None:
        super().__init__(generate.model, generate)
        self._has_adapters = bool(adapters)

    def arguments_for(self, jobs: list[Job]) -> dict[str, Any]:
        [job] = jobs
        if self._has_adapters and job.adapter:
            self._model.enable_adapters()
            self._model.set_adapter(job.adapter)
        elif self._has_adapters:
            self._model.disable_adapters()
        # `generate` knows nothing of clients, so one that has no salt shares with no other.
        salt = job.salt or (job.client and job.client.hex()) or None
        return super().arguments_for(jobs) | {"cache_salt": salt}


class _Continuous(ContinuousBatcher):
    def __init__(
        self,
        generate: "OptimizedGenerate",
        engine: Engine,
        max_running: int,
        adapters: Sequence[str],
        others: Batcher,
    ) -> None:
        speculator = generate.speculation.for_call(engine, {}, generate.note_fallback, in_lockstep=False)
        super().__init__(engine, speculator, max_running)
        self._generate, self._adapters, self._others = generate, adapters, others

    def request_for(self, job: Job) -> Request:
        decoder = self._engine.decoder
        request = request_for_job(self._generate.model, decoder, job)
        if job.adapter and isinstance(decoder, StackedDecoder):
            decoder.choose(request, self._adapters.index(job.adapter))
        return request

    def prepare(self, job: Job) -> None:
        if not job.images:
            return
        model, ids = self._generate.model, torch.tensor([job.prompt], device="cpu")
        call = {"attention_mask": torch.ones_like(ids), **job.images}
        try:
            if self._adapters:
                raise Unsupported("a request has images, and the server has adapters")
            call["position_ids"] = positions_for(model, ids, call)
            images = self._generate.images(self._engine, follows_model=False)
            [job.overlay] = images.overlays(pixels_among(model, call), ids, call, job.salt)
            job.images = {}
        except Unsupported as cause:
            self._generate.note_fallback(cause, "such a request runs alone, while the others wait")

    def start(self, job: Job) -> None:
        if not job.images:
            return super().start(job)
        self._others.waiting.append(job)
        self._others.advance()
        # They would have a budget of their own.
        for engine in self._generate.engines if self._adapters else ():
            with engine.exclusive():
                engine.scheduler.reset(keep=False)
        return None
