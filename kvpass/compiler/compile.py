"""From a model to a checked decoder: capture, passes and lowering, or a stored plan."""

import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from kvpass.compiler import plan_cache
from kvpass.compiler.capture.call_trace import collecting_calls, traced
from kvpass.compiler.capture.obstacles import unsupported_reason
from kvpass.compiler.capture.recording import plain_forward, record, signature_of
from kvpass.compiler.capture.tape import Tape
from kvpass.compiler.explanations import explaining, without_kernels
from kvpass.compiler.self_check.check import SelfCheck
from kvpass.errors import KVPassError, Unsupported
from kvpass.kernels.plan import Plan
from kvpass.kernels.sealed import BITS
from kvpass.options import Options
from kvpass.passes.lower import lower
from kvpass.passes.pipeline import DECODER_PASSES, run_passes
from kvpass.runtime.cache.budget import SHARE_OF_FREE_MEMORY
from kvpass.runtime.cache.sealed_plan import with_sealed_blocks
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.out_of_memory import reporting_memory
from kvpass.runtime.parallel.decoder import ShardedDecoder
from kvpass.runtime.parallel.setup import ranks_for, sample_of_weights
from kvpass.runtime.streaming.rewrite import ONLY_THE_RING
from kvpass.system import debug
from kvpass.system.sizes import parse_size, total_memory
from kvpass.weights.digest import digest_of
from kvpass.weights.dispatched import is_dispatched, is_offloaded
from kvpass.weights.model_tensors import named_tensors, replicate
from kvpass.weights.packed_tensor import file_matrix_of
from kvpass.weights.pages import trim_heap


def compile_model(
    model: PreTrainedModel,
    backend: str,
    options: Options | None = None,
    make: Callable[..., Decoder] = Decoder,
) -> Decoder:
    """Raises Unsupported, with the cause, if the model has to stay on its original code."""
    options = options or Options()
    ranks, budget = ranks_for(options), parse_size(options.weight_memory)
    budget = budget or (ONLY_THE_RING if is_offloaded(model) else None)
    with ranks.together("compiling a model"), _recorded(model) as (model, tape):
        signature = signature_of(tape)
        checked_decoder = functools.partial(
            _checked_decoder, model, tape, signature, backend, options, budget, make
        )
        tensors = named_tensors(model)
        stored = None if debug.enabled("graphs") else plan_cache.load(signature, tensors)
        if stored is not None:
            with suppress(Unsupported), _any_failure_falls_back():
                return checked_decoder(*stored)
        plan, evaluated = _make_plan(tape)
        _free_temporaries(model, has_cycles=True)
        decoder = checked_decoder(plan, evaluated)
        plan_cache.store(signature, plan, {name: tensors[name] for name in evaluated})
        return decoder


def decoder_for(model: PreTrainedModel, decoders: Sequence[Decoder]) -> Decoder | None:
    """The one that was compiled from the ops that the model's code calls with its present settings."""
    if decoders:
        with suppress(Unsupported), _recorded(model) as (model, tape):
            signature = signature_of(tape)
            for decoder in (decoder for decoder in decoders if decoder.recorded[0] == signature):
                if decoder.recorded[1] == SelfCheck(model, decoder).original_ops:
                    return decoder
    return None


def still_holds_for(decoder: Decoder, tensors: Mapping[str, Tensor], changed: Set[str]) -> bool:
    """Whether its plan and its self-check hold for these weights' new values too."""
    return all(digest_of([tensors[name]]) == decoder.fixed[name] for name in changed & decoder.fixed.keys())


def explain_torch_ops(model: PreTrainedModel, names: list[str]) -> Unsupported:
    """A plan does not know the modules that its ops came from, so the model is recorded again."""
    with _recorded(model) as (model, tape):
        return without_kernels(model, tape, names)


@contextmanager
def _recorded(model: PreTrainedModel) -> Iterator[tuple[PreTrainedModel, Tape]]:
    """The model with all its tensors on one device, and its ops."""
    if obstacle := unsupported_reason(model):
        raise Unsupported(obstacle, remedy="kvpass serves the model as soon as that is changed.")
    with _any_failure_falls_back():
        model = replicate(model) if is_dispatched(model) else model
    with explaining(model), torch.autocast(model.device.type, enabled=False), collecting_calls() as calls:
        try:
            with _any_failure_falls_back(lambda: " (in capture)"):
                tape = record(model)
            with _any_failure_falls_back():
                yield model, tape
        except Unsupported:
            # The guards have to see the cause go. The self-check traces for them, if it got that far.
            if id(plain_forward.__code__) not in calls:
                with suppress(Exception), traced():
                    record(model)
            raise


def _make_plan(tape: Tape) -> tuple[Plan, list[str]]:
    """With the names of the weights whose values the passes have read."""
    layout = "kvpass: compiling, {desc} ({n}/{total}, {elapsed})"
    with tqdm(total=len(DECODER_PASSES), desc="capture", bar_format=layout, leave=False) as progress:
        stages = ["capture"]

        def on_pass(name: str) -> None:
            stages.append(name)
            progress.update()
            progress.set_description_str(name)

        with _any_failure_falls_back(lambda: f" (in {stages[-1]})"):
            graph = run_passes(GraphModule(nn.Module(), tape.graph()), DECODER_PASSES, on_pass).graph
        inputs = graph.find_nodes(op="placeholder")
        return lower(graph), [node.meta["role"] for node in inputs if node.meta.get("is_evaluated")]


def _checked_decoder(
    model: PreTrainedModel,
    tape: Tape,
    signature: str,
    backend: str,
    options: Options,
    budget: int | None,
    make: Callable[..., Decoder],
    plan: Plan,
    evaluated: list[str],
) -> Decoder:
    sealed = plan if options.kv is None else with_sealed_blocks(plan, BITS[options.kv])
    total = total_memory(model.device)
    max_kv_bytes = min(total, parse_size(options.cache_memory) or int(SHARE_OF_FREE_MEMORY * total))
    ranks = ranks_for(options)
    subject = ranks.count > 1 and (
        list(plan.weights),
        sealed.layers,
        options.weights,
        sample_of_weights(model),
    )
    with ranks.together("sharding a model", subject):
        with torch.inference_mode():
            make = functools.partial(ShardedDecoder, ranks) if ranks.count > 1 else make
            decoder = make(sealed, named_tensors(model), backend, model.device, max_kv_bytes, budget)
        (check := SelfCheck(model, decoder)).run(plan, tape, signature, ranks)
    decoder.recorded = signature, check.original_ops
    decoder.fixed = check.fixed | {name: digest_of([decoder.tensors[name]]) for name in evaluated}
    _free_temporaries(model, has_cycles=False)
    return decoder


def _free_temporaries(model: PreTrainedModel, has_cycles: bool) -> None:
    """By a run of the original code. Where weights are streamed, it would count against their budget."""
    if any(map(file_matrix_of, model.parameters())):
        if has_cycles:
            gc.collect()
        trim_heap()


@contextmanager
def _any_failure_falls_back(place: Callable[[], str] = str) -> Iterator[None]:
    # Capture runs code that kvpass has never seen, and whatever that raises, the original may still work.
    try:
        with reporting_memory():
            yield
    except KVPassError:
        raise
    except Exception as error:
        detail = f"{type(error).__name__}: {error}{place()}"
        raise Unsupported("kvpass could not compile its code", detail=detail) from error
