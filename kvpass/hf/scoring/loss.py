"""The loss that a model would return."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss, pad
from transformers import PreTrainedModel

from kvpass.upstream.transformers_private import has_causal_lm_loss

IGNORED = -100  # as a label
_LOGITS_AT_ONCE = 1 << 19  # about what the caches hold


def loss_of(model: PreTrainedModel, logits: Tensor, labels: Tensor, count: Any = None) -> Tensor:
    """`count` is what the sum is divided by, if not by the number of labels."""
    rows = math.ceil(_LOGITS_AT_ONCE / logits.shape[-1])
    if not (labels.is_cpu and logits.is_cpu and labels.numel() > rows and has_causal_lm_loss(model)):
        counted = {} if count is None else {"num_items_in_batch": count}
        return model.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **counted)
    # The same bits, without two fp32 copies of all the logits.
    targets = pad(labels, (0, 1), value=IGNORED)[:, 1:].flatten()
    parts = zip(logits.flatten(0, 1).split(rows), targets.split(rows), strict=True)
    losses = torch.cat([cross_entropy(part.float(), own, reduction="none") for part, own in parts])
    loss = nll_loss(-losses[:, None], targets.clamp(max=0), reduction="mean" if count is None else "sum")
    return loss if count is None else loss / count
