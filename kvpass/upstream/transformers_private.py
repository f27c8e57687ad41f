"""Every use of transformers' private names, so that an upgrade has one file to check."""

import functools
import inspect
import struct
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from jinja2 import TemplateError
from jinja2.sandbox import SandboxedEnvironment
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.generation.utils import GenerateDecoderOnlyOutput
from transformers.integrations.gguf import reader as gguf_reader
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import generic, logging
from transformers.utils.chat_template_utils import _compile_jinja_template

from kvpass.upstream.torch_private import IGNORED_BY_DDP, INTERCEPTION

# Newer releases call `past_key_values` just `cache`.
CACHE_ARGUMENT = (
    "cache" if "cache" in inspect.signature(GenerateDecoderOnlyOutput).parameters else "past_key_values"
)
# The argument with which a forward pass takes the output of its vision tower. Older releases have none.
_ENCODED_ARGUMENT = "mm_encoder_outputs"
_HAS_ENCODED_ARGUMENT = hasattr(GenerationMixin, "_prepare_multimodal_encoder_kwargs_for_generation")
_MAX_GGUF_ENTRIES = 1 << 16
_MODE_ARGUMENTS = "_extract_generation_mode_kwargs"
# What `generate` and `optimize` keep on a model between calls. A forward pass reads none of it.
GENERATION_STATE = frozenset(
    {
        "generate",
        "generate_batch",
        "init_continuous_batching",
        "_cached_continuous_batching_manager",
        "save_pretrained",
        "generation_config",
        _MODE_ARGUMENTS,
        IGNORED_BY_DDP,
        *INTERCEPTION,
        "_cache",
        "_previous_max_cache_length",
        "_compiled_call",
        "_last_compile_config",
    }
)
# The same for any module: what gradient checkpointing keeps, and the offset of the latest call's positions.
MODULE_STATE = frozenset(
    {"_gradient_checkpointing_func", "_require_grads_hook", "_require_grads_hooks", "rope_deltas"}
)
# A module's attributes that programs switch back and forth. The last two are PEFT's.
SWITCHES = ("training", "_kernels_mode", "gradient_checkpointing", "_active_adapter", "_disable_adapters")
# Tables that fill as any model's code first runs, and that change no result.
IDLE_TABLES = (
    getattr(generic, "_registered_model_output_types", None),
    logging.warning_once,
    logging.info_once,
)


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: PreTrainedConfig, name: str) -> None:
    config._attn_implementation = name


def experts_implementation(config: PreTrainedConfig) -> str | None:
    return config._experts_implementation


def set_experts_implementation(config: PreTrainedConfig, name: str) -> None:
    config._experts_implementation = name


def expert_stacks(module: nn.Module) -> dict[str, Tensor]:
    """If it holds experts as transformers' ExpertsInterface wants them: their first and second matrices."""
    if not hasattr(module, "_apply_gate") or not hasattr(module, "is_transposed"):
        return {}
    parameters = dict(module.named_parameters(recurse=False))
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return {name: parameters[name] for name in names if name in parameters and parameters[name].dim() == 3}


def between_expert_matrices(module: Any, x: Tensor) -> Tensor:
    return module._apply_gate(x) if module.has_gate else module.act_fn(x)


def after_expert_matrices(module: Any, x: Tensor, chosen: Tensor) -> Tensor:
    return module._apply_post_expert_norm(x, chosen) if getattr(module, "has_post_expert_norm", False) else x


def takes_image_features(model: PreTrainedModel) -> bool:
    return not _HAS_ENCODED_ARGUMENT or _ENCODED_ARGUMENT in inspect.signature(model.forward).parameters


def with_image_features(replica: PreTrainedModel, features: Any) -> dict[str, Any]:
    """The arguments with which a forward pass takes these for its tower's output. It may change `replica`."""
    if _HAS_ENCODED_ARGUMENT:
        return {_ENCODED_ARGUMENT: {"image": features}}
    replica.base_model.get_image_features = lambda *_, **__: features
    return {"pixel_values": features.pooler_output[0]}  # only the tower would read them


