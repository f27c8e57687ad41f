"""Some models scale what they look up, but not the `inputs_embeds` that they are given."""

import functools

import torch
from transformers import PreTrainedModel

from kvpass.compiler.capture.recording import plain_forward
from kvpass.errors import Unsupported
from kvpass.runtime.decoder import Decoder
from kvpass.weights.model_tensors import replicate


def check_takes_embeddings(model: PreTrainedModel, decoder: Decoder) -> None:
    if not decoder.probe(
        _takes_embeddings, run=lambda: _takes_embeddings(replicate(model), decoder.vocabulary)
    ):
        raise Unsupported("the call passes inputs_embeds, which the model treats otherwise than its own")


@torch.no_grad()
def _takes_embeddings(model: PreTrainedModel, vocabulary: int) -> bool:
    ids = torch.arange(3, 6, device=model.device)[None] % vocabulary
    forward = functools.partial(plain_forward, model, ids, torch.arange(3, device=ids.device)[None])
    expected = forward(use_cache=False).logits.float()
    given = forward(use_cache=False, input_ids=None, inputs_embeds=model.get_input_embeddings()(ids)).logits
    return given.shape == expected.shape and bool((given - expected).norm() <= 1e-5 * expected.norm())
