"""Which forward passes the engine serves. Anything not known to be servable falls back."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpass.errors import KVPassError, Unsupported
from kvpass.hf.calls import check_images
from kvpass.hf.images.inputs import PIXELS
from kvpass.runtime.decoder import Decoder
from kvpass.upstream.trl_private import FUSED_HEAD

_UNDERSTOOD = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "labels",
    "num_items_in_batch",
    "logits_to_keep",
}
_UNDERSTOOD |= {"use_cache", "return_dict", FUSED_HEAD}
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def by_name(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that are not None."""
    positional = dict(zip(inspect.signature(model.forward).parameters if args else (), args, strict=False))
    if len(positional) < len(args) or positional.keys() & kwargs.keys():
        raise KVPassError("The call has too many arguments.")
    return {name: value for name, value in (positional | kwargs).items() if value is not None}


def check_arguments(model: PreTrainedModel, decoder: Decoder, given: dict[str, Any]) -> None:
    for name in _EXTRA_OUTPUTS:
        if given.get(name, getattr(model.config, name, False)):
            raise Unsupported(f"a forward pass is asked for {name}")
    types = [] if PIXELS in given else check_images(model, given, decoder)
    if others := given.keys() - {*_UNDERSTOOD, *_EXTRA_OUTPUTS, *types}:
        raise Unsupported(f"a forward pass is given {PIXELS if PIXELS in others else min(others)}")
    ids, kept = given.get("input_ids"), given.get("logits_to_keep", 0)
    if (
        type(ids) is not Tensor
        or ids.dim() != 2
        or ids.dtype not in (torch.int32, torch.int64)
        or not ids.numel()
    ):
        raise KVPassError("input_ids is no batch of token ids.")
    if type(kept) is not int or kept < 0:
        raise Unsupported("a forward pass is given logits_to_keep that is no count")
    if kept and ("labels" in given or "logits_to_keep" not in inspect.signature(model.forward).parameters):
        raise Unsupported("a forward pass is given logits_to_keep with labels, or the model ignores it")
    if given.get(FUSED_HEAD) and not ("labels" in given and "forward" in vars(model)):
        raise Unsupported(f"a forward pass is given {FUSED_HEAD} without labels")
    for name in given.keys() & {"attention_mask", "labels", "position_ids"}:
        shapes = [ids.shape, *[(1, ids.shape[1])] * (name == "position_ids")]
        if type(given[name]) is not Tensor or given[name].shape not in shapes:
            raise Unsupported(f"a forward pass is given {name} of another shape than its ids")
