"""Some models scale what they look up, but not the `inputs_embeds` that they are given."""

import torch
from transformers import PreTrainedModel

from kvpass.errors import Unsupported
from kvpass.runtime.decoder import Decoder
from kvpass.weights.model_tensors import replicate


def check_takes_embeddings(model: PreTrainedModel, decoder: Decoder) -> None:
    if _takes_embeddings not in decoder.probes:
        decoder.probes[_takes_embeddings] = _takes_embeddings(replicate(model), decoder.vocabulary)
    if not decoder.probes[_takes_embeddings]:
        raise Unsupported("the call passes inputs_embeds, which the model treats otherwise than its own")


@torch.no_grad()
def _takes_embeddings(model: PreTrainedModel, vocabulary: int) -> bool:
    ids = torch.arange(3, 6, device=model.device)[None] % vocabulary
    same = {"attention_mask": torch.ones_like(ids), "use_cache": False, "return_dict": True}
    same["position_ids"] = torch.arange(3, device=ids.device)[None]
    expected = model.forward(input_ids=ids, **same).logits.float()
    given = model.forward(inputs_embeds=model.get_input_embeddings()(ids), **same).logits
    return given.shape == expected.shape and bool((given - expected).norm() <= 1e-5 * expected.norm())
