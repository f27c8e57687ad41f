"""A model's tensors from a GGUF file's: joined or split, and in the model's order. No block is read yet."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpass.weights.checkpoints.checkpoint import Quantised
from kvpass.weights.checkpoints.gguf.architectures import Architecture
from kvpass.weights.checkpoints.gguf.file import FileTensor, GgufFile
from kvpass.weights.checkpoints.gguf.names import names_in_file, parts_of, stem_of
from kvpass.weights.checkpoints.gguf.orders import column_order, row_order
from kvpass.weights.checkpoints.joining import joined, picked
from kvpass.weights.joined_rows import JoinedRows
from kvpass.weights.matrices import matrices_of


def model_tensors(
    file: GgufFile, stored: Mapping[str, FileTensor], skeleton: PreTrainedModel, architecture: Architecture
) -> dict[str, Tensor | Quantised | JoinedRows]:
    """Raises ValueError for a tensor that has no use or the wrong size. A missing one is left out."""
    names, expected = names_in_file(file.metadata["general.architecture"], skeleton), skeleton.state_dict()
    stored = _split(stored, {name: expected[own].shape for own in names for name in names[own]})
    packable, unused = _packable(skeleton), dict.fromkeys(stored)
    tensors: dict[str, Tensor | Quantised | JoinedRows] = {}
    for own, like in expected.items():
        ways = ((name, sources) for name in names[own] for sources in ([name], parts_of(name)) if sources)
        name, sources = next((way for way in ways if all(each in stored for each in way[1])), ("", []))
        if not sources:
            continue
        for source in sources:
            unused.pop(source, None)
        is_stack = name.endswith("_exps.weight")
        is_transposed = architecture.transposed_experts if is_stack else packable.get(own, False)
        shape = like.mT.shape if is_transposed else like.shape
        parts = [_as_rows(source, stored[source]) for source in sources]
        _check_shape(name, parts, shape)
        rows = row_order(stem_of(name), sum(part.shape[1] for part in parts), skeleton.config, architecture)
        columns = column_order(stem_of(name), shape[-1], skeleton.config, architecture)
        if own in packable and all(part.blocks for part in parts):
            tensors[own] = _quantised(parts, rows, columns)._replace(experts=shape[0] if is_stack else 0)
        elif is_stack and any(part.blocks for part in parts):
            raise ValueError(f"kvpass cannot keep the experts of {sources[0]!r} as they are quantised")
        elif is_stack and rows is None and parts[1:] and parts[0].data.dtype == parts[1].data.dtype:
            tensors[own] = JoinedRows([part.data[expert] for expert in range(shape[0]) for part in parts])
        else:
            values = _floats(parts, rows, columns).reshape(shape)
            tensors[own] = values.mT if is_transposed else values
            file.release()
    for name in unused:
        raise ValueError(f"it has the tensor {name!r}, which its model lacks or needs with others")
    return tensors


def _packable(skeleton: PreTrainedModel) -> dict[str, bool]:
    """Each name of a matrix or a table, and whether the model keeps it transposed."""
    transposed = {id(m.weight): False for m in skeleton.modules() if isinstance(m, torch.nn.Embedding)}
    transposed |= {id(matrix.weight): matrix.transposed for matrix in matrices_of(skeleton).values()}
    named = skeleton.named_parameters(remove_duplicate=False)
    return {name: transposed[id(parameter)] for name, parameter in named if id(parameter) in transposed}


def _split(stored: Mapping[str, FileTensor], wanted: Mapping[str, torch.Size]) -> dict[str, FileTensor]:
    """Those that the file has whole and the model in parts."""
    tensors = dict(stored)
    for name, whole in stored.items():
        parts = parts_of(name)
        if name in wanted or not parts or any(part in stored or part not in wanted for part in parts):
            continue
        if sum(rows := [wanted[part][0] for part in parts]) == whole.shape[0]:
            for part, data in zip(parts, tensors.pop(name).data.split(rows), strict=True):
                tensors[part] = whole._replace(data=data, shape=(len(data), *whole.shape[1:]))
    return tensors


def _as_rows(name: str, tensor: FileTensor) -> FileTensor:
    """As [groups, rows, columns]. Parts are joined within each group: an expert, or a head."""
    stem, shape = stem_of(name), tensor.shape
    if stem == "attn_k_b":  # its blocks run along the model's rows, so no packed matrix holds them
        values = tensor.values().mT
        tensor, shape = FileTensor(values, values.shape, None), values.shape
    groups = shape[0] if stem.endswith("_exps") or stem in ("attn_k_b", "attn_v_b") else 1
    is_vector = name.endswith(".bias") or len(shape) == 1 or (stem == "ssm_norm" and not tensor.blocks)
    if is_vector and tensor.blocks:
        tensor = FileTensor(tensor.values(), shape, None)
    data = tensor.data.reshape(groups, -1, 1 if is_vector else tensor.data.shape[-1])
    return tensor._replace(data=data, shape=(*data.shape[:2], 1 if is_vector else shape[-1]))


def _check_shape(name: str, parts: Sequence[FileTensor], shape: torch.Size) -> None:
    groups, rows, columns = parts[0].shape[0], sum(part.shape[1] for part in parts), parts[0].shape[2]
    # Only a few numbers may lie as a column, a row or a vector.
    fits = groups * rows * columns == math.prod(shape) and (columns in (1, shape[-1]) or len(shape) != 2)
    fits &= not stem_of(name).endswith("_exps") or (groups, rows) == shape[:2]
    if not fits or any(part.shape[::2] != (groups, columns) for part in parts):
        found = [size for size in (groups, rows, columns) if size > 1]
        raise ValueError(f"the tensor {name!r} has the shape {found}, but the config makes it {list(shape)}")


def _floats(parts: Sequence[FileTensor], rows: Tensor | None, columns: Tensor | None) -> Tensor:
    values = torch.cat([part.values() for part in parts], 1) if parts[1:] else parts[0].values()
    values = values if rows is None else values[:, rows]
    return values if columns is None else values[..., columns]


def _quantised(parts: Sequence[FileTensor], rows: Tensor | None, columns: Tensor | None) -> Quantised:
    whole, (groups, *_) = joined([_unread(part) for part in parts]), parts[0].shape
    if rows is not None or (groups > 1 and parts[1:]):
        places = torch.arange(whole.shape[0], dtype=torch.int32, device="cpu")
        by_part = places.split([groups * part.shape[1] for part in parts])
        places = torch.cat([each.view(groups, -1) for each in by_part], 1)
        whole = picked(whole, (places if rows is None else places[:, rows]).flatten())
    if columns is None:
        return whole
    # A block cannot be taken apart, so the inputs come to it in the file's order.
    return whole._replace(format=dataclasses.replace(whole.format, reordered=True), order=columns.argsort())


def _unread(tensor: FileTensor) -> Quantised:
    data, blocks = tensor.data.flatten(0, 1), tensor.blocks
    assert blocks is not None
    return Quantised(blocks.format, (len(data), tensor.shape[2]), lambda run: blocks.rounded(data[run]))
