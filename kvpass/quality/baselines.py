"""The unoptimized models that `verify` compares with."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpass.compiler.self_check.original import Original, Text
from kvpass.compiler.self_check.upcast import UpcastMode
from kvpass.errors import KVPassError
from kvpass.loading import checkpoint_at, unoptimized
from kvpass.upstream.transformers_private import revision_of
from kvpass.weights.packed_tensor import format_of


def rounded_by_kvpass(model: PreTrainedModel) -> list[int]:
    """The bits of each matrix that `weights=` has rounded. No checkpoint's formats are rotated."""
    return [form.bits for form in map(format_of, model.parameters()) if form and form.rotated]


def before_rounding(model: PreTrainedModel) -> PreTrainedModel:
    """The model itself, unless `weights=` has rounded it. Then it is loaded again from its checkpoint."""
    if not rounded_by_kvpass(model):
        return model
    problem = "verify needs the weights as they were before rounding, but"
    remedy = "Pass the original model as baseline=."
    if not model.name_or_path:
        raise KVPassError(f"{problem} this model came from no checkpoint. {remedy}")
    try:
        original = unoptimized(checkpoint_at(model.name_or_path, revision=revision_of(model.config)))
    except KVPassError as error:
        raise KVPassError(f"{problem} they cannot be loaded. {error} {remedy}") from error
    ours, theirs = ({name: p.shape for name, p in m.named_parameters()} for m in (model, original))
    if ours != theirs:
        raise KVPassError(f"{problem} this model is no longer that of {model.name_or_path}. {remedy}")
    original.generation_config = model.generation_config
    return original.to(model.device)


@torch.inference_mode()
def fp32_logits(model: PreTrainedModel, tokens: list[int]) -> Tensor:
    """After each token. A weight is upcast only while it is used, so that no copy is held."""
    original = Original(model)
    with UpcastMode(torch.float32):
        return original.forward(Text(tokens, list(range(len(tokens)))), len(tokens))[0]
