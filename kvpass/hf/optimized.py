"""What `optimize` puts in the place of a model's `generate`."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from kvpass.compiler.capture.obstacles import unsupported_reason
from kvpass.compiler.compile import compile_model, explain_torch_ops
from kvpass.compiler.fallbacks import Fallbacks
from kvpass.compiler.self_check.embeddings import check_takes_embeddings
from kvpass.errors import Unsupported
from kvpass.hf import calls
from kvpass.hf.generate import Declined, EngineLoop
from kvpass.hf.images.inputs import PIXELS, pixels_among
from kvpass.hf.images.prompts import ImagePrompts
from kvpass.hf.serving import batcher_for
from kvpass.hf.speculation import Speculation
from kvpass.hf.tracked_engine import TrackedEngine
from kvpass.kernels.selection import backend_for_a_model, why_no_kernels
from kvpass.options import Options
from kvpass.reporting import Call, Report
from kvpass.runtime.batching.batcher import Batcher
from kvpass.runtime.engine import Engine
from kvpass.runtime.parallel.setup import check_shardable, keeps_weights_in_files, ranks_for
from kvpass.runtime.setup import disk_of, make_engine
from kvpass.system.sizes import parse_size
from kvpass.weights.conversion import pack_weights, release_checkpoint
from kvpass.weights.dispatched import device_of, is_offloaded
from kvpass.weights.matrices import swap_parameters
from kvpass.weights.on_disk import load_weights_from_disk, move_weights_to_disk
from kvpass.weights.origin import Origin
from kvpass.weights.read_only import contents_of


class OptimizedGenerate:
    """An object, not a closure, so that a copied or pickled model gets one of its own."""

    def __init__(self, model: PreTrainedModel, options: Options, replaced: Any) -> None:
        self.model = model
        self.options = options
        self.replaced = replaced  # the model's own instance attribute `generate`, if it had one
        self._fallbacks = Fallbacks(options.strict)
        self._ranks = ranks_for(options)
        rebinds = not (options.cache_codec or keeps_weights_in_files(options))
        self._tracked = TrackedEngine(model, self._compile, self._ranks, rebinds)
        self.speculation = Speculation(model, options)
        self._last: Call | None = None
        self.disk_names: set[str] = set()  # of each state of the model that has used cache_dir

    def __getstate__(self) -> tuple[Any, ...]:
        # The copy compiles, from the stored plan, when it is first used.
        return self.model, self.options, self.replaced

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        OptimizedGenerate.__init__(self, *state)

    @functools.wraps(GenerationMixin.generate)
    def __call__(self, *args: Any, cache_salt: str | None = None, **kwargs: Any) -> Any:
        with self._ranks.together("calling generate"):
            # The original code samples too, where a call falls back.
            self._ranks.share_random_state(device_of(self.model))
            return self._generate(args, kwargs, cache_salt)

    def _generate(self, args: tuple[Any, ...], kwargs: dict[str, Any], cache_salt: str | None) -> Any:
        started = time.perf_counter()
        calls.check_salt(cache_salt)
        arguments = calls.by_name(args, kwargs)
        calls.check_not_empty(arguments)
        if loop := self._loop_for(arguments, cache_salt):
            # Without the pixels, transformers leaves the vision tower to the loop.
            own = {
                name: value for name, value in arguments.items() if name not in (*calls.FOR_ASSISTANT, PIXELS)
            }
            try:
                output = type(self.model).generate(self.model, **own | {"custom_generate": loop})
            except Declined as declined:
                self._note_original_call(declined.cause)
                if (streamer := arguments.get("streamer")) is not None:
                    args, kwargs = (), arguments | {"streamer": calls.AfterPrompt(streamer)}
            else:
                progress = loop.progress
                assert progress is not None
                self._last = progress.call(started, progress.rounds / max(1, progress.steps))
                return output
        original = self.replaced or functools.partial(type(self.model).generate, self.model)
        output = original(*args, **kwargs)
        self._last = _original_call(arguments, output, started)
        return output

    def prepare(self, origin: Origin) -> None:
        """Packs the weights or moves them to disk, and compiles. If it raises, they are as they were."""
        weights, in_files = self.options.weights, keeps_weights_in_files(self.options)
        check_shardable(self.model, self._ranks)
        if self.options.parallel is not None and self._ranks.count == 1:
            self._note_unapplied("no launcher such as torchrun has started several processes", "parallel")
        if is_offloaded(self.model):
            self._note_unapplied("accelerate holds the offloaded weights", "weights")
            weights, in_files = None, False
        originals: dict[str, Any] = {}
        try:
            if (weights is not None or in_files) and not unsupported_reason(self.model):
                if weights is not None:
                    originals = pack_weights(self.model, weights, origin, in_files)
                if in_files:
                    originals = move_weights_to_disk(self.model, origin) | originals
                release_checkpoint(self.model)
                origin.release()
            self.speculation.prepare()
            if is_served := self.current_engine() is not None:
                self.speculation.prepare_own(self.engines, origin)
        except BaseException:
            swap_parameters(self.model, originals)
            raise
        if not is_served:
            # On the original code, packed weights would be slower as well as less exact.
            swap_parameters(self.model, originals)
            self._note_unapplied("the model fell back", "weights", "parallel")
            if load_weights_from_disk(self.model, parse_size(self.options.weight_memory)):
                self._note_unapplied("the model fell back", "weight_memory")
            else:
                consequence = "each forward pass reads its matrices from the disk"
                self.note_fallback("the model fell back", consequence)

    def current_engine(self) -> Engine | None:
        """The engine for the model as it is now, or None if the model has to run on its original code."""
        if disk := disk_of(engine := self._tracked.current()):
            self.disk_names.add(disk.name)
        return engine

    def own_engine(self) -> Engine | None:
        """The same, for what one rank may do alone. Compiling again would need all of them."""
        return self.current_engine() if self._ranks.count == 1 else self._tracked.latest.engine

    @property
    def engines(self) -> list[Engine]:
        """Those of the model's other adapters too."""
        return self._tracked.engines

    def engine_for_scoring(self) -> Engine | None:
        if self._ranks.count == 1:
            return self.current_engine()
        self.note_fallback("a rank may call the model alone", "scoring runs on the original code")
        return None

    def batcher(self, max_running: int, context: int = 0, adapters: Sequence[str] = ()) -> Batcher:
        return batcher_for(self, max_running, context, adapters)

    def note_fallback(self, cause: Unsupported | str, consequence: str) -> None:
        self._fallbacks.add(self._fallbacks.of_calls, cause, consequence)

    def record(self, call: Call) -> None:
        self._last = call

    def close(self) -> None:
        """Frees the engine, which this object's own cycles would keep until a garbage collection."""
        self._tracked.drop()
        self.speculation.close()

    def report(self) -> Report:
        with self._tracked.lock:
            # Only a copy that has never run needs compiling here, and a report should not raise.
            is_new_copy = not self._tracked.is_made and not self._tracked.latest.fallbacks
            engine = self.own_engine() if is_new_copy else self._tracked.latest.engine
        fallbacks = [*self._tracked.latest.fallbacks, *self._fallbacks.of_calls]
        if engine is None:
            weight_bytes = sum(contents_of(p).nbytes for p in self.model.parameters())
            return Report("transformers", fallbacks, weight_bytes, 0, self._last)
        decoder = engine.decoder
        return Report(
            decoder.backend.name,
            fallbacks,
            decoder.weight_bytes,
            decoder.kv.bytes_per_token,
            self._last,
            decoder.streamed.bytes_a_step,
            decoder.kv.state_bytes,
            self.speculation.nbytes,
        )

    def _note_unapplied(self, cause: str, *options: str) -> None:
        for name in options:
            if (value := getattr(self.options, name)) is not None:
                self.note_fallback(cause, f"{name}={value!r} was not applied")

    def _compile(self, fallbacks: list[str]) -> Engine | None:
        self.speculation.note_change()
        note = functools.partial(self._fallbacks.add, fallbacks)
        device = device_of(self.model)
        try:
            backend = backend_for_a_model(self.options.backend, device)
            if self.replaced is not None:
                raise Unsupported(
                    "its generate had already been replaced", remedy="Call optimize before that is done."
                )
            decoder = compile_model(self.model, backend, self.options)
        except Unsupported as cause:
            whole = "the whole model" if cause.part else type(self.model).__name__
            lost = "with no prefix reuse, drafts, weights= or kv="
            note(cause, f"{whole} runs on transformers' original code at its usual speed, {lost}")
            return None
        if ops := decoder.backend.ops_left_to_torch:
            note(explain_torch_ops(self.model, ops), "that part alone runs on torch, more slowly")
        if backend == "torch" and self.options.backend == "auto":
            note(why_no_kernels(device), "the torch backend runs the model")
        return make_engine(decoder, self.options, note)

    def _loop_for(self, arguments: dict[str, Any], salt: str | None) -> EngineLoop | None:
        engine = self.current_engine()
        if engine is None:
            return None
        try:
            config = calls.check_settings(
                self.model, arguments, calls.check_images(self.model, arguments, engine.decoder)
            )
            if (pixels := pixels_among(self.model, arguments)) and self._ranks.count > 1:
                raise Unsupported('the call passes images, which parallel="tensor" does not serve')
            if arguments.get("inputs_embeds") is not None:
                calls.check_embeddings(self.model, arguments, engine.decoder)
                check_takes_embeddings(self.model, engine.decoder)
        except Unsupported as cause:
            self._note_original_call(cause)
            return None
        calls.check_token_ids(arguments)
        if config.guidance_scale not in (None, 1):
            self.note_fallback(
                "the call sets guidance_scale", "its unconditional pass runs on the original code"
            )
        speculator = self.speculation.for_call(engine, arguments, self.note_fallback)
        images = functools.partial(self.images(engine).overlays, pixels, salt=salt) if pixels else None
        return EngineLoop(engine, self._ranks, speculator, salt, calls.passed_cache(arguments), images)

    def images(self, engine: Engine, follows_model: bool = True) -> ImagePrompts:
        return ImagePrompts(self._tracked, engine, follows_model)

    def _note_original_call(self, cause: Unsupported) -> None:
        cause.remedy = cause.remedy or "Calls without that are accelerated."
        self.note_fallback(cause, "the call runs on the original code, with no prefix reuse or drafts")


def _original_call(arguments: dict[str, Any], output: Any, started: float) -> Call:
    prompt, mask = calls.prompt_of(arguments), arguments.get("attention_mask")
    ids = prompt if isinstance(prompt, Tensor) and prompt.dim() else torch.empty(0)
    prompt_tokens = int(mask.count_nonzero()) if isinstance(mask, Tensor) else ids.numel()
    sequences = getattr(output, "sequences", output)
    new_tokens = sequences[..., ids.shape[-1] :].numel() if isinstance(sequences, Tensor) else 0
    return Call.on_original_code(prompt_tokens, new_tokens, started)
