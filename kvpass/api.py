"""Switching kvpass on and off for a model, and asking what it did."""

import functools
from typing import Any, TypeVar

from torch import nn

from kvpass.cache_handle import CacheHandle
from kvpass.causal_lm import causal_lm_in
from kvpass.errors import KVPassError
from kvpass.optimized import OptimizedGenerate
from kvpass.options import Options
from kvpass.reporting import Report
from kvpass.transformers_private import drop_decoding_loops, support_decoding_loops

Model = TypeVar("Model", bound=nn.Module)


def optimize(model: Model, **options: Any) -> Model:
    """Makes `model.generate` run on kvpass, in place, and returns the same object.

    The options are the fields of `kvpass.Options`. Calling it again starts afresh with the new
    options. If it raises, the model is as it was before.
    """
    chosen = Options(**options)
    target = causal_lm_in(model)
    current = vars(target).get("generate")
    generate = OptimizedGenerate(
        target, chosen, current.replaced if isinstance(current, OptimizedGenerate) else current
    )
    generate.speculation.prepare()
    generate.current_engine()
    support_decoding_loops(target)
    target.generate = generate
    return model


def restore(model: Model) -> Model:
    """Undoes `optimize`, and frees what it held. Harmless on a model that is not optimized."""
    target = causal_lm_in(model)
    generate = vars(target).get("generate")
    if isinstance(generate, OptimizedGenerate):
        del target.generate
        drop_decoding_loops(target)
        if generate.replaced is not None:
            target.generate = generate.replaced
    return model


def report(model: nn.Module) -> Report:
    """The backend, what fell back and why, the memory used, and the figures of the latest call."""
    return optimized_generate(model).report()


def cache(model: nn.Module) -> CacheHandle:
    """The model's KV cache: to warm, pin, flush, clear or inspect."""
    optimized_generate(model)
    return CacheHandle(functools.partial(optimized_generate, model))


def optimized_generate(model: nn.Module) -> OptimizedGenerate:
    generate = vars(causal_lm_in(model)).get("generate")
    if not isinstance(generate, OptimizedGenerate):
        raise KVPassError("This model is not optimized. Call kvpass.optimize(model) first.")
    return generate
