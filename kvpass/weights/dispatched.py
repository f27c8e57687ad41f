"""The tensors of a model that accelerate has spread or offloaded, as if they were all on one device."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import OffloadedWeightsLoader
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvpass.upstream.accelerate_private import main_device, offloaded_tensors
from kvpass.weights.checkpoints.mapped_file import MappedFile
from kvpass.weights.checkpoints.safetensors_files import tensors_in
from kvpass.weights.file_matrix import FileMatrix
from kvpass.weights.matrices import Matrix, matrices_of
from kvpass.weights.on_disk import Layout, in_scratch_file
from kvpass.weights.packed_tensor import PackedTensor

_Place = tuple[Mapping[str, Any], str]  # a store of accelerate's, and a name in it


def device_of(model: PreTrainedModel) -> torch.device:
    return main_device(model) or model.device


def is_dispatched(model: nn.Module) -> bool:
    return main_device(model) is not None


def is_offloaded(model: nn.Module) -> bool:
    return any(offloaded_tensors(model))


def offloaded_values(model: nn.Module) -> list[Tensor]:
    """Those that accelerate keeps in memory."""
    return [store[key] for _, store, key in offloaded_tensors(model) if _file_of(store, key) is None]


def offloaded_files(model: nn.Module) -> list[str]:
    return sorted(set(filter(None, (_file_of(store, key) for _, store, key in offloaded_tensors(model)))))


def _file_of(store: Any, key: str) -> str | None:
    if not isinstance(store, OffloadedWeightsLoader) or key in store.state_dict:
        return None
    return str(store.index[key].get("safetensors_file") or Path(store.save_folder, f"{key}.dat"))


def on_main_device(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """Stand-ins, by the ids of these tensors. Matrices only claim to be there, and the rest are copies."""
    if (device := main_device(model)) is None:
        return {}
    places = {name: (store, key) for name, store, key in offloaded_tensors(model)}
    matrices = matrices_of(model)
    on_disk = _in_files({name: (matrix, places[name]) for name, matrix in matrices.items() if name in places})
    stand_ins = {}
    for name, tensor in tensors.items():
        if name in places and name not in matrices:
            store, key = places[name]
            value = store[key].to(device, tensor.dtype)
        elif tensor.device == device or (tensor.is_meta and name not in places):
            continue
        elif name in matrices:
            own = tensor.stored if isinstance(tensor, PackedTensor) else matrices[name].rows
            value = matrices[name].stand_in(on_disk.get(name) or own, device)
        else:
            value = tensor.detach().to(device)
        stand_ins[id(tensor)] = nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value
    return stand_ins


def _in_files(matrices: Mapping[str, tuple[Matrix, _Place]]) -> dict[str, FileMatrix]:
    """Where a safetensors file has them as the kernels read them, and else in a scratch file."""

    @cache
    def opened(path: str) -> tuple[MappedFile, dict[str, Tensor]]:
        return (file := MappedFile(Path(path))), tensors_in(file)

    def in_place(matrix: Matrix, place: _Place) -> FileMatrix | None:
        store, key = place
        entry = {} if key in getattr(store, "state_dict", ()) else getattr(store, "index", {}).get(key, {})
        if matrix.transposed or not entry.get("safetensors_file"):
            return None
        file, tensors = opened(entry["safetensors_file"])
        rows, dtype = tensors[entry.get("weight_name", key)], matrix.weight.dtype
        on_the_way = getattr(torch, entry["dtype"]) if "dtype" in entry else dtype
        is_exact = {dtype, on_the_way} <= {rows.dtype, torch.float32} and rows.itemsize <= dtype.itemsize
        return file.find(matrix.rows_of(rows)) if is_exact and rows.is_floating_point() else None

    found = {name: on_disk for name, pair in matrices.items() if (on_disk := in_place(*pair))}
    rest = {name: pair for name, pair in matrices.items() if name not in found}
    layouts = [Layout(m.weight.dtype, m.shape) for m, _ in rest.values()]
    values = (m.rows_of(store[key]) for m, (store, key) in rest.values())
    return found | dict(zip(rest, in_scratch_file(layouts, values), strict=True))
