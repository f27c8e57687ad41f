"""An adapter as PEFT saves it."""

import importlib.util
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpass.errors import KVPassError
from kvpass.weights.checkpoints.checkpoint import wrap_errors
from kvpass.weights.checkpoints.mapped_file import DOWNLOAD_AGAIN, check_is_real_file
from kvpass.weights.checkpoints.source import Source, read_json
from kvpass.weights.read_only import ReadOnlyTensor, unpacked

ADAPTER_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# PEFT takes a part of each matrix out of the model for these, whenever it loads one.
_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_BY_PEFT = "Load it with PeftModel.from_pretrained, and call kvpass.optimize."


class Adapter(NamedTuple):
    name: str  # as the user gave it
    settings: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def takes_from_base(self) -> bool:
        return str(self.settings.get("init_lora_weights")).lower().startswith(_CHANGING_INITS)

    def changes(self, base: PreTrainedModel) -> bool:
        """Whether the base model would be another one, once this is switched off again."""
        if self.takes_from_base or self.settings.get("layer_replication"):
            return True
        copied = [f".{name}." for name in self.settings.get("modules_to_save") or ()]
        return any(
            own.shape != theirs.shape
            or not (
                any(name in key for name in copied) or torch.equal(own.to(theirs.dtype), unpacked(theirs))
            )
            for key, own, theirs in self.in_place_of(base)
        )

    def in_place_of(self, base: PreTrainedModel) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Those of its tensors that have the name of one of the base's, each with that one."""
        theirs = base.state_dict()
        for key, own in self.tensors.items():
            if (name := key.removeprefix("base_model.model.").replace(".base_layer.", ".")) in theirs:
                yield key, own, theirs[name]


def read_adapter(source: Source) -> Adapter:
    if source.gguf_file:
        raise KVPassError(f"The adapter {source.gguf_file} is a file. Give the folder that PEFT has saved.")
    settings = read_json(source.require(ADAPTER_CONFIG, "Give the folder that PEFT has saved an adapter in."))
    remedy = "kvpass reads no pickled weights: save the adapter again with safe_serialization=True."
    check_is_real_file(weights := source.require(_WEIGHTS, remedy))
    if importlib.util.find_spec("peft") is None:
        raise KVPassError(f"The adapter {source.name} needs PEFT. Run: pip install 'kvpass[adapters]'")
    # Not mapped, as a trainer may write its next checkpoint over the file.
    with wrap_errors(f"{weights} cannot be read", DOWNLOAD_AGAIN):
        tensors = {key: own.clone() for key, own in safetensors.torch.load_file(weights).items()}
    # PEFT saves DoRA's under an older name, which transformers does not know.
    tensors = {key + ".weight" * key.endswith(".lora_magnitude_vector"): own for key, own in tensors.items()}
    # With `save_embedding_layers`, it saves a copied module twice more.
    tensors = {
        key: own
        for key, own in tensors.items()
        if not re.search(r"\.(modules_to_save|original_module)\.", key)
    }
    return Adapter(source.name, settings, tensors)


def add_adapters(model: PreTrainedModel, adapters: Mapping[str, Adapter]) -> PreTrainedModel:
    """The first becomes the active one. If this raises, the model is of no more use."""
    # PEFT draws first values for what is then overwritten.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")  # several are what was asked for
        for name, adapter in adapters.items():
            _add(model, adapter, name)
    if len(adapters) > 1:
        from peft.utils import ModulesToSaveWrapper

        # transformers cannot switch to an adapter that has no copy of a module of which another has one.
        for module in [module for module in model.modules() if isinstance(module, ModulesToSaveWrapper)]:
            for name in adapters.keys() - module.modules_to_save.keys():
                module.update(name)
        model.set_adapter(next(iter(adapters)))
    return model


def _make_room_for_tokens(model: PreTrainedModel, adapter: Adapter) -> None:
    rows, width = model.get_input_embeddings().weight.shape
    for _, own, theirs in list(adapter.in_place_of(model)):
        if theirs.shape == (rows, width) and own.shape[1:] == (width,) and len(own) != rows:
            model.resize_token_embeddings(len(own), mean_resizing=False)


def _add(model: PreTrainedModel, adapter: Adapter, name: str) -> None:
    import peft  # it is optional

    with wrap_errors(f"The {ADAPTER_CONFIG} of {adapter.name} is not valid", "Mend it, or upgrade PEFT."):
        config = peft.PeftConfig.from_peft_type(**adapter.settings)
    if config.is_prompt_learning or adapter.settings.get("alora_invocation_tokens"):
        raise KVPassError(
            f"{adapter.name} depends on the prompt, which only PEFT's wrapper reads. {_BY_PEFT}"
        )
    if adapter.takes_from_base and any(isinstance(weight, ReadOnlyTensor) for weight in model.parameters()):
        raise KVPassError(
            f"The adapter {adapter.name} takes a part out of its base's weights, and those of "
            f"{model.name_or_path} are quantised. Load it on the float checkpoint."
        )
    base = adapter.settings.get("base_model_name_or_path")
    problem = f"The adapter {adapter.name} does not fit {model.name_or_path}"
    remedy = f"Load it on its own base model{f', {str(base)[:200]}' * bool(base)}."
    remedy = _BY_PEFT if base == model.name_or_path else remedy
    with wrap_errors(problem, remedy), _no_load_report():
        _make_room_for_tokens(model, adapter)
        found = model.load_adapter(
            adapter_name=name,
            peft_config=config,
            adapter_state_dict=adapter.tensors.copy(),
            ignore_mismatched_sizes=True,
        )
    misfits = {
        key: f"has the shape {list(own)}, but the model needs {list(needed)}"
        for key, own, needed in found.mismatched_keys
    }
    misfits |= dict.fromkeys(found.unexpected_keys, "has no place in the model")
    # An older transformers also misses tensors of the base, and of the adapters that were added before.
    missing = (key for key in found.missing_keys if name in key.split("."))
    misfits = misfits or dict.fromkeys(missing, "is missing")
    if misfits:
        first = min(misfits, key=lambda key: [part.zfill(8) for part in key.split(".")])
        raise KVPassError(
            f"{problem}: its tensor {first.replace(f'.{name}.', '.')!r} {misfits[first]}. {remedy}"
        )


@contextmanager
def _no_load_report() -> Iterator[None]:
    """transformers would print a table of all that does not fit, and say that it goes on."""
    logger = logging.getLogger("transformers.integrations.peft")
    logger.addFilter(drop := lambda record: "LOAD REPORT" not in str(record.msg))
    try:
        yield
    finally:
        logger.removeFilter(drop)
