"""A GGUF file as a checkpoint."""

import functools
import sys

import torch
from transformers import PreTrainedTokenizerBase

from kvpass.errors import KVPassError
from kvpass.weights.checkpoints.checkpoint import Checkpoint, wrap_errors
from kvpass.weights.checkpoints.gguf.architectures import ARCHITECTURES, Architecture
from kvpass.weights.checkpoints.gguf.config import config_of
from kvpass.weights.checkpoints.gguf.file import GgufFile, open_gguf
from kvpass.weights.checkpoints.gguf.generation import generation_config_of
from kvpass.weights.checkpoints.gguf.tensors import model_tensors
from kvpass.weights.checkpoints.gguf.tokenizer import tokenizer_of
from kvpass.weights.checkpoints.gguf.values import exact_dtype, original_values
from kvpass.weights.checkpoints.gguf.vocabulary import Vocabulary, vocabulary_of
from kvpass.weights.checkpoints.mapped_file import DOWNLOAD_AGAIN
from kvpass.weights.checkpoints.skeleton import check_layers, skeleton_for
from kvpass.weights.checkpoints.source import Source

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
    architecture = _variant(file, kind)
    check_layers(file.metadata.get(f"{kind}.block_count"), len(file.tensors), file.name)
    with wrap_errors(f"The metadata of {file.name} is corrupt or not supported", _ORIGINAL):
        config = config_of(file, architecture)
        vocabulary = vocabulary_of(file.metadata, config.vocab_size)
    context = getattr(config, "max_position_embeddings", sys.maxsize)
    with wrap_errors(f"The sampling in {file.name} is corrupt or not supported", _REMOVE_KEY):
        generation_config = generation_config_of(file.metadata, vocabulary, context)
    with wrap_errors(f"{file.name} is corrupt", DOWNLOAD_AGAIN):
        stored = original_values(file, architecture, config)
    dtype = dtype or exact_dtype(stored, architecture)
    skeleton = skeleton_for(config, dtype, len(stored), file.name, source)
    with wrap_errors(f"The tensors of {file.name} are corrupt or not supported", _ORIGINAL):
        tensors = model_tensors(file, stored, skeleton, architecture)
    read_tokenizer = functools.partial(_tokenizer, file, vocabulary, architecture)
    return Checkpoint(
        file.name, skeleton, tensors, file.parts, generation_config, read_tokenizer, True, vocabulary.ordinary
    )


def _tokenizer(file: GgufFile, vocabulary: Vocabulary, architecture: Architecture) -> PreTrainedTokenizerBase:
    with wrap_errors(f"The tokenizer in {file.name} is corrupt or not supported", _BRING_TOKENIZER):
        return tokenizer_of(file.metadata, vocabulary, architecture)


def _variant(file: GgufFile, kind: str) -> Architecture:
    if (architecture := ARCHITECTURES[kind]).variant is None:
        return architecture
    sign, other = architecture.variant
    holds = (
        file.layers_with(sign) if isinstance(sign, str) else file.metadata.get(f"{kind}.{sign[0]}") == sign[1]
    )
    return other if holds else architecture
