"""`load`: from a checkpoint straight to an optimized model."""

import dataclasses
import functools
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpass.api import switch_on
from kvpass.errors import KVPassError
from kvpass.options import Options
from kvpass.runtime.parallel.setup import keeps_weights_in_files, ranks_for, share_cores
from kvpass.system.garbage import collection_paused
from kvpass.weights.checkpoints.assembly import assemble, origin_of
from kvpass.weights.checkpoints.checkpoint import Checkpoint
from kvpass.weights.checkpoints.opening import open_checkpoint
from kvpass.weights.checkpoints.skeleton import DTYPES
from kvpass.weights.checkpoints.source import locate
from kvpass.weights.checkpoints.tokenizer_files import given_tokenizer


def load(
    source: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    tokenizer: str | os.PathLike[str] | PreTrainedTokenizerBase | None = None,
    revision: str | None = None,
    dtype: torch.dtype | str | None = None,
    trust_remote_code: bool = False,
    keep_packed: bool = True,
    **options: Any,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Returns the optimized model and its tokenizer, from a hub id, a folder or a .gguf file.

    `gguf_file` picks one of several. `tokenizer` and `dtype` are the checkpoint's own unless given. With
    `keep_packed`, packed weights are stored for the next process to map. The options are the fields of
    `kvpass.Options`.
    """
    chosen = Options(**options)
    share_cores()
    together = ranks_for(chosen).together("loading a model")
    # Whatever mode the caller is in, these are the parameters of an ordinary model.
    with together, torch.inference_mode(False), torch.no_grad(), _on_the_cpu(), collection_paused():
        checkpoint = checkpoint_at(source, gguf_file, revision, dtype, trust_remote_code, tokenizer)
        tokenizer = checkpoint.read_tokenizer()
        origin = origin_of(checkpoint, keep_packed)
        model = assemble(checkpoint, origin, chosen.weights is not None, keeps_weights_in_files(chosen))
        switch_on(model, chosen, origin)
    return model, tokenizer


def _on_the_cpu() -> AbstractContextManager[Any]:
    """The mode slows every op that capture records, so it is entered only where it changes something."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def checkpoint_at(
    source: str | os.PathLike[str],
    gguf_file: str | None = None,
    revision: str | None = None,
    dtype: torch.dtype | str | None = None,
    trust_remote_code: bool = False,
    tokenizer: str | os.PathLike[str] | PreTrainedTokenizerBase | None = None,
) -> Checkpoint:
    checkpoint = open_checkpoint(locate(source, gguf_file, revision, trust_remote_code), _dtype(dtype))
    if tokenizer is None:
        return checkpoint
    read = functools.partial(given_tokenizer, tokenizer, checkpoint, trust_remote_code)
    return dataclasses.replace(checkpoint, read_tokenizer=read)


def unoptimized(checkpoint: Checkpoint) -> PreTrainedModel:
    return assemble(checkpoint, origin_of(checkpoint, keep_packed=False), will_pack=False)


def _dtype(value: Any) -> torch.dtype | None:
    by_name = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
    if value is None or value == "auto":
        return None
    if (name := str(value).removeprefix("torch.")) not in by_name:
        raise KVPassError(
            f"dtype={value!r} is not supported. Valid values: 'auto', {', '.join(map(repr, by_name))}."
        )
    return by_name[name]
