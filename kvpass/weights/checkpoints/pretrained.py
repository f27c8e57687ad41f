"""A checkpoint as `save_pretrained` writes it: 16 or 32 bits, AWQ, or compressed-tensors."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig

from kvpass.errors import KVPassError
from kvpass.upstream.transformers_private import set_revision
from kvpass.weights.checkpoints import awq_layout, compressed_layout
from kvpass.weights.checkpoints.checkpoint import Checkpoint, wrap_errors
from kvpass.weights.checkpoints.safetensors_files import read_tensors
from kvpass.weights.checkpoints.skeleton import DTYPES, skeleton_for
from kvpass.weights.checkpoints.source import Source, read_json
from kvpass.weights.checkpoints.tokenizer_files import tokenizer_in

_LAYOUTS: dict[str, Any] = {"awq": awq_layout, "compressed-tensors": compressed_layout}
_OTHER_VERSION = "Choose a 16-bit, AWQ (GEMM, 4 bits) or GGUF version of the model."


def read_pretrained(source: Source, dtype: torch.dtype | None) -> Checkpoint:
    config_file = source.require("config.json", "It describes the model. Put it beside the weights.")
    fields = read_json(config_file)
    # Before the weights, which may be a long download.
    settings = fields.get("quantization_config") or fields.get("compression_config")
    layout: Any = _layout(settings, config_file) if settings else None
    config = _config(source, config_file, fields)
    stored, files = read_tensors(source)
    is_awq = any(name.endswith(awq_layout.MARK) for name in stored)
    if is_awq and not settings and (older := source.find("quant_config.json")):
        settings = {"quant_method": "awq"} | read_json(older)
        layout = _layout(settings, older)

    tensors: dict[str, Any] = dict(stored)
    problem = f"The quantised weights of {source.name} do not fit its config.json"
    with wrap_errors(problem, "Check that the files belong together."):
        for name in (name for name in stored if layout and name.endswith(layout.MARK)):
            module = name.removesuffix(layout.MARK)
            tensors[f"{module}.weight"] = layout.take(tensors, module, settings)
    for name in tensors:
        if is_awq and name.endswith(".scales") and settings and not (tensors[name] == 1).all():
            raise KVPassError(
                f"{source.name} scales an activation by {name!r}, which kvpass cannot apply. "
                "Load the 16-bit model with weights='int4', or make a checkpoint with kvpass.quantize."
            )
    floats = (tensor.dtype for tensor in stored.values() if tensor.dtype in DTYPES)
    dtype = dtype or (config.dtype if config.dtype in DTYPES else next(floats, torch.float32))
    skeleton = skeleton_for(config, dtype, len(tensors), str(config_file), source)
    read_tokenizer = functools.partial(tokenizer_in, source, config)
    return Checkpoint(source.name, skeleton, tensors, files, _generation_config(source), read_tokenizer)


def _layout(settings: Any, config_file: Path) -> Any:
    with wrap_errors(f"The quantisation in {config_file} is not supported", _OTHER_VERSION):
        if (method := str(settings.get("quant_method")).lower()) not in _LAYOUTS:
            raise ValueError(f"its method is {method}")
        _LAYOUTS[method].check_settings(settings)
    return _LAYOUTS[method]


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
