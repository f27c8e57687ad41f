"""Which `generate` calls the engine serves. Anything not known to be servable falls back."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel

from kvpass.compiler.self_check.images import check_ignores_types
from kvpass.errors import KVPassError, Unsupported
from kvpass.hf.images.inputs import TOKEN_TYPES, has_tower, pixels_among
from kvpass.hf.returned_cache import PassedCache
from kvpass.hf.settings import BEAM_MODES, check_config
from kvpass.runtime.decoder import Decoder
from kvpass.upstream.transformers_private import (
    CACHE_ARGUMENT,
    check_model_argument,
    has_original_loop,
    merged_config,
)

_NAMED = [
    name for name in inspect.signature(GenerationMixin.generate).parameters if name not in ("self", "kwargs")
]
_HARMLESS = {
    "input_ids",
    "attention_mask",
    "tokenizer",
    "trust_remote_code",
    "logits_to_keep",
    "inputs_embeds",
    "labels",  # Seq2SeqTrainer passes them, and transformers drops them
}
FOR_ASSISTANT = ("assistant_model", "assistant_tokenizer")
_CACHE_NAMES = ("past_key_values", CACHE_ARGUMENT)


def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A `generate` call's arguments, all as keywords."""
    positional = dict(zip(_NAMED, args, strict=False))
    if len(args) > len(_NAMED) or positional.keys() & kwargs.keys():
        raise TypeError("generate() got too many positional arguments, or one of them twice")
    return positional | kwargs


def prompt_of(arguments: dict[str, Any]) -> Any:
    return arguments.get("input_ids") if arguments.get("inputs") is None else arguments["inputs"]


def check_salt(salt: Any) -> None:
    if salt is not None and not isinstance(salt, str):
        raise KVPassError(
            f"cache_salt must be one text for the whole call, but is {type(salt).__name__}. "
            "Pass str(tenant_id), say, and make a call for each tenant."
        )


def check_not_empty(arguments: dict[str, Any]) -> None:
    prompt = prompt_of(arguments)
    # Other tensors, such as embeddings or an image, may stand in for the text.
    is_alone = arguments.get("inputs_embeds") is None and arguments.get("pixel_values") is None
    if isinstance(prompt, Tensor) and prompt.numel() == 0 and is_alone:
        raise KVPassError("The prompt is empty. Give it at least one token, such as the tokenizer's BOS.")


def check_token_ids(arguments: dict[str, Any]) -> None:
    prompt = prompt_of(arguments)
    if prompt is None:
        return
    if not isinstance(prompt, Tensor) or prompt.dim() != 2 or prompt.dtype not in (torch.int32, torch.int64):
        given = (
            f"{prompt.dtype} {list(prompt.shape)}" if isinstance(prompt, Tensor) else type(prompt).__name__
        )
        raise KVPassError(
            f"input_ids must be an integer tensor of shape [batch, length], but is {given}. "
            'Call generate(**tokenizer(text, return_tensors="pt")).'
        )


def check_settings(
    model: PreTrainedModel, arguments: dict[str, Any], served: Collection[str] = ()
) -> GenerationConfig:
    """Returns the call's settings, or raises Unsupported. Must come before the streamer gets the prompt."""
    for name in ("custom_generate", "synced_gpus"):
        if arguments.get(name) not in (None, False):
            raise Unsupported(f"the call passes {name}")
    rest = {name: value for name, value in arguments.items() if name not in (*_NAMED, *FOR_ASSISTANT)}
    config, for_model = merged_config(model, arguments.get("generation_config"), rest)
    for name, value in for_model.items():
        if value is not None and name not in (*_HARMLESS, *served) and not _is_served(name, value, config):
            check_model_argument(model, name, value)  # a misspelt name is an error, not a fallback
            raise Unsupported(f"the call passes {name}")
    check_config(config)
    if config.get_generation_mode() in BEAM_MODES and not has_original_loop(model, has_beams=True):
        raise Unsupported("the call uses beam search, and the model's class has its own")
    return config


def _is_served(name: str, value: Any, config: GenerationConfig) -> bool:
    if name in _CACHE_NAMES:
        return type(value) is DynamicCache and config.use_cache and config.num_beams == 1
    return name in ("output_attentions", "output_hidden_states") and value is False


def check_embeddings(model: PreTrainedModel, arguments: dict[str, Any], decoder: Decoder) -> None:
    """The original code has errors of its own for those that do not fit."""
    given, passed = arguments["inputs_embeds"], passed_cache(arguments)
    if decoder.embedding_width is None or not decoder.plan.reads_only_embeddings:
        raise Unsupported("the call passes inputs_embeds, and the model reads more of a token than that")
    is_batch = isinstance(given, Tensor) and given.dim() == 3 and given.numel()
    if not is_batch or (given.shape[2], given.dtype) != (decoder.embedding_width, model.dtype):
        wanted = f"{model.dtype} [batch, length, {decoder.embedding_width}]"
        raise Unsupported(f"the call passes inputs_embeds that are not {wanted}")
    if passed and passed.cache.get_seq_length():
        raise Unsupported("the call passes inputs_embeds together with a filled cache")


def check_images(model: PreTrainedModel, arguments: dict[str, Any], decoder: Decoder) -> list[str]:
    """Returns the names of the arguments that belong to the call's images, or that say that it has none."""
    pixels, prompt = pixels_among(model, arguments), prompt_of(arguments)
    types = [name for name in TOKEN_TYPES if arguments.get(name) is not None] if has_tower(model) else []
    if pixels and (prompt is None or arguments.get("inputs_embeds") is not None):
        raise Unsupported("the call passes images without token ids")
    for name in types:
        if not isinstance(given := arguments[name], Tensor) or given.shape != getattr(prompt, "shape", None):
            raise Unsupported(f"the call passes {name} of another shape than its ids")
        if not pixels:
            if given.any():
                raise Unsupported(f"the call passes {name} that mark something other than an image")
            check_model_argument(model, name, given)
            check_ignores_types(model, decoder, name)
    return [*pixels, *types]


class AfterPrompt:
    """A streamer that has had the prompt, for a `generate` that begins again."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._is_first, self.end = streamer, True, streamer.end

    def put(self, tokens: Tensor) -> None:
        if not self._is_first:
            self._streamer.put(tokens)
        self._is_first = False


def passed_cache(arguments: dict[str, Any]) -> PassedCache | None:
    mask = arguments.get("attention_mask")
    caches = (arguments[name] for name in _CACHE_NAMES if arguments.get(name) is not None)
    return next((PassedCache(cache, None if mask is None else mask.shape[-1]) for cache in caches), None)
