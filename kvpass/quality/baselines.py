"""The unoptimized models that `verify` compares with."""

from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from kvpass.errors import KVPassError
from kvpass.kernels.interpreter import NARROW_DTYPES
from kvpass.loading import checkpoint_at, unoptimized
from kvpass.upstream.transformers_private import revision_of
from kvpass.weights.model_tensors import sharing_tensors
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


class _Widened(nn.Module):
    def forward(self, tensor: Tensor) -> Tensor:
        return tensor.float()


def in_fp32(model: PreTrainedModel) -> PreTrainedModel:
    """The model in fp32, with each weight widened only while it is used, so that no copy is held."""
    twin = sharing_tensors(model)
    for module in list(twin.modules()):
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in own:
            if tensor.dtype in NARROW_DTYPES:
                # A tensor object of its own, as registering counts as an edit of it.
                is_parameter = isinstance(tensor, nn.Parameter)
                setattr(module, name, nn.Parameter(tensor.data, False) if is_parameter else tensor.data)
                parametrize.register_parametrization(module, name, _Widened(), unsafe=True)
    return twin
