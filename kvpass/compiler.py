"""From a model to a checked decoder: capture, passes and lowering, or a stored plan."""

from collections.abc import Iterator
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
from kvpass.passes.lower import lower
from kvpass.passes.pipeline import DECODER_PASSES, run_passes
from kvpass.runtime.cache.budget import SHARE_OF_FREE_MEMORY
from kvpass.runtime.cache.sealed_plan import with_sealed_blocks
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.engine import reporting_memory
from kvpass.self_check import self_check
from kvpass.sizes import parse_size, total_memory
from kvpass.weights.model_tensors import named_tensors


def compile_model(model: PreTrainedModel, backend: str, options: Options | None = None) -> Decoder:
    """Raises Unsupported, with the cause, if the model has to stay on its original code."""
    options = options or Options()
    check_capturable(model)
    with _any_failure_falls_back(), torch.autocast(model.device.type, enabled=False):
        signature = signature_of(model)
        stored = None if debug.enabled("graphs") else plan_cache.load(signature)
        if stored is not None:
            try:
                with _any_failure_falls_back():
                    return _checked_decoder(model, stored, backend, options)
            except Unsupported:
                pass  # the model changed in a way that the signature does not cover
        plan = _make_plan(model)
        decoder = _checked_decoder(model, plan, backend, options)
        plan_cache.store(signature, plan)
        return decoder


def _make_plan(model: PreTrainedModel) -> Plan:
    layout = "kvpass: compiling, {desc} ({n}/{total}, {elapsed})"
    with tqdm(total=len(DECODER_PASSES), desc="capture", bar_format=layout, leave=False) as progress:

        def on_pass(name: str) -> None:
            progress.update()
            progress.set_description_str(name)

        return lower(run_passes(capture(model), DECODER_PASSES, on_pass).graph)


def _checked_decoder(model: PreTrainedModel, plan: Plan, backend: str, options: Options) -> Decoder:
    if options.kv is not None:
        plan = with_sealed_blocks(plan, BITS[options.kv])
    total = total_memory(model.device)
    most_kv_bytes = min(total, parse_size(options.cache_memory) or int(SHARE_OF_FREE_MEMORY * total))
    with torch.inference_mode():
        decoder = Decoder(
            plan,
            named_tensors(model),
            backend,
            model.device,
            most_kv_bytes,
            parse_size(options.weight_memory),
        )
    self_check(model, decoder)
    return decoder


@contextmanager
def _any_failure_falls_back() -> Iterator[None]:
    # Capture runs code that kvpass has never seen, and whatever that raises, the original may still work.
    try:
        with reporting_memory():
            yield
    except KVPassError:
        raise
    except Exception as error:
        cause = next(iter(str(error).splitlines()), "")
        raise Unsupported(f"compiling it failed with {type(error).__name__}: {cause}") from error
