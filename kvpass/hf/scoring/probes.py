"""What short passes of a model's original code show of its forward pass. Each is run once."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from kvpass.compiler.capture.mixers import run_mixers_on_torch
from kvpass.compiler.capture.recording import plain_forward
from kvpass.compiler.self_check.upcast import UpcastMode
from kvpass.errors import Unsupported
from kvpass.hf.scoring.loss import loss_of
from kvpass.runtime.decoder import Decoder
from kvpass.upstream.transformers_private import CACHE_ARGUMENT
from kvpass.weights.dispatched import device_of
from kvpass.weights.model_tensors import replicate

Answer = TypeVar("Answer")
_PADS = 5


class Output(NamedTuple):
    """What it returns."""

    kind: type
    dtype: torch.dtype
    has_usual_loss: bool
    takes_count: bool  # its loss heeds `num_items_in_batch`
    has_usual_cache: bool


class Numbering(NamedTuple):
    is_relative: bool  # moving all positions changes nothing
    counts_pads: bool  # without `position_ids`, a token's position is its column
    can_shift: bool  # it takes `position_ids`
    has_blind_pads: bool  # a pad on the left has the logits that it has alone


def _probe(
    function: Callable[[PreTrainedModel, Decoder], Answer],
) -> Callable[[PreTrainedModel, Decoder], Answer]:
    def run(model: PreTrainedModel, decoder: Decoder) -> Answer:
        try:
            return function(model, decoder)
        except Unsupported:
            raise
        except Exception as error:  # such as from a model that takes no labels
            raise Unsupported(
                "the model's forward pass takes unusual arguments", detail=repr(error)
            ) from error

    def answer(model: PreTrainedModel, decoder: Decoder) -> Answer:
        device = decoder.kv.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        return decoder.probe(function, autocast, run=functools.partial(run, model, decoder))

    return answer


@_probe
def output_of(model: PreTrainedModel, decoder: Decoder) -> Output:
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    ids = torch.tensor([[3, pad_id, 4]], device=device_of(model)) % decoder.vocabulary
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(model.forward).parameters.values())
    counted = {"num_items_in_batch": 5} if takes_any else {}
    own = model.forward(input_ids=ids, labels=ids, use_cache=True, return_dict=True, **counted)
    if own.keys() - {CACHE_ARGUMENT} != {"loss", "logits"}:
        raise Unsupported("the model's forward pass returns more than logits, a loss and a cache")
    # A plan has the positions and the mask of `generate`. Given none, RoBERTa makes others from the ids.
    planned = plain_forward(model, ids, torch.arange(3, device=ids.device)[None], use_cache=True)
    if not torch.allclose(own.logits, planned.logits, rtol=1e-5, atol=1e-5):
        raise Unsupported("the model's forward pass numbers tokens otherwise than its generate does")
    is_mean, takes_count = (
        torch.allclose(loss_of(model, own.logits, ids, count), own.loss.float(), rtol=1e-6, atol=0)
        for count in (None, 5)
    )
    has_usual_cache = len(getattr(own.get(CACHE_ARGUMENT), "layers", ())) == len(usual_cache(model).layers)
    return Output(type(own), own.logits.dtype, is_mean or takes_count, takes_count, has_usual_cache)


@_probe
def numbering_of(model: PreTrainedModel, decoder: Decoder) -> Numbering:
    run_mixers_on_torch(original := replicate(model))
    ids = torch.arange(3, 7 + _PADS, device=original.device)[None] % decoder.vocabulary
    columns = torch.arange(ids.shape[1], device=ids.device)[None]
    with torch.inference_mode(), UpcastMode(torch.float32), torch.autocast(ids.device.type, enabled=False):
        padded = original(input_ids=ids, attention_mask=(columns >= _PADS).long(), use_cache=False).logits[0]
        alone, shifted = (
            plain_forward(original, ids[:, _PADS:], columns[:, _PADS:] - less, use_cache=False).logits[0]
            for less in (_PADS, 0)
        )
        can_shift = "position_ids" in inspect.signature(model.forward).parameters
        counts_pads = can_shift and _agree(padded[_PADS:], shifted)
        if not (counts_pads or _agree(padded[_PADS:], alone)):
            raise Unsupported("pads on the left change the model's logits")
        pad = logits_of_pads(original, ids[:, _PADS - 1], columns[:, _PADS - 1] if counts_pads else None)
        is_relative = _agree(alone, shifted)
        return Numbering(is_relative, counts_pads, can_shift, _agree(pad[0], padded[_PADS - 1]))


@_probe
def hidden_width(model: PreTrainedModel, decoder: Decoder) -> int:
    """Raises Unsupported unless the decoder's hidden states are what the model's layers give."""
    run_mixers_on_torch(original := replicate(model))
    seen: list[Tensor] = []
    original.base_model.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    original.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    original(input_ids=torch.arange(3, 6, device=original.device)[None] % decoder.vocabulary, use_cache=False)
    if decoder.head_input is None or len(seen) != 2 or not torch.equal(seen[0].float(), seen[1].float()):
        raise Unsupported("TRL asks for hidden states, and the model's head takes something else")
    return seen[0].shape[-1]


def logits_of_pads(model: PreTrainedModel, ids: Tensor, positions: Tensor | None) -> Tensor:
    """[pads, vocabulary], of pads that see no token."""
    given: dict[str, Any] = {} if positions is None else {"position_ids": positions[:, None]}
    mask = torch.zeros_like(ids)[:, None]
    return model(input_ids=ids[:, None], attention_mask=mask, use_cache=False, **given).logits[:, 0]


def usual_cache(model: PreTrainedModel) -> DynamicCache:
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def _agree(first: Tensor, second: Tensor) -> bool:
    usable = second.abs() < 1e4
    return bool((first - second)[usable].norm() <= 2e-5 * second[usable].norm())
