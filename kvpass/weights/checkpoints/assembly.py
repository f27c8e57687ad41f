"""Puts a checkpoint's tensors into a model."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpass.errors import KVPassError
from kvpass.kernels.packed import PackedMatrix, row_runs
from kvpass.weights.checkpoints.checkpoint import Checkpoint, Quantised, wrap_errors
from kvpass.weights.checkpoints.mapped_file import DOWNLOAD_AGAIN
from kvpass.weights.file_matrix import FileMatrix
from kvpass.weights.file_stamp import hides_writes
from kvpass.weights.matrices import matrices_of
from kvpass.weights.on_disk import in_files
from kvpass.weights.origin import Origin
from kvpass.weights.packed_store import packed_matrices
from kvpass.weights.packed_tensor import PackedTensor

_MISMATCH = "Check that the config and the weights belong together."


def origin_of(checkpoint: Checkpoint, keep_packed: bool) -> Origin:
    files = checkpoint.files  # an origin lives as long as its model, and a vocabulary need not

    def release() -> None:
        for file in files:
            file.release()

    def find(rows: Tensor) -> FileMatrix | None:
        return next((matrix for file in files if (matrix := file.find(rows)) is not None), None)

    identity = ascii([file.identity for file in files]) + checkpoint.skeleton.config.to_json_string()
    is_kept = keep_packed and not any(hides_writes(file.path) for file in files)
    return Origin(identity if is_kept else None, release, find)


def assemble(
    checkpoint: Checkpoint, origin: Origin, will_pack: bool, in_file: bool = False
) -> PreTrainedModel:
    """With `will_pack`, no matrix is converted to the model's dtype, as that copy would only be dropped.

    With `in_file`, no matrix comes into memory.
    """
    skeleton, tensors = checkpoint.skeleton, checkpoint.tensors
    expected = skeleton.state_dict()
    prefixed = {name: f"{skeleton.base_model_prefix}.{name}" for name in tensors}
    own_name = {name: prefixed[name] if prefixed[name] in expected else name for name in tensors}
    is_transposed = _matrix_names(skeleton)
    quantised = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Quantised)}
    shapes = {own_name[name]: tuple(tensor.shape) for name, tensor in tensors.items()}
    shapes |= {
        own_name[name]: q.shape[::-1] for name, q in quantised.items() if is_transposed.get(own_name[name])
    }
    _check_shapes(checkpoint, shapes, expected)
    # transformers would stack them, which unpacks them all.
    has_stacks = any(parameter.dim() == 3 for parameter in skeleton.parameters())
    if has_stacks and {own_name[name] for name in quantised} - expected.keys():
        raise KVPassError(
            f"{checkpoint.name} has quantised experts, which kvpass cannot run as they are stored. "
            'Load the unquantised model with weights="int4".'
        )

    def fill(name: str, matrix: PackedMatrix) -> None:
        _copy(quantised[name], matrix, f"{checkpoint.name} is corrupt: {name!r}")
        origin.release()

    origin.release()
    layouts = {name: (q.format, q.shape) for name, q in quantised.items()}
    stored: dict[str, Any] = dict(packed_matrices(layouts, fill, origin.identity, in_file))
    keeps_dtypes = will_pack or checkpoint.keeps_dtypes
    if in_file:
        dense = {
            name: tensor.T if is_transposed[own_name[name]] else tensor
            for name, tensor in tensors.items()
            if isinstance(tensor, Tensor) and own_name[name] in is_transposed
        }
        # The kernels give the same bits from 16-bit weights as from their fp32 copies.
        dtypes = {tensor.dtype for tensor in dense.values()}
        widens = skeleton.dtype == torch.float32 and dtypes in ({torch.bfloat16}, {torch.float16})
        stored |= in_files(dense, origin, None if widens or keeps_dtypes else skeleton.dtype)
    state: dict[str, Any] = dict(tensors)
    for name, tensor in tensors.items():
        transposed = is_transposed.get(own_name[name])
        if isinstance(tensor, Quantised) or name in stored:
            state[name] = PackedTensor(stored[name], skeleton.dtype, bool(transposed))
        elif keeps_dtypes and transposed is not None and tensor.dtype != skeleton.dtype:
            state[name] = PackedTensor(tensor.T if transposed else tensor, skeleton.dtype, transposed)
        elif tensor.data_ptr() % tensor.element_size() and not (will_pack and transposed is not None):
            # Older files do not align their tensors, and code that runs on them every step may count on it.
            state[name] = tensor.clone()
            origin.release()
    return _load_state(checkpoint, state)


def _matrix_names(skeleton: PreTrainedModel) -> dict[str, bool]:
    """Every name of each matrix, a tied one's too, and whether it is transposed."""
    transposed = {id(m.weight): m.transposed for m in matrices_of(skeleton).values() if not m.experts}
    named = skeleton.named_parameters(remove_duplicate=False)
    return {name: transposed[id(parameter)] for name, parameter in named if id(parameter) in transposed}


