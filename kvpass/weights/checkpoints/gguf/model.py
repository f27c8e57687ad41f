"""A GGUF file as a checkpoint, with its tensors under transformers' names and in its order of rows."""

import functools
from collections.abc import Iterable

import torch
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpass.errors import KVPassError
from kvpass.weights.checkpoints.checkpoint import Checkpoint, Quantised, wrap_errors
from kvpass.weights.checkpoints.gguf.architectures import ARCHITECTURES, Architecture
from kvpass.weights.checkpoints.gguf.config import config_of
from kvpass.weights.checkpoints.gguf.file import FileTensor, GgufFile, open_gguf
from kvpass.weights.checkpoints.gguf.generation import generation_config_of
from kvpass.weights.checkpoints.gguf.rope import ROPE_TENSORS
from kvpass.weights.checkpoints.gguf.tokenizer import tokenizer_of
from kvpass.weights.checkpoints.gguf.vocabulary import Vocabulary, vocabulary_of
from kvpass.weights.checkpoints.skeleton import DTYPES, check_layers, skeleton_for
from kvpass.weights.checkpoints.source import Source
from kvpass.weights.matrices import matrices_of

_ORIGINAL = "Load the model's safetensors version, with weights='int8' or 'int4'."
_REMOVE_KEY = "To sample without it, load the copy that gguf-new-metadata --remove-metadata KEY writes."
_BRING_TOKENIZER = "Pass the original model's hub id or folder as tokenizer=, or as --tokenizer."


def read_gguf(source: Source, name: str, dtype: torch.dtype | None) -> Checkpoint:
    file = open_gguf(source, name)
    kind = str(file.metadata.get("general.architecture"))
    if kind not in ARCHITECTURES:
        raise KVPassError(
            f"{file.name} has the architecture {kind!r}, and in GGUF kvpass reads only "
            f"{', '.join(ARCHITECTURES)}. {_ORIGINAL}"
        )
    architecture = ARCHITECTURES[kind]
    check_layers(file.metadata.get(f"{kind}.block_count"), len(file.tensors), file.name)
    with wrap_errors(f"The metadata of {file.name} is corrupt or not supported", _ORIGINAL):
        config = config_of(file, architecture)
        vocabulary = vocabulary_of(file.metadata, config.vocab_size)
    with wrap_errors(f"The sampling in {file.name} is corrupt or not supported", _REMOVE_KEY):
        generation_config = generation_config_of(file.metadata, vocabulary, config.max_position_embeddings)
    stored = {
        name: _without_norm_offset(name, tensor, architecture)
        for name, tensor in file.tensors.items()
        if name not in ROPE_TENSORS
    }
    dtype = dtype or _exact_dtype(stored.values(), architecture)
    skeleton = skeleton_for(config, dtype, len(stored), file.name, source)

    names, matrices = _names(kind, skeleton), matrices_of(skeleton)
    tensors: dict[str, Tensor | Quantised] = {}
    for name, tensor in stored.items():
        if name not in names or (tensor.blocks and len(tensor.shape) != 2):
            raise KVPassError(f"{file.name} has the tensor {name!r}, which its model lacks. {_ORIGINAL}")
        rows = None
        if architecture.interleaved_rope and (".attn_q." in name or ".attn_k." in name):
            rows = _rope_permutation(tensor.shape[0], config.head_dim)
        value = _in_order(tensor, rows)
        is_transposed = names[name] in matrices and matrices[names[name]].transposed
        tensors[names[name]] = (
            value.mT if isinstance(value, Tensor) and is_transposed and value.dim() > 1 else value
        )
    read_tokenizer = functools.partial(_tokenizer, file, vocabulary, architecture)
    return Checkpoint(
        file.name, skeleton, tensors, file.parts, generation_config, read_tokenizer, True, vocabulary.ordinary
    )


def _tokenizer(file: GgufFile, vocabulary: Vocabulary, architecture: Architecture) -> PreTrainedTokenizerBase:
    with wrap_errors(f"The tokenizer in {file.name} is corrupt or not supported", _BRING_TOKENIZER):
        return tokenizer_of(file.metadata, vocabulary, architecture)


def _without_norm_offset(name: str, tensor: FileTensor, architecture: Architecture) -> FileTensor:
    is_offset = architecture.norm_offset and name.endswith("norm.weight") and not tensor.blocks
    return tensor._replace(data=tensor.data.float() - architecture.norm_offset) if is_offset else tensor


def _exact_dtype(tensors: Iterable[FileTensor], architecture: Architecture) -> torch.dtype:
    """The narrowest that holds all the vectors exactly. The matrices' own comes first, if they have one."""
    floats = [tensor.data for tensor in tensors if tensor.blocks is None]
    own = [tensor.dtype for tensor in floats if tensor.dim() > 1][:1]
    vectors = [tensor for tensor in floats if tensor.dim() == 1]
    usable = (d for d in (*own, *DTYPES) if not (d == torch.float16 and architecture.overflows_fp16))
    exact = (dtype for dtype in usable if all(torch.equal(v.to(dtype).to(v.dtype), v) for v in vectors))
    return next(exact, torch.float32)


def _names(kind: str, skeleton: PreTrainedModel) -> dict[str, str]:
    """The model's name for each tensor that the file may have."""
    (architecture,) = (key for key, name in MODEL_ARCH_NAMES.items() if name == kind)
    table = get_tensor_name_map(architecture, skeleton.config.num_hidden_layers)
    in_file = functools.partial(table.get_name, try_suffixes=(".weight", ".bias"))
    prefix = skeleton.base_model_prefix + "."
    return {
        in_file(name) or in_file(name.removeprefix(prefix)) or name: name for name in skeleton.state_dict()
    }


def _rope_permutation(rows: int, head_size: int) -> Tensor | None:
    """In each head, the file's rows 2i and 2i + 1 are the model's rows i and i + head_size / 2."""
    if rows % head_size or head_size % 2:
        return None  # the check of shapes will name it
    return torch.arange(rows, device="cpu").view(-1, head_size // 2, 2).mT.flatten()


def _in_order(tensor: FileTensor, rows: Tensor | None) -> Tensor | Quantised:
    data, blocks = tensor.data, tensor.blocks
    if blocks is None:
        return data if rows is None else data[rows]
    shape = tensor.shape[0], tensor.shape[1]
    return Quantised(
        blocks.format, shape, lambda run: blocks.rounded(data[run if rows is None else rows[run]])
    )
