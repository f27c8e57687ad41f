"""The tensors of a safetensors checkpoint, whole or in shards."""

import json

import torch
from safetensors import safe_open
from torch import Tensor

from kvpass.errors import KVPassError
from kvpass.weights.checkpoints.checkpoint import wrap_errors
from kvpass.weights.checkpoints.mapped_file import DOWNLOAD_AGAIN, MappedFile
from kvpass.weights.checkpoints.source import Source, read_json

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def read_tensors(source: Source, whole: str) -> tuple[dict[str, Tensor], list[MappedFile]]:
    if (path := source.find(whole)) is not None:
        return tensors_in(file := MappedFile(path)), [file]
    index = source.require(INDEX, DOWNLOAD_AGAIN)
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(v, str) for v in places.values()):
        raise KVPassError(f"{index} has no weight_map that names each tensor's shard. {DOWNLOAD_AGAIN}")
    remedy = f"It is a shard that {INDEX} lists. Download it too."
    files = {name: MappedFile(source.require(name, remedy)) for name in sorted(set(places.values()))}
    shards = {name: tensors_in(file) for name, file in files.items()}
    for tensor, shard in places.items():
        if tensor not in shards[shard]:
            raise KVPassError(
                f"{files[shard].path} lacks the tensor {tensor!r}, which {INDEX} places there. "
                "The files may come from different versions: download them all again."
            )
    return {tensor: shards[shard][tensor] for tensor, shard in places.items()}, list(files.values())


def tensors_in(file: MappedFile) -> dict[str, Tensor]:
    # The library checks the header against the file. The tensors lie in our mapping, which we can release.
    with wrap_errors(f"{file.path} is cut short, corrupt or no safetensors file", DOWNLOAD_AGAIN):
        with safe_open(file.path, framework="numpy"):
            start = 8 + int.from_bytes(file.bytes[:8], "little")
        entries = json.loads(file.bytes[8:start])
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        if entry["dtype"] not in _DTYPES:
            raise KVPassError(
                f"{file.path} stores {name!r} as {entry['dtype']}, which kvpass cannot read. "
                "Choose a 16-bit, FP8 (E4M3), GPTQ, AWQ or GGUF version of the model."
            )
        offset, dtype = start + entry["data_offsets"][0], _DTYPES[entry["dtype"]]
        tensors[name] = file.tensor(name, offset, dtype, tuple(entry["shape"]))
    return tensors
