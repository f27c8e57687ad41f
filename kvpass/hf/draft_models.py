"""From a draft model, its name or "self" to an engine that can draft for a target."""

import os
from contextlib import suppress
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel
from transformers.utils import cached_file

from kvpass.compiler.compile import compile_model
from kvpass.errors import KVPassError, Unsupported
from kvpass.hf.causal_lm import causal_lm_in
from kvpass.hf.tracked_engine import TrackedEngine
from kvpass.kernels.selection import backend_for_a_model
from kvpass.options import Options
from kvpass.runtime.engine import Engine
from kvpass.runtime.setup import make_engine
from kvpass.weights.checkpoints.assembly import assemble, origin_of
from kvpass.weights.checkpoints.opening import open_checkpoint
from kvpass.weights.checkpoints.source import locate
from kvpass.weights.conversion import formats_for, pack_weights
from kvpass.weights.dispatched import device_of
from kvpass.weights.matrices import matrices_of
from kvpass.weights.model_tensors import replicate
from kvpass.weights.origin import Origin
from kvpass.weights.read_only import contents_of

# Models of one family pad their tables differently, and may give a few spare ids to special tokens.
_MAX_PADDING, _MIN_AGREEMENT = 128, 0.99
_LARGEST_COPY = 0.85  # of the model's size


class CompiledDraft:
    """`engine()` is None while the model cannot draft, and `obstacle` then says why."""

    def __init__(self, source: Any, target: PreTrainedModel, options: Options, origin: Origin) -> None:
        self.source = source
        self._options = Options(
            reuse=options.reuse, cache_memory=options.cache_memory, backend=options.backend
        )
        self._origin = origin
        self.mismatch: str | None = None
        if isinstance(source, str) and source == "self":
            self._tracked = TrackedEngine(target, lambda _: self._compile_copy(target))
        else:
            model = (
                _load(source, device_of(target))
                if isinstance(source, str)
                else causal_lm_in(source, "A draft")
            )
            self._tracked = TrackedEngine(model, lambda _: self._compile(model), rebinds=True)
            self.mismatch = _vocabulary_mismatch(model, target)
        self.obstacle = self.mismatch

    def engine(self) -> Engine | None:
        return None if self.mismatch else self._tracked.current()

    def clear(self) -> None:
        for engine in self._tracked.engines:
            with engine.exclusive():
                engine.scheduler.reset(keep=False)

    def _compile_copy(self, target: PreTrainedModel) -> Engine | None:
        # Any later copy is of weights that have changed, and so are not the checkpoint's.
        origin, self._origin = self._origin, Origin()
        matrices, formats = matrices_of(target), formats_for(target, "int4")
        sizes = {name: contents_of(matrix.weight).nbytes for name, matrix in matrices.items()}
        smaller = sizes | {name: form.nbytes(*matrices[name].shape) for name, form in formats.items()}
        if sum(smaller.values()) > _LARGEST_COPY * sum(sizes.values()):
            self.obstacle = "an int4 copy to draft with would be hardly smaller than the model"
            return None
        twin = replicate(target)
        pack_weights(twin, "int4", origin)
        return self._compile(twin)

    def _compile(self, model: PreTrainedModel) -> Engine | None:
        try:
            decoder = compile_model(
                model, backend_for_a_model(self._options.backend, device_of(model)), self._options
            )
        except Unsupported as cause:
            self.obstacle = f"the draft model cannot be compiled: {cause}"
            return None
        return make_engine(decoder, self._options, note=lambda cause, consequence: None)


def _load(name: str, device: torch.device) -> PreTrainedModel:
    try:
        # Loading may draw random numbers, and the program's seed must give the text that it gave before.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
            checkpoint = open_checkpoint(locate(name, None, None, trust_remote_code=False), None)
            model = assemble(checkpoint, origin_of(checkpoint, keep_packed=True), will_pack=False)
    except KVPassError as error:
        raise KVPassError(f"speculate={name!r} could not be loaded as a draft model: {error}") from error
    with suppress(Exception):  # without it, the vocabularies are compared by size
        cached_file(name, "tokenizer.json")
    return model.to(device)


def _vocabulary_mismatch(draft: PreTrainedModel, target: PreTrainedModel) -> str | None:
    """By their tokenizers where both are on this machine, and else by their sizes alone."""
    ours, theirs = (model.config.get_text_config().vocab_size for model in (draft, target))
    tokens = _tokens_of(draft.name_or_path)
    wanted = tokens and _tokens_of(target.name_or_path)
    if abs(ours - theirs) > (_MAX_PADDING if tokens and wanted else 0):
        return f"the draft model has another vocabulary ({ours} tokens, against the model's {theirs})"
    if tokens and wanted and len(tokens.items() & wanted.items()) < _MIN_AGREEMENT * len(wanted):
        return "the draft model has another vocabulary (its tokenizer gives tokens other ids)"
    return None


def _tokens_of(name: str | os.PathLike[str]) -> dict[str, int]:
    try:
        path = name and cached_file(name, "tokenizer.json", local_files_only=True)
        return Tokenizer.from_file(path).get_vocab(with_added_tokens=False) if path else {}
    except Exception:  # tokenizers raises nothing narrower
        return {}
