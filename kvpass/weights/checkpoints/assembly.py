"""Puts a checkpoint's tensors into a model."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpass.errors import KVPassError
from kvpass.kernels.packed import PackedMatrix, row_runs
from kvpass.upstream.transformers_conversions import Conversions
from kvpass.weights.checkpoints.checkpoint import MISMATCH, Checkpoint, Quantised, wrap_errors
from kvpass.weights.checkpoints.joining import readings_of
from kvpass.weights.checkpoints.mapped_file import DOWNLOAD_AGAIN, release_all
from kvpass.weights.checkpoints.placing import Placed, placed
from kvpass.weights.file_matrix import FileMatrix
from kvpass.weights.file_stamp import hides_writes
from kvpass.weights.joined_rows import JoinedRows
from kvpass.weights.on_disk import in_files, stack_joined_rows
from kvpass.weights.origin import Origin, releasing
from kvpass.weights.packed_store import packed_matrices
from kvpass.weights.packed_tensor import PackedTensor


def origin_of(checkpoint: Checkpoint, keep_packed: bool) -> Origin:
    files = checkpoint.files  # an origin lives as long as its model, and a vocabulary need not

    def find(rows: Tensor) -> FileMatrix | None:
        return next((matrix for file in files if (matrix := file.find(rows)) is not None), None)

    identity = ascii([file.identity for file in files]) + checkpoint.skeleton.config.to_json_string()
    identity += readings_of(checkpoint.tensors.values())
    is_kept = keep_packed and not any(hides_writes(file.path) for file in files)
    return Origin(identity if is_kept else None, functools.partial(release_all, files), find)


def assemble(
    checkpoint: Checkpoint, origin: Origin, will_pack: bool, in_file: bool = False
) -> PreTrainedModel:
    """With `will_pack`, no matrix is converted to the model's dtype, as that copy would only be dropped.

    With `in_file`, no matrix comes into memory.
    """
    skeleton, conversions = checkpoint.skeleton, Conversions(checkpoint.skeleton)
    tensors = placed(checkpoint, conversions, joins_floats=will_pack or in_file)
    _check_shapes(checkpoint, tensors)
    quantised = {name: t.value for name, t in tensors.items() if isinstance(t.value, Quantised)}

    def fill(name: str, matrix: PackedMatrix) -> None:
        _copy(quantised[name], matrix, f"{checkpoint.name} is corrupt: {name!r}", origin.release)

    origin.release()
    layouts = {name: (q.format, q.shape) for name, q in quantised.items()}
    stored: dict[str, Any] = dict(packed_matrices(layouts, fill, origin.identity, in_file))
    keeps_dtypes = will_pack or checkpoint.keeps_dtypes
    floats = {
        name: value.T if isinstance(value, Tensor) and transposed else value
        for name, (value, _, transposed, *_) in tensors.items()
        if transposed is not None and not isinstance(value, Quantised)
    }
    if in_file:
        # The kernels give the same bits from 16-bit weights as from their fp32 copies.
        dtypes = {rows.dtype for rows in floats.values()}
        widens = skeleton.dtype == torch.float32 and dtypes in ({torch.bfloat16}, {torch.float16})
        stored |= in_files(floats, origin, None if widens or keeps_dtypes else skeleton.dtype)
    else:
        stored |= {
            name: rows.releasing(origin.release) if isinstance(rows, JoinedRows) else rows
            for name, rows in floats.items()
            if isinstance(rows, JoinedRows) or (keeps_dtypes and rows.dtype != skeleton.dtype)
        }
    state: dict[str, Any] = {}
    for name, (value, _, transposed, experts, _) in tensors.items():
        if name in stored:
            value = PackedTensor(stored[name], skeleton.dtype, bool(transposed), experts=experts)
        elif _is_misaligned(value) and not (will_pack and transposed is not None):
            value = cast(Tensor, value).clone()
            origin.release()
        state[name] = value
    conversions.note_on(model := _load_state(checkpoint, state))
    if not will_pack:
        stack_joined_rows(model)
    return model


def _is_misaligned(value: Any) -> bool:
    """Older files do not align their tensors, and code that runs on them every step may count on it."""
    return bool(value.data_ptr() % value.element_size())


def _check_shapes(checkpoint: Checkpoint, tensors: dict[str, Placed]) -> None:
    """Before transformers would allocate what the config claims."""
    expected = checkpoint.skeleton.state_dict()
    for tensor in tensors.values():
        if (
            tensor.name in expected
            and not tensor.is_converted
            and tensor.shape != expected[tensor.name].shape
        ):
            raise KVPassError(
                f"In {checkpoint.name}, the tensor {tensor.name!r} has the shape {list(tensor.shape)}, "
                f"but the config makes it {list(expected[tensor.name].shape)}. {MISMATCH}"
            )
    # By their sum, as transformers splits and joins some tensors.
    parameters = dict(checkpoint.skeleton.named_parameters())
    if sum(p.numel() for p in parameters.values()) > sum(math.prod(t.shape) for t in tensors.values()):
        found = {tensor.name for tensor in tensors.values()}
        raise _missing_tensors(checkpoint, [name for name in parameters if name not in found])


def _missing_tensors(checkpoint: Checkpoint, names: list[str]) -> KVPassError:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return KVPassError(
        f"{checkpoint.name} lacks the tensor {names[0]!r}{more}, which the config needs. {MISMATCH}"
    )


def _copy(source: Quantised, matrix: PackedMatrix, blame: str, release: Callable[[], None]) -> None:
    if source.order is not None:
        matrix.order.zero_().view(-1, source.format.padded(source.shape[1]))[:, : source.shape[1]] = (
            source.order
        )
    for run in releasing(row_runs(*source.shape), release):
        rounded = source.read(run)
        if not source.format.is_finite(rounded):
            raise KVPassError(f"{blame} has weights or scales that are not finite. {DOWNLOAD_AGAIN}")
        matrix.write(run.start, rounded)


def _load_state(checkpoint: Checkpoint, state: dict[str, Tensor]) -> PreTrainedModel:
    """transformers renames, ties and initialises buffers, and takes the tensors as they are."""
    skeleton = checkpoint.skeleton
    # Loading may draw random numbers, and the program's seed must give the text that it gave before.
    with wrap_errors(f"{checkpoint.name} cannot be loaded", MISMATCH), torch.random.fork_rng(devices=[]):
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
                f"{checkpoint.name} has the tensor {name!r}, but its config does not. {MISMATCH}"
            )
    for parameter in model.parameters():
        if isinstance(parameter, PackedTensor):
            parameter.requires_grad_(False)
    model.name_or_path = model.config.name_or_path = checkpoint.name
    model.generation_config = checkpoint.generation_config or model.generation_config
    return model
