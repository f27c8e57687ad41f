"""Switching kvpass on and off for a model, and asking what it did."""

import functools
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from kvpass.errors import KVPassError
from kvpass.hf.batching import methods as batch_methods
from kvpass.hf.cache_handle import CacheHandle
from kvpass.hf.causal_lm import causal_lm_in, is_pipeline
from kvpass.hf.optimized import OptimizedGenerate
from kvpass.hf.scoring.forward import Scoring
from kvpass.options import Options
from kvpass.reporting import Report
from kvpass.runtime.parallel.setup import ranks_for, share_cores
from kvpass.upstream.transformers_private import drop_decoding_loops, support_decoding_loops
from kvpass.weights.conversion import set_ddp_ignored, support_packed, unpack_weights
from kvpass.weights.origin import Origin

Model = TypeVar("Model")


def optimize(model: Model, **options: Any) -> Model:
    """Makes `generate`, `generate_batch` and plain scoring run on kvpass, in place, and returns the model.

    Given a pipeline, it optimizes its model and returns the pipeline. The options are the fields of
    `kvpass.Options`. Calling it again starts afresh with the new options. If it raises, the model is as it
    was before.
    """
    if is_pipeline(model):
        optimize(model.model, **options)  # type: ignore[attr-defined]
        return model
    chosen = Options(**options)
    share_cores()
    with ranks_for(chosen).together("optimizing a model"):
        switch_on(causal_lm_in(model), chosen, Origin())
    _set_ddp_ignored_through_peft(model, ignore_packed=True)
    if not hasattr(model, "generate"):  # as with what `accelerator.prepare` returns
        model.generate = functools.partial(_generate_within, model)  # type: ignore[attr-defined]
    return model


def _set_ddp_ignored_through_peft(model: Any, ignore_packed: bool) -> None:
    """The parameters have other names there."""
    if hasattr(type(model), "get_base_model"):
        set_ddp_ignored(model, ignore_packed)


def _generate_within(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module.generate(*args, **kwargs)


def switch_on(model: PreTrainedModel, options: Options, origin: Origin) -> None:
    current = vars(model).get("generate")
    generate = OptimizedGenerate(
        model, options, current.replaced if isinstance(current, OptimizedGenerate) else current
    )
    generate.prepare(origin)
    support_packed(model)
    support_decoding_loops(model)
    Scoring.put_on(model)
    batch_methods.put_on(model)
    model.generate = generate
    if isinstance(current, OptimizedGenerate):
        current.close()


def restore(model: Model) -> Model:
    """Undoes `optimize`, and frees what it held. Harmless on a model that is not optimized.

    Quantised weights become ordinary parameters that keep their rounded values.
    """
    target = causal_lm_in(model)
    _set_ddp_ignored_through_peft(model, ignore_packed=False)
    unpack_weights(target)
    support_packed(target)
    generate = vars(target).get("generate")
    if isinstance(generate, OptimizedGenerate):
        del target.generate
        generate.close()
        drop_decoding_loops(target)
        Scoring.take_off(target)
        batch_methods.take_off(target)
        if generate.replaced is not None:
            target.generate = generate.replaced
    if getattr(vars(model).get("generate"), "func", None) is _generate_within:
        del model.generate  # type: ignore[attr-defined]
    return model


def report(model: Any) -> Report:
    """The backend, what fell back and why, the memory used, and the figures of the latest call."""
    return optimized_generate(model).report()


def cache(model: Any) -> CacheHandle:
    """The model's KV cache: to warm, pin, flush, clear or inspect."""
    optimized_generate(model)
    return CacheHandle(functools.partial(optimized_generate, model))


def optimized_generate(model: nn.Module) -> OptimizedGenerate:
    generate = vars(causal_lm_in(model)).get("generate")
    if not isinstance(generate, OptimizedGenerate):
        raise KVPassError("This model is not optimized. Call kvpass.optimize(model) first.")
    return generate