def revision_of(config: PreTrainedConfig) -> str | None:
    return getattr(config, "_commit_hash", None)


def set_revision(config: PreTrainedConfig, revision: str | None) -> None:
    """Unless transformers has noted the commit itself."""
    if revision and not revision_of(config):
        config._commit_hash = revision


def let_template_change_lists(tokenizer: Any, tools: Any) -> bool:
    """Returns whether it may. Some append to their own lists, as other engines' sandboxes allow."""
    try:
        template = tokenizer.get_chat_template(None, tools)
        environment = ".append(" in template and _compile_jinja_template(template).environment
    except (ValueError, TemplateError):  # rendering it will say so
        return False
    if environment:
        environment.is_safe_attribute = functools.partial(SandboxedEnvironment.is_safe_attribute, environment)
    return bool(environment)


def without_decorators(forward: Callable[..., Any]) -> Callable[..., Any]:
    """As accelerate leaves it when it unwraps a model. transformers' own only sort arguments and results."""

    def is_foreign(function: Any) -> bool:
        return not getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers.utils.")

    return inspect.unwrap(forward, stop=is_foreign)


def is_idle_hook(hook: Callable[..., Any]) -> bool:
    """What `output_hidden_states=True` and gradient checkpointing leave behind; idle in `generate`."""
    module, name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    return module == "transformers.utils.output_capturing" or (
        module == "transformers.modeling_utils" and name == "make_inputs_require_grads"
    )


def check_model_argument(model: PreTrainedModel, name: str, value: Any) -> None:
    """Raises transformers' own error if the model takes no such argument."""
    model._validate_model_kwargs({CACHE_ARGUMENT if name == "past_key_values" else name: value})


def merged_config(
    model: PreTrainedModel, config: GenerationConfig | None, arguments: dict[str, Any]
) -> tuple[GenerationConfig, dict[str, Any]]:
    """The settings that `generate` would use, and the arguments that are left for the model."""
    return model._prepare_generation_config(config, **arguments)


def positions_for(model: PreTrainedModel, ids: Tensor, inputs: dict[str, Any]) -> Tensor:
    """Those that `generate` would give a prompt."""
    return model._prepare_position_ids_for_generation(ids, inputs)


def logits_processors(model: PreTrainedModel, config: GenerationConfig, prompt_length: int) -> list[Any]:
    """Those that the config itself sets, with no defaults."""
    return model._get_logits_processor(config, prompt_length, device=model.device)


def pad_token(config: GenerationConfig) -> Tensor | None:
    """The id that `generate` pads finished rows with, which may be an end id standing in."""
    return config._pad_token_tensor


def beam_filler(config: GenerationConfig) -> int:
    """What a beam search puts after the shorter of its results."""
    ends = config._eos_token_tensor
    return -1 if ends is None else int(config._pad_token_tensor or ends[0])


def has_causal_lm_loss(model: PreTrainedModel) -> bool:
    """Whether it is transformers' mean cross entropy of each next token."""
    return model.loss_function is ForCausalLMLoss


def has_original_loop(model: PreTrainedModel, has_beams: bool = False) -> bool:
    return is_unpatched(type(model)._beam_search if has_beams else type(model)._sample)


def is_unpatched(method: Any) -> bool:
    """Whether it is one of GenerationMixin's as transformers wrote it, and no subclass's or patch."""
    while getattr(method, "__globals__", {}).get("__name__", "").startswith(("torch.", "transformers.")):
        if not hasattr(method, "__wrapped__"):
            return method.__globals__["__name__"] == GenerationMixin.__module__
        method = method.__wrapped__
    return False


def prepares_own_inputs(model: PreTrainedModel) -> bool:
    """Whether its class has a say in what `generate` passes to `forward`."""
    hooks = (
        "_prefill",
        "prepare_inputs_for_generation",
        "_prepare_position_ids_for_generation",
        "_update_model_kwargs_for_generation",
    )
    return not all(is_unpatched(getattr(model, name)) for name in hooks if hasattr(model, name))


