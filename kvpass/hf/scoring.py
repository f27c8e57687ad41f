"""Serves a plain `model(input_ids)` without gradients, as perplexity loops and evaluations call it."""

import inspect
import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss, pad
from transformers import DynamicCache, PreTrainedModel

from kvpass.compiler.capture.recording import plain_forward
from kvpass.errors import KVPassError
from kvpass.hf.optimized import OptimizedGenerate
from kvpass.hf.returned_cache import fill_cache, keeps_whole_text
from kvpass.runtime.engine import Engine
from kvpass.runtime.texts import AllLogits
from kvpass.upstream.torch_private import CallInterceptor, global_forward_hooks, is_being_traced
from kvpass.upstream.transformers_private import CACHE_ARGUMENT, has_causal_lm_loss

_UNDERSTOOD = {"input_ids", "attention_mask", "labels", "use_cache", "return_dict", "logits_to_keep"}
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states")
_IGNORED = -100  # as a label
_LOGITS_AT_ONCE = 1 << 19  # about what the caches hold


class _Output(NamedTuple):
    """What the model's own forward pass returns."""

    kind: type
    dtype: torch.dtype
    has_usual_loss: bool
    has_usual_cache: bool


class Scoring(CallInterceptor):
    """Whatever it does not serve goes to the original code, with no warning."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_plain_inference(self.module) and len(args) + ("input_ids" in kwargs) == 1:
            given = {name: value for name, value in kwargs.items() if value is not None}
            # The original code has errors of its own for bad input, and no limit on its cache.
            with suppress(KVPassError):
                if (
                    output := _scored(self.module, given | dict(zip(["input_ids"], args, strict=False)))
                ) is not None:
                    return output
        return self.original(*args, **kwargs)


def _is_plain_inference(model: PreTrainedModel) -> bool:
    if is_being_traced() or torch.is_grad_enabled() or model.training or "forward" in vars(model):
        return False
    return not (global_forward_hooks() or torch.is_autocast_enabled(model.device.type))


def _scored(model: PreTrainedModel, given: dict[str, Any]) -> Any:
    generate = vars(model).get("generate")
    if not isinstance(generate, OptimizedGenerate) or not _is_plain_call(model, given):
        return None
    if (engine := generate.engine_for_scoring()) is None or (output := _output_of(model, engine)) is None:
        return None
    ids, labels, length = given["input_ids"], given.get("labels"), given["input_ids"].shape[1]
    use_cache = given.get("use_cache", getattr(model.config.get_text_config(), "use_cache", False))
    if (
        not engine.decoder.plan.serves(length)
        or (use_cache and not (output.has_usual_cache and engine.decoder.matches_own_cache))
        or (labels is not None and not output.has_usual_loss)
    ):
        return None

    scored = AllLogits(ids.tolist(), min(length, given.get("logits_to_keep") or length), output.dtype)
    cache = _usual_cache(model) if use_cache else None
    keeps_all_kv = cache is not None and keeps_whole_text(cache, engine.decoder)
    for request in (requests := scored.requests(engine.decoder.plan)):
        request.keeps_all_kv = keeps_all_kv
    with engine.serving(requests):
        engine.run(requests)
        logits = scored.tensor
        if cache is not None:
            fill_cache(cache, engine, requests, None, length)
        loss = None if labels is None else _loss(model, logits, labels)
    result = output.kind(loss=loss, logits=logits, **{CACHE_ARGUMENT: cache} if use_cache else {})
    return result if given.get("return_dict", model.config.return_dict) else result.to_tuple()


def _is_plain_call(model: PreTrainedModel, given: dict[str, Any]) -> bool:
    ids, mask, kept = given.get("input_ids"), given.get("attention_mask"), given.get("logits_to_keep", 0)
    if any(given.get(name, getattr(model.config, name, False)) for name in _EXTRA_OUTPUTS):
        return False
    if given.keys() - _UNDERSTOOD - set(_EXTRA_OUTPUTS) or type(kept) is not int or kept < 0:
        return False
    if kept and "logits_to_keep" not in inspect.signature(model.forward).parameters:
        return False
    if type(ids) is not Tensor or ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64):
        return False
    # The original computes logits for padding too, which no causal step would give.
    is_whole = mask is None or (
        isinstance(mask, Tensor) and mask.shape == ids.shape and bool((mask == 1).all())
    )
    return is_whole and ids.numel() > 0 and ids.device == model.device


def _output_of(model: PreTrainedModel, engine: Engine) -> _Output | None:
    if _output_of not in (probes := engine.decoder.probes):
        probes[_output_of] = None  # so that the probe's own calls go to the original code
        with suppress(Exception):  # such as from a model that takes no labels
            probes[_output_of] = _probed_output(model, engine.decoder.vocabulary)
    return probes.get(_output_of)


def _probed_output(model: PreTrainedModel, vocabulary: int) -> _Output | None:
    """From short passes of the original code. None if that returns more than kvpass can, or other logits."""
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    ids = torch.tensor([[3, pad_id, 4]], device=model.device) % vocabulary
    own = model.forward(input_ids=ids, labels=ids, use_cache=True, return_dict=True)
    if own.keys() - {CACHE_ARGUMENT} != {"loss", "logits"}:
        return None
    # A plan has the positions and the mask of `generate`. Given none, RoBERTa makes others from the ids.
    planned = plain_forward(model, ids, torch.arange(3, device=ids.device)[None], use_cache=True)
    if not torch.allclose(own.logits, planned.logits, rtol=1e-5, atol=1e-5):
        return None
    has_usual_loss = torch.allclose(_loss(model, own.logits, ids), own.loss.float(), rtol=1e-6, atol=0)
    has_usual_cache = len(getattr(own.get(CACHE_ARGUMENT), "layers", ())) == len(_usual_cache(model).layers)
    return _Output(type(own), own.logits.dtype, has_usual_loss, has_usual_cache)


def _usual_cache(model: PreTrainedModel) -> DynamicCache:
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def _loss(model: PreTrainedModel, logits: Tensor, labels: Tensor) -> Tensor:
    rows = math.ceil(_LOGITS_AT_ONCE / logits.shape[-1])
    is_plain = type(labels) is Tensor and labels.shape == logits.shape[:-1] and labels.is_cpu
    if not (is_plain and logits.is_cpu and labels.numel() > rows and has_causal_lm_loss(model)):
        return model.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1])
    # The same bits, without two fp32 copies of all the logits.
    targets = pad(labels, (0, 1), value=_IGNORED)[:, 1:].flatten()
    parts = zip(logits.flatten(0, 1).split(rows), targets.split(rows), strict=True)
    losses = torch.cat([cross_entropy(part.float(), own, reduction="none") for part, own in parts])
    return nll_loss(-losses[:, None], targets.clamp(max=0))
