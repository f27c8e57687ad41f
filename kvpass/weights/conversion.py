"""Turns a model's matrices into packed ones, and back."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvpass.errors import KVPassError
from kvpass.kernels.cpu.variants import rounding_backends
from kvpass.kernels.packed import PANEL, Format, PackedMatrix
from kvpass.system.sizes import format_size, free_memory
from kvpass.upstream.torch_private import IGNORED_BY_DDP
from kvpass.weights.activation_stats import input_squares
from kvpass.weights.matrices import Matrix, gates_of, matrices_of, of_other_modalities, swap_parameters
from kvpass.weights.on_disk import stack_joined_rows
from kvpass.weights.origin import Origin
from kvpass.weights.packed_store import packed_matrices
from kvpass.weights.packed_tensor import PackedTensor, file_matrix_of, format_of
from kvpass.weights.read_only import contents_of, unpacked
from kvpass.weights.rounding import FORMATS, round_into

_SMALL = 1 << 22


def formats_for(model: PreTrainedModel, weights: str) -> dict[str, Format]:
    """For the matrices that this value of the option makes smaller."""
    width = model.get_input_embeddings().weight.shape[-1]
    spared = gates_of(model) | of_other_modalities(model)
    matrices = {
        name: matrix for name, matrix in matrices_of(model).items() if id(matrix.weight) not in spared
    }
    return {name: form for name, m in matrices.items() if (form := _format_for(m, weights, width))}


def pack_weights(
    model: PreTrainedModel, weights: str, origin: Origin, in_file: bool = False
) -> dict[str, nn.Parameter]:
    """Returns the parameters that the packed ones replace."""
    matrices, formats = matrices_of(model), formats_for(model, weights)

    @functools.cache
    def squares() -> dict[str, Tensor]:
        return input_squares(model, matrices, origin.release)

    def fill(name: str, packed: PackedMatrix) -> None:
        round_into(packed, matrices[name].rows, squares().get(name), origin.release, name)

    layouts: Any = {name: (form, matrices[name].shape) for name, form in formats.items()}
    # The rounding follows the CPU's kernels, and torch's in the probe.
    current = [format_of(matrix.weight) for matrix in matrices.values()]
    inputs = current, model.dtype, rounding_backends(), torch.__version__
    identity = origin.identity and f"{origin.identity}{inputs}"
    packed = packed_matrices(layouts, fill, identity, in_file)
    old = swap_parameters(model, {name: matrices[name].holding(matrix) for name, matrix in packed.items()})
    stack_joined_rows(model)
    return old


def _format_for(matrix: Matrix, weights: str, width: int) -> Format | None:
    """`width` is that of the model's hidden states."""
    rows, columns = matrix.shape
    # Bits pay most in the head, and in the small matrices that all of a group of heads read.
    form = FORMATS[weights][matrix.is_table or rows < width]
    if (current := format_of(matrix.weight)) is not None:
        return form if form.bits < current.bits else None
    return form if rows >= PANEL and form.nbytes(rows, columns) < contents_of(matrix.weight).nbytes else None


def release_checkpoint(model: nn.Module) -> None:
    """Copies the small parameters, any one of which would keep a whole mapped checkpoint in memory."""
    for parameter in model.parameters():
        if parameter.numel() <= _SMALL and not isinstance(parameter, PackedTensor):
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.clone()


def unpack_weights(model: PreTrainedModel) -> None:
    """Makes every packed parameter an ordinary one, with the same values."""
    packed = {name: p for name, p in model.named_parameters() if isinstance(p, PackedTensor)}
    trains = all(p.requires_grad for p in model.parameters() if not isinstance(p, PackedTensor))
    dense = _unpacked(packed, model.device)
    set_ddp_ignored(model, ignore_packed=False)
    swap_parameters(model, {name: nn.Parameter(tensor, trains) for name, tensor in dense.items()})


def _unpacked(tensors: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Tensors that share their contents still do afterwards."""

    def identity(tensor: Any) -> object:
        if not isinstance(tensor, PackedTensor):
            return id(tensor)
        return file_matrix_of(tensor) or tensor.contents.data_ptr(), tensor.shape, tensor.dtype

    distinct = {identity(tensor): tensor for tensor in tensors.values()}
    size = sum(t.numel() * t.element_size() for t in distinct.values() if isinstance(t, PackedTensor))
    if size > (free := free_memory(device)):
        raise KVPassError(
            f"Unpacked, the weights need {format_size(size)} of memory, but {format_size(free)} is free. "
            "Free some memory, or go on with the model as it is."
        )
    with torch.inference_mode(False):
        dense = {key: unpacked(tensor) for key, tensor in distinct.items()}
    return {name: dense[identity(tensor)] for name, tensor in tensors.items()}


class SaveUnpacked:
    """Stands in for `save_pretrained`, as safetensors can write only ordinary tensors."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    @functools.wraps(PreTrainedModel.save_pretrained)
    def __call__(self, *args: Any, state_dict: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        dense = _unpacked(self.model.state_dict() if state_dict is None else state_dict, self.model.device)
        return type(self.model).save_pretrained(self.model, *args, state_dict=dense, **kwargs)


def support_packed(model: PreTrainedModel) -> None:
    """For saving, and for DDP. Call this whenever the model may have gained or lost packed parameters."""
    set_ddp_ignored(model, ignore_packed=True)
    if any(isinstance(parameter, PackedTensor) for parameter in model.parameters()):
        model.save_pretrained = SaveUnpacked(model)
    elif isinstance(model.save_pretrained, SaveUnpacked):
        del model.save_pretrained


def set_ddp_ignored(model: nn.Module, ignore_packed: bool) -> None:
    """DDP writes the first rank's parameters over the others', and packed ones cannot be written to."""
    named = model.named_parameters(remove_duplicate=False)
    if packed := {name for name, parameter in named if isinstance(parameter, PackedTensor)}:
        ignored = set(vars(model).pop(IGNORED_BY_DDP, ()))
        if ignored := ignored | packed if ignore_packed else ignored - packed:
            setattr(model, IGNORED_BY_DDP, sorted(ignored))