def search_beams(
    model: PreTrainedModel,
    logits: Callable[[Tensor], Tensor],
    reorder: Callable[[Tensor], None],
    input_ids: Tensor,
    call: dict[str, Any],
) -> Any:
    """transformers' own beam search, with these in the place of the model's forward pass and its cache."""
    stand_in: Any = _BeamModel(model, logits, reorder)
    # With no cache, it would not tell which beam came from which.
    output = GenerationMixin._beam_search(stand_in, input_ids, **call | {CACHE_ARGUMENT: object()})
    if isinstance(output, Tensor):
        return output
    return type(output)(**dict(output) | {CACHE_ARGUMENT: call.get(CACHE_ARGUMENT)})


class _BeamModel:
    def __init__(
        self, model: PreTrainedModel, logits: Callable[[Tensor], Tensor], reorder: Callable[[Tensor], None]
    ) -> None:
        self._model, self._logits, self._reorder = model, logits, reorder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, input_ids: Tensor, *_: Any, **__: Any) -> Any:
        return SimpleNamespace(logits=self._logits(input_ids)[:, None])

    _prefill = __call__

    def prepare_inputs_for_generation(self, input_ids: Tensor, **_: Any) -> dict[str, Any]:
        return {"input_ids": input_ids}

    def _update_model_kwargs_for_generation(self, _: Any, arguments: dict[str, Any], **__: Any) -> Any:
        return arguments

    def _reorder_cache(self, cache: Any, parents: Tensor) -> Any:
        self._reorder(parents)
        return cache


def read_gguf_header(data: Any) -> tuple[dict[str, Any], list[tuple[str, tuple[int, ...], int, int]], int]:
    """The metadata, each tensor's name, shape, type and offset, and where the header ends.

    The public form of this reader refuses Q5_0, Q5_1 and the later parts of a split file, and the `gguf`
    package's reader takes seconds for a vocabulary.
    """
    version, tensors, keys = struct.unpack_from("<IQQ", data, 4)
    if version not in (2, 3):
        raise ValueError(f"its version is {version}, not 2 or 3 in little-endian order")
    if tensors + keys > _MAX_GGUF_ENTRIES:
        raise ValueError(f"it claims {tensors:,} tensors and {keys:,} keys")
    metadata, position = {}, 24
    for _ in range(keys):
        key, position = gguf_reader._read_string(data, position)
        (kind,) = struct.unpack_from("<I", data, position)
        metadata[key], position = gguf_reader._read_value(data, position + 4, kind, keep_strings=True)
    entries, end = gguf_reader._read_tensor_table(data, tensors, position)
    return metadata, entries, end


class DecodingLoop:
    """A `custom_generate` callable that gets the streamer, and lets `stop_strings` find the tokenizer.

    transformers drops both for any other callable. `support_decoding_loops` must have been called.
    """


class _ModeArguments:
    # A class, not a closure or bound method, so that it follows the model through deepcopy and pickle.
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    def __call__(self, custom_generate: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        loop = None if isinstance(custom_generate, DecodingLoop) else custom_generate
        return getattr(type(self.model), _MODE_ARGUMENTS)(self.model, loop, *args, **kwargs)


def support_decoding_loops(model: PreTrainedModel) -> None:
    setattr(model, _MODE_ARGUMENTS, _ModeArguments(model))


def drop_decoding_loops(model: PreTrainedModel) -> None:
    vars(model).pop(_MODE_ARGUMENTS, None)


def disable_word_cache(tokenizer: Any) -> None:
    """Turns off a tokenizer's cache of words, whose speed would show which words other clients use."""
    if tokenizer.is_fast and hasattr(model := tokenizer.backend_tokenizer.model, "_resize_cache"):
        model._resize_cache(0)
