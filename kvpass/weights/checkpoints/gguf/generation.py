"""The generation config of a GGUF file: its end tokens, and the sampling that it asks for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from transformers import GenerationConfig

from kvpass.weights.checkpoints.gguf.metadata import Section
from kvpass.weights.checkpoints.gguf.vocabulary import Vocabulary

# Each field's key, its sampler's name in a sequence, and the value that changes nothing.
_SAMPLERS = {
    "repetition_penalty": ("penalty_repeat", "penalties", 1),
    "temperature": ("temp", "temperature", 1),
    "top_k": ("top_k", "top_k", 0),
    "top_p": ("top_p", "top_p", 1),
    "min_p": ("min_p", "min_p", 0),
}
_OTHER_NAMES = {"temp": "temperature", "nucleus": "top_p"}
# When transformers applies each. A temperature does not change which tokens are the top k.
_ORDER = {"repetition_penalty": 0, "temperature": 1, "top_k": 1, "top_p": 2, "min_p": 3}


def generation_config_of(
    metadata: Mapping[str, Any], vocabulary: Vocabulary, context: int
) -> GenerationConfig:
    """Raises ValueError for sampling that transformers cannot do."""
    suppressed = Section(metadata, "tokenizer.ggml.").take_list("suppress_tokens", int) or ()
    return GenerationConfig(
        bos_token_id=vocabulary.roles.get("bos"),
        pad_token_id=vocabulary.roles.get("padding"),
        eos_token_id=vocabulary.ends or None,
        suppress_tokens=[token for token in suppressed if 0 <= token < len(vocabulary.tokens)] or None,
        **_sampling(Section(metadata, "general.sampling."), context),
    )


def _sampling(given: Section, context: int) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, (key, _, _) in _SAMPLERS.items():
        if (value := given.take(key, int if name == "top_k" else float)) is not None:
            # The shortest number with these 32 bits is the one that the model's producers wrote.
            fields[name] = max(value, 0) if name == "top_k" else float(str(np.float32(value)))
    for name in fields.keys() & {"top_p", "min_p"}:
        fields[name] = min(max(fields[name], 0.0), 1.0)
    if fields.get("repetition_penalty", 1) <= 0:
        raise given.refusal("penalty_repeat", fields["repetition_penalty"])

    # transformers' penalty counts the whole text, which is -1 here.
    if (reach := given.take("penalty_last_n", int, -1)) == 0:
        fields.pop("repetition_penalty", None)
    elif 0 < reach < context and fields.get("repetition_penalty", 1) != 1:
        raise given.refusal("penalty_last_n", reach)
    if sequence := given.take("sequence", str):
        fields = _in_sequence(given, fields, sequence)
    given.expect({"mirostat": (0,), "xtc_probability": (0,)})
    given.ignore("mirostat_tau", "mirostat_eta", "xtc_threshold")  # settings of those two
    given.refuse_rest()

    penalty = {name: value for name, value in fields.items() if name == "repetition_penalty"}
    return penalty if fields == penalty or fields.get("temperature", 1) <= 0 else fields | {"do_sample": True}


def _in_sequence(given: Section, fields: dict[str, Any], sequence: str) -> dict[str, Any]:
    """A sampler that the sequence leaves out is off."""
    names = [_OTHER_NAMES.get(name, name) for name in sequence.replace("-", "_").split(";")]
    places = {field: names.index(name) for field, (_, name, _) in _SAMPLERS.items() if name in names}
    fields = {field: value if field in places else _SAMPLERS[field][2] for field, value in fields.items()}
    active = sorted(
        (field for field in fields if fields[field] != _SAMPLERS[field][2]), key=places.__getitem__
    )
    if active != sorted(active, key=_ORDER.__getitem__) and fields.get("temperature", 1) > 0:
        raise given.refusal("sequence", sequence)
    return fields
