"""The metadata and the tensors of a GGUF file, whole or split."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from torch import Tensor

from kvpass.errors import KVPassError
from kvpass.upstream.transformers_private import read_gguf_header
from kvpass.weights.checkpoints.checkpoint import wrap_errors
from kvpass.weights.checkpoints.gguf.blocks import BLOCK_TYPES, BlockType
from kvpass.weights.checkpoints.mapped_file import DOWNLOAD_AGAIN, MappedFile
from kvpass.weights.checkpoints.source import Source

SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}


class FileTensor(NamedTuple):
    data: Tensor  # its values, or a row of bytes for each of its rows
    shape: tuple[int, ...]
    blocks: BlockType | None
    kind: int = GGMLQuantizationType.F32  # of its blocks

    def values(self) -> Tensor:
        if self.blocks is None:
            return self.data
        values = torch.from_numpy(dequantize(self.data.numpy(), GGMLQuantizationType(self.kind)))
        if not values.isfinite().all():
            raise ValueError(f"a tensor of the shape {list(self.shape)} has scales that are not finite")
        return values


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]
    tensors: dict[str, FileTensor]
    parts: list[MappedFile]

    @property
    def name(self) -> str:
        return str(self.parts[0].path)

    def release(self) -> None:
        for part in self.parts:
            part.release()

    def layers_with(self, ending: str) -> list[int]:
        """Those with a tensor such as "ffn_down.bias", or with any of a kind such as "ffn_down"."""
        pattern = re.compile(rf"blk\.(\d+)\.{re.escape(ending)}(\.\w+)?")
        return sorted({int(found[1]) for found in map(pattern.fullmatch, self.tensors) if found})


def open_gguf(source: Source, name: str) -> GgufFile:
    paths = [source.require(name, "Check its name.")]
    if split := SPLIT.fullmatch(name):
        names = (f"{split[1]}-{part:05}-of-{split[3]}.gguf" for part in range(1, int(split[3]) + 1))
        paths = [source.require(part, f"It is a part of {name}. Download it too.") for part in names] or paths
    parts = [MappedFile(path) for path in paths]
    contents = [_read(part) for part in parts]
    if (count := contents[0][0].get("split.count") or 1) != len(parts):
        raise KVPassError(
            f"{paths[0]} is one of {count} parts. Put them all in one folder, named as -00001-of-0000N.gguf."
        )
    return GgufFile(contents[0][0], {k: v for _, tensors in contents for k, v in tensors.items()}, parts)


def _read(file: MappedFile) -> tuple[dict[str, Any], dict[str, FileTensor]]:
    if file.bytes[:4] != b"GGUF":
        raise KVPassError(
            f"{file.path} is not a GGUF file: it does not start with 'GGUF'. "
            "Give a .gguf file, or for safetensors the folder that they are in."
        )
    with wrap_errors(
        f"The header of {file.path} is cut short, corrupt or of an unknown version", DOWNLOAD_AGAIN
    ):
        metadata, entries, end = read_gguf_header(file.bytes)
        if (alignment := metadata.get("general.alignment", 32)) < 1 or alignment.bit_count() != 1:
            raise ValueError(f"its alignment is {alignment}")
    start = end + -end % alignment
    tensors = {name: _tensor(file, name, shape, kind, start + at) for name, shape, kind, at in entries}
    spans = sorted((at, tensors[name].data.nbytes) for name, _, _, at in entries)
    overlaps = any(at + size > following for (at, size), (following, _) in pairwise(spans))
    if overlaps or len(tensors) < len(entries):  # or a small file could ask for any amount of memory
        raise KVPassError(
            f"{file.path} is corrupt: two of its tensors have one name or place. {DOWNLOAD_AGAIN}"
        )
    return metadata, tensors


def _tensor(file: MappedFile, name: str, shape: tuple[int, ...], kind: int, start: int) -> FileTensor:
    type_name = _TYPE_NAMES.get(kind, f"the unknown type {kind}")
    if type_name not in _FLOATS and type_name not in BLOCK_TYPES:
        raise KVPassError(
            f"{file.path} stores {name!r} as {type_name}, which kvpass cannot read. Choose a file with only "
            f"{', '.join([*_FLOATS, *BLOCK_TYPES])}, such as a Q4_K_M or a Q8_0."
        )
    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
    if not 1 <= len(shape) <= 4 or not all(shape) or shape[-1] % weights:
        raise KVPassError(
            f"{file.path} is corrupt: {name!r} is {type_name} {list(shape)[:5]}. {DOWNLOAD_AGAIN}"
        )
    if type_name in _FLOATS:
        return FileTensor(file.tensor(name, start, _FLOATS[type_name], shape), shape, None)
    data = file.tensor(name, start, torch.uint8, (*shape[:-1], shape[-1] // weights * size))
    return FileTensor(data, shape, BLOCK_TYPES[type_name], kind)
