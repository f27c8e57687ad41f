"""An adapter as PEFT saves it."""

import importlib.util
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from transformers import PreTrainedModel

from kvpass.errors import KVPassError
from kvpass.weights.checkpoints.checkpoint import wrap_errors
from kvpass.weights.checkpoints.mapped_file import DOWNLOAD_AGAIN, check_is_real_file
from kvpass.weights.checkpoints.source import Source, read_json

ADAPTER_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# PEFT takes a part of each matrix out of the model for these, whenever it loads one.
_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapter(NamedTuple):
    name: str  # as the user gave it
    settings: dict[str, Any]
    weights: Path

    @property
    def changes_base(self) -> bool:
        own = self.settings
        is_taken_out = str(own.get("init_lora_weights")).lower().startswith(_CHANGING_INITS)
        return is_taken_out or own.get("bias", "none") != "none" or bool(own.get("layer_replication"))


def read_adapter(source: Source) -> Adapter:
    if source.gguf_file:
        raise KVPassError(f"The adapter {source.gguf_file} is a file. Give the folder that PEFT has saved.")
    settings = read_json(source.require(ADAPTER_CONFIG, "Give the folder that PEFT has saved an adapter in."))
    remedy = "kvpass reads no pickled weights: save the adapter again with safe_serialization=True."
    check_is_real_file(weights := source.require(_WEIGHTS, remedy))
    if importlib.util.find_spec("peft") is None:
        raise KVPassError(f"The adapter {source.name} needs PEFT. Run: pip install 'kvpass[adapters]'")
    return Adapter(source.name, settings, weights)


def add_adapter(model: PreTrainedModel, adapter: Adapter, name: str) -> None:
    """It becomes the active one. If this raises, the model is of no more use."""
    import peft  # it is optional

    with wrap_errors(f"{adapter.weights} cannot be read", DOWNLOAD_AGAIN):
        tensors = safetensors.torch.load_file(adapter.weights)
    # PEFT saves DoRA's under an older name, which transformers does not know.
    tensors = {key + ".weight" * key.endswith(".lora_magnitude_vector"): own for key, own in tensors.items()}
    with wrap_errors(f"The {ADAPTER_CONFIG} of {adapter.name} is not valid", "Mend it, or upgrade PEFT."):
        config = peft.PeftConfig.from_peft_type(**adapter.settings)
    if config.is_prompt_learning:
        raise KVPassError(
            f"{adapter.name} is a learnt prompt, which only PEFT's own wrapper applies. "
            "Load it with PeftModel.from_pretrained, and call kvpass.optimize."
        )
    base = adapter.settings.get("base_model_name_or_path")
    problem = f"The adapter {adapter.name} does not fit {model.name_or_path}"
    remedy = f"Load it on its own base model{f', {str(base)[:200]}' * bool(base)}."
    # PEFT draws first values for what is then overwritten.
    with wrap_errors(problem, remedy), torch.random.fork_rng(devices=[]), _no_load_report():
        found = model.load_adapter(
            adapter_name=name, peft_config=config, adapter_state_dict=tensors, ignore_mismatched_sizes=True
        )
    misfits = {
        key: f"has the shape {list(own)}, but the model needs {list(needed)}"
        for key, own, needed in found.mismatched_keys
    }
    misfits |= dict.fromkeys(found.unexpected_keys, "has no place in the model")
    misfits = misfits or dict.fromkeys(found.missing_keys, "is missing")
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
