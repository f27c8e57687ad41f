"""`load`: from a checkpoint straight to an optimized model."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpass.api import switch_on
from kvpass.errors import KVPassError
from kvpass.options import Options
from kvpass.runtime.parallel.setup import keeps_weights_in_files, ranks_for, share_cores
from kvpass.system.garbage import collection_paused
from kvpass.weights.checkpoints.adapter import ADAPTER_CONFIG, Adapter, add_adapters, read_adapter
from kvpass.weights.checkpoints.assembly import assemble, origin_of
from kvpass.weights.checkpoints.checkpoint import Checkpoint
from kvpass.weights.checkpoints.opening import open_checkpoint
from kvpass.weights.checkpoints.safetensors_files import INDEX, WHOLE
from kvpass.weights.checkpoints.skeleton import DTYPES
from kvpass.weights.checkpoints.source import Source, locate
from kvpass.weights.checkpoints.tokenizer_files import given_tokenizer, tokenizer_in
from kvpass.weights.origin import Origin

Name = str | os.PathLike[str]


def load(
    source: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    adapter: Name | Mapping[str, Name] | None = None,
    tokenizer: Name | PreTrainedTokenizerBase | None = None,
    revision: str | None = None,
    dtype: torch.dtype | str | None = None,
    trust_remote_code: bool = False,
    keep_packed: bool = True,
    **options: Any,
) -> tuple[PreTrainedModel, Any]:
    """Returns the optimized model and its tokenizer, or its processor if it takes images.

    `source` is a hub id, a folder or a .gguf file, of a model or of a PEFT adapter. `adapter` adds one, or
    several by name, of which the first is active. `gguf_file` picks one of several. `tokenizer` and `dtype`
    are the checkpoint's own unless given. With `keep_packed`, packed weights are stored for the next process
    to map. The options are the fields of `kvpass.Options`.
    """
    chosen = Options(**options)
    share_cores()
    together = ranks_for(chosen).together("loading a model")
    # Whatever mode the caller is in, these are the parameters of an ordinary model.
    with together, torch.inference_mode(False), torch.no_grad(), _on_the_cpu(), collection_paused():
        checkpoint = checkpoint_at(source, gguf_file, revision, dtype, trust_remote_code, tokenizer, adapter)
        tokenizer = checkpoint.read_tokenizer()
        processor = checkpoint.read_processor(tokenizer)
        origin = origin_of(checkpoint, keep_packed)
        model = assemble(checkpoint, origin, chosen.weights is not None, keeps_weights_in_files(chosen))
        if changing := [own.name for own in checkpoint.adapters.values() if own.changes(model)]:
            if isinstance(adapter, Mapping):
                raise KVPassError(
                    f"The adapter {changing[0]} changes its base model's own weights, so it cannot be "
                    "switched off again. Load it as the model itself."
                )
            # The checkpoint's files no longer say what the weights are.
            switch_on(model := unoptimized(checkpoint), chosen, Origin())
        else:
            switch_on(add_adapters(model, checkpoint.adapters), chosen, origin)
    return model, processor or tokenizer


def _on_the_cpu() -> AbstractContextManager[Any]:
    """The mode slows every op that capture records, so it is entered only where it changes something."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def checkpoint_at(
    source: str | os.PathLike[str],
    gguf_file: str | None = None,
    revision: str | None = None,
    dtype: torch.dtype | str | None = None,
    trust_remote_code: bool = False,
    tokenizer: Name | PreTrainedTokenizerBase | None = None,
    adapter: Name | Mapping[str, Name] | None = None,
) -> Checkpoint:
    place, adapters = locate(source, gguf_file, revision, trust_remote_code), _adapters(adapter)
    has_weights = bool(place.gguf_file) or place.has_any(WHOLE, INDEX)
    # The hub is asked for an adapter only where it has no model.
    if not place.gguf_file and (place.is_local or not has_weights) and place.has_any(ADAPTER_CONFIG):
        if adapters:
            raise KVPassError(
                f"{place.name} holds an adapter already. Give its base model, or leave adapter= out."
            )
        own, adapters = place, {"default": read_adapter(place)}
        if not has_weights:
            place = _base_of(adapters["default"], trust_remote_code)
            # An adapter that adds tokens comes with its tokenizer.
            if tokenizer is None and own.has_any("tokenizer.json"):
                tokenizer = tokenizer_in(own)
    checkpoint = dataclasses.replace(open_checkpoint(place, _dtype(dtype)), adapters=adapters)
    if tokenizer is None:
        return checkpoint
    read = functools.partial(given_tokenizer, tokenizer, checkpoint, trust_remote_code)
    return dataclasses.replace(checkpoint, read_tokenizer=read)


def unoptimized(checkpoint: Checkpoint) -> PreTrainedModel:
    model = assemble(checkpoint, origin_of(checkpoint, keep_packed=False), will_pack=False)
    return add_adapters(model, checkpoint.adapters)


def _adapters(given: Any) -> dict[str, Adapter]:
    named = given if isinstance(given, Mapping) else {} if given is None else {"default": given}
    for name, place in named.items():
        # A name becomes an attribute of modules, and a part of their tensors' names.
        is_free = isinstance(name, str) and name not in ("", "weight", "bias", *dir(torch.nn.ModuleDict))
        if not (is_free and "." not in name and isinstance(place, str | os.PathLike)):
            raise KVPassError(
                f"adapter={str(given)[:200]} is not supported. Give a folder or a hub id, or a dict of "
                "those under names that have no dot, and that are no attribute of a module, as 'train' is."
            )
    return {name: read_adapter(locate(place, None, None, False)) for name, place in named.items()}


def _base_of(adapter: Adapter, trust_remote_code: bool) -> Source:
    base, revision = (adapter.settings.get(name) for name in ("base_model_name_or_path", "revision"))
    try:
        return locate(base, None, revision if isinstance(revision, str) else None, trust_remote_code)
    except KVPassError:
        raise KVPassError(
            f"The adapter {adapter.name} names the base model {str(base)[:200]!r}, which is neither here "
            "nor a hub id. Load the base model, and pass the adapter as adapter=."
        ) from None


def _dtype(value: Any) -> torch.dtype | None:
    by_name = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
    if value is None or value == "auto":
        return None
    if (name := str(value).removeprefix("torch.")) not in by_name:
        raise KVPassError(
            f"dtype={value!r} is not supported. Valid values: 'auto', {', '.join(map(repr, by_name))}."
        )
    return by_name[name]
