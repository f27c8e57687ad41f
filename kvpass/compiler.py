"""From a model to a checked decoder: capture, passes and lowering, or a stored plan."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from kvpass import debug, plan_cache
from kvpass.capture.obstacles import check_capturable
from kvpass.capture.signature import signature_of
from kvpass.capture.trace import capture
from kvpass.errors import KVPassError, Unsupported
from kvpass.kernels.plan import Plan
from kvpass.kernels.sealed import BITS
from kvpass.options import Options
from kvpass.parallel_setup import ranks_for, sample_of_weights
from kvpass.passes.lower import lower
from kvpass.passes.pipeline import DECODER_PASSES, run_passes
from kvpass.runtime.cache.budget import SHARE_OF_FREE_MEMORY
from kvpass.runtime.cache.sealed_plan import with_sealed_blocks
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.out_of_memory import reporting_memory
from kvpass.runtime.streaming.rewrite import ONLY_THE_RING
from kvpass.self_check import self_check
from kvpass.sizes import parse_size, total_memory
from kvpass.weights.dispatched import is_dispatched, is_offloaded
from kvpass.weights.model_tensors import named_tensors, sharing_tensors
from kvpass.weights.packed_tensor import file_matrix_of
from kvpass.weights.pages import give_back_free_pages


def compile_model(model: PreTrainedModel, backend: str, options: Options | None = None) -> Decoder:
    """Raises Unsupported, with the cause, if the model has to stay on its original code."""
    options = options or Options()
    ranks, budget = ranks_for(options), parse_size(options.weight_memory)
    with ranks.together("compiling a model"):
        check_capturable(model)
        if is_dispatched(model):
            budget = budget or (ONLY_THE_RING if is_offloaded(model) else None)
            with _any_failure_falls_back():
                model = sharing_tensors(model)
        return _compiled(model, functools.partial(_checked_decoder, model, backend, options, budget))


def _compiled(model: PreTrainedModel, checked_decoder: Callable[[Plan], Decoder]) -> Decoder:
    with _any_failure_falls_back(), torch.autocast(model.device.type, enabled=False):
        signature = signature_of(model)
        stored = None if debug.enabled("graphs") else plan_cache.load(signature)
        if stored is not None:
            try:
                with _any_failure_falls_back():
                    return checked_decoder(stored)
            except Unsupported:
                pass  # the model changed in a way that the signature does not cover
        plan = _make_plan(model)
        _free_what_was_left(model, has_cycles=True)
        decoder = checked_decoder(plan)
        plan_cache.store(signature, plan)
        return decoder


def _make_plan(model: PreTrainedModel) -> Plan:
    layout = "kvpass: compiling, {desc} ({n}/{total}, {elapsed})"
    with tqdm(total=len(DECODER_PASSES), desc="capture", bar_format=layout, leave=False) as progress:
        stages = ["capture"]

        def on_pass(name: str) -> None:
            stages.append(name)
            progress.update()
            progress.set_description_str(name)

        with _any_failure_falls_back(lambda: f" (in {stages[-1]})"):
            graph = run_passes(capture(model), DECODER_PASSES, on_pass).graph
        return lower(graph)


def _checked_decoder(
    model: PreTrainedModel, backend: str, options: Options, budget: int | None, plan: Plan
) -> Decoder:
    if options.kv is not None:
        plan = with_sealed_blocks(plan, BITS[options.kv])
    total = total_memory(model.device)
    most_kv_bytes = min(total, parse_size(options.cache_memory) or int(SHARE_OF_FREE_MEMORY * total))
    ranks = ranks_for(options)
    subject = ranks.count > 1 and (list(plan.weights), plan.layers, options.weights, sample_of_weights(model))
    with ranks.together("sharding a model", subject):
        with torch.inference_mode():
            decoder = Decoder(plan, named_tensors(model), backend, model.device, most_kv_bytes, budget, ranks)
        self_check(model, decoder)
    _free_what_was_left(model, has_cycles=False)
    return decoder


def _free_what_was_left(model: PreTrainedModel, has_cycles: bool) -> None:
    """By a run of the original code. Where weights are streamed, it would count against their budget."""
    if any(map(file_matrix_of, model.parameters())):
        if has_cycles:
            gc.collect()
        give_back_free_pages()


@contextmanager
def _any_failure_falls_back(place: Callable[[], str] = str) -> Iterator[None]:
    # Capture runs code that kvpass has never seen, and whatever that raises, the original may still work.
    try:
        with reporting_memory():
            yield
    except KVPassError:
        raise
    except Exception as error:
        cause = next(iter(str(error).splitlines()), "")
        raise Unsupported(f"compiling it failed with {type(error).__name__}: {cause}{place()}") from error
