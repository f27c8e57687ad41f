"""Recurrent layers zero a pad's input. A bias may still bring it into their state."""

import torch
from transformers import PreTrainedModel

from kvpass.compiler.capture.mixers import run_mixers_on_torch
from kvpass.compiler.capture.recording import plain_forward
from kvpass.errors import Unsupported
from kvpass.runtime.decoder import Decoder
from kvpass.upstream.cache_states import states_in
from kvpass.upstream.transformers_private import CACHE_ARGUMENT
from kvpass.weights.model_tensors import replicate


def check_ignores_pads(model: PreTrainedModel, decoder: Decoder) -> None:
    if not decoder.probe(_ignores_pads, run=lambda: _ignores_pads(replicate(model), decoder.vocabulary)):
        raise Unsupported("the prompts are padded, and the pads change the model's recurrent state")


@torch.no_grad()
def _ignores_pads(model: PreTrainedModel, vocabulary: int) -> bool:
    run_mixers_on_torch(model)
    ids = torch.arange(3, 6, device=model.device)[None] % vocabulary
    zeros = torch.zeros_like(ids)
    states = states_in(
        plain_forward(model, ids, zeros, attention_mask=zeros, use_cache=True).get(CACHE_ARGUMENT)
    )
    return bool(states) and not any(state.any() for state in states.values())
