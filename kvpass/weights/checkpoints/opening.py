"""Which of a source's files are the checkpoint."""

import torch

from kvpass.errors import KVPassError
from kvpass.weights.checkpoints.adapter import ADAPTER_CONFIG
from kvpass.weights.checkpoints.checkpoint import Checkpoint
from kvpass.weights.checkpoints.gguf.file import SPLIT
from kvpass.weights.checkpoints.gguf.model import read_gguf
from kvpass.weights.checkpoints.layouts import SETTINGS_FILES
from kvpass.weights.checkpoints.pretrained import read_pretrained
from kvpass.weights.checkpoints.safetensors_files import INDEX, WHOLE
from kvpass.weights.checkpoints.source import Source

_MAX_LISTED = 30


def open_checkpoint(source: Source, dtype: torch.dtype | None) -> Checkpoint:
    if source.gguf_file:
        return read_gguf(source, source.gguf_file, dtype)
    if source.has_any(WHOLE, INDEX):
        return read_pretrained(source, dtype)
    files = source.files()
    # AutoGPTQ names the file after its settings.
    weights = [name for name in files if name.endswith(".safetensors")]
    if SETTINGS_FILES["gptq"] in files and len(weights) == 1 and ADAPTER_CONFIG not in files:
        return read_pretrained(source, dtype, weights[0])
    models = [name for name in files if _is_gguf_model(name)]
    if len(models) == 1:
        return read_gguf(source, models[0], dtype)
    if models:
        listed = ", ".join(models[:_MAX_LISTED]) + ", ..." * (len(models) > _MAX_LISTED)
        raise KVPassError(f"{source.name} has several GGUF files. Choose one with gguf_file=: {listed}.")
    raise KVPassError(f"{source.name} has no {WHOLE}, no {INDEX} and no GGUF file. {_remedy(files)}")


def _is_gguf_model(name: str) -> bool:
    """A vision projector is none, nor a later part of a split file."""
    split = SPLIT.fullmatch(name)
    return name.lower().endswith(".gguf") and "mmproj" not in name and not (split and int(split[2]) > 1)


def _remedy(files: list[str]) -> str:
    if ADAPTER_CONFIG in files:
        return "It holds an adapter. Give its base model."
    if any(name.endswith(".safetensors") for name in files):
        return f"It has shards, but not the {INDEX} that lists them. Download that too."
    if any(name.endswith((".bin", ".pt", ".pth")) for name in files):
        return "kvpass reads no pickled weights: load them with transformers, and call kvpass.optimize."
    return "Give the folder or repository that holds the weights."