def _check_shapes(
    checkpoint: Checkpoint, shapes: dict[str, tuple[int, ...]], expected: dict[str, Tensor]
) -> None:
    """Before transformers would allocate what the config claims."""
    for name, shape in shapes.items():
        if name in expected and shape != expected[name].shape:
            raise KVPassError(
                f"In {checkpoint.name}, the tensor {name!r} has the shape {list(shape)}, "
                f"but the config makes it {list(expected[name].shape)}. {_MISMATCH}"
            )
    # By their sum, as transformers renames and joins some tensors.
    parameters = dict(checkpoint.skeleton.named_parameters())
    if sum(p.numel() for p in parameters.values()) > sum(map(math.prod, shapes.values())):
        raise _missing_tensors(checkpoint, [name for name in parameters if name not in shapes])


def _missing_tensors(checkpoint: Checkpoint, names: list[str]) -> KVPassError:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return KVPassError(
        f"{checkpoint.name} lacks the tensor {names[0]!r}{more}, which the config needs. {_MISMATCH}"
    )


def _copy(source: Quantised, matrix: PackedMatrix, blame: str) -> None:
    if source.order is not None:
        matrix.order.zero_()[: len(source.order)] = source.order
    for run in row_runs(*source.shape):
        rounded = source.read(run)
        if not all(x.isfinite().all() for x in (rounded.scales, rounded.minimums) if x is not None):
            raise KVPassError(f"{blame} has scales that are not finite. {DOWNLOAD_AGAIN}")
        matrix.write(run.start, rounded)


def _load_state(checkpoint: Checkpoint, state: dict[str, Tensor]) -> PreTrainedModel:
    """transformers renames, ties and initialises buffers, and takes the tensors as they are."""
    skeleton = checkpoint.skeleton
    # Loading may draw random numbers, and the program's seed must give the text that it gave before.
    with wrap_errors(f"{checkpoint.name} cannot be loaded", _MISMATCH), torch.random.fork_rng(devices=[]):
        model, found = type(skeleton).from_pretrained(
            None, config=skeleton.config, state_dict=state, dtype=skeleton.dtype, output_loading_info=True
        )
    if found["missing_keys"]:
        raise _missing_tensors(checkpoint, sorted(found["missing_keys"]))

    def pattern_of(name: str) -> str:
        return re.sub(r"\d+", "", name).removeprefix(f"{model.base_model_prefix}.")

    # Other spare tensors are harmless, such as a vision tower's.
    patterns = set(map(pattern_of, skeleton.state_dict()))
    for name in sorted(found["unexpected_keys"]):
        if (pattern := pattern_of(name)) in patterns or pattern.replace(".bias", ".weight") in patterns:
            raise KVPassError(
                f"{checkpoint.name} has the tensor {name!r}, but its config does not. {_MISMATCH}"
            )
    for parameter in model.parameters():
        if isinstance(parameter, PackedTensor):
            parameter.requires_grad_(False)
    model.name_or_path = model.config.name_or_path = checkpoint.name
    model.generation_config = checkpoint.generation_config or model.generation_config
    return model
