"""A checkpoint as `save_pretrained` writes it: with 16 or 32 bits, or quantised."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig

from kvpass.errors import KVPassError
from kvpass.upstream.transformers_private import set_revision
from kvpass.weights.checkpoints.checkpoint import Checkpoint, wrap_errors
from kvpass.weights.checkpoints.layouts import checked_settings, completed_settings, with_matrices
from kvpass.weights.checkpoints.mapped_file import release_all
from kvpass.weights.checkpoints.placing import transposed_among
from kvpass.weights.checkpoints.safetensors_files import WHOLE, read_tensors
from kvpass.weights.checkpoints.skeleton import DTYPES, skeleton_for
from kvpass.weights.checkpoints.source import Source, read_json
from kvpass.weights.checkpoints.tokenizer_files import processor_in, tokenizer_in


def read_pretrained(source: Source, dtype: torch.dtype | None, whole: str = WHOLE) -> Checkpoint:
    """`whole` names the file of weights, unless there are shards."""
    config_file = source.require("config.json", "It describes the model. Put it beside the weights.")
    fields = read_json(config_file)
    # Before the weights, which may be a long download.
    settings = fields.get("quantization_config") or fields.get("compression_config")
    settings = checked_settings(settings, config_file) if settings else None
    config = _config(source, config_file, fields)
    stored, files = read_tensors(source, whole)
    floats = (t.dtype for name, t in stored.items() if t.dtype in DTYPES and "_scale" not in name)
    dtype = dtype or (config.dtype if config.dtype in DTYPES else next(floats, torch.float32))
    has_tower = any("vision" in name or "visual" in name for name in stored)
    skeleton = skeleton_for(config, dtype, len(stored), str(config_file), source, has_tower)

    settings = completed_settings(source, settings, stored)
    transposed = transposed_among(stored, skeleton) if settings else set()
    tensors = with_matrices(source, stored, settings, transposed, functools.partial(release_all, files))
    read_tokenizer = functools.partial(tokenizer_in, source, config)
    checkpoint = Checkpoint(source.name, skeleton, tensors, files, _generation_config(source), read_tokenizer)
    if "image" not in skeleton.input_modalities or not has_tower:
        return checkpoint
    return dataclasses.replace(checkpoint, read_processor=functools.partial(processor_in, source))


def _config(source: Source, path: Path, fields: dict[str, Any]) -> PreTrainedConfig:
    kind = str(fields.get("model_type"))
    if kind not in CONFIG_MAPPING and not ("auto_map" in fields and source.trust_remote_code):
        remedy = "Check the file, or upgrade transformers."
        if "auto_map" in fields:
            remedy = "The model brings its own code: pass trust_remote_code=True if you trust it."
        raise KVPassError(f"{path} has the model_type {kind!r}, which transformers does not know. {remedy}")
    with wrap_errors(f"{path} is not a valid config", "Mend it, or download it again."):
        # transformers reads only plain UTF-8.
        if json.detect_encoding(path.read_bytes()) == "utf-8" or kind not in CONFIG_MAPPING:
            config = AutoConfig.from_pretrained(source.name, **source.for_transformers)
        else:
            config = CONFIG_MAPPING[kind].from_dict(fields)
    config.name_or_path = source.name
    set_revision(config, source.revision)
    # Unpacked, these are ordinary weights. transformers would look for the library that wrote them.
    for name in ("quantization_config", "compression_config"):
        vars(config).pop(name, None)
    return config


def _generation_config(source: Source) -> GenerationConfig | None:
    if (path := source.find("generation_config.json")) is None:
        return None
    with wrap_errors(f"{path} is not a valid generation config", "Mend it, or delete it."):
        return GenerationConfig.from_dict(read_json(path))
