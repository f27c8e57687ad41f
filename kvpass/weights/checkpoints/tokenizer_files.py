"""A tokenizer as `save_pretrained` writes it: beside the weights, or wherever the user says."""

import logging
import os
from typing import Any

import transformers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from kvpass.errors import NO_PROCESSOR, KVPassError
from kvpass.weights.checkpoints.checkpoint import Checkpoint, wrap_errors
from kvpass.weights.checkpoints.mapped_file import check_is_real_file
from kvpass.weights.checkpoints.source import Source, locate

_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json"
_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
_log = logging.getLogger(__name__)


def tokenizer_in(source: Source, config: PreTrainedConfig | None = None) -> Any:
    remedy = (
        "Put the tokenizer's files there, as tokenizer.save_pretrained writes them, "
        "or pass a hub id or folder that has them as tokenizer=."
    )
    # Without any, transformers would make up a tokenizer that has no tokens.
    if (first := next(filter(None, map(source.find, _FILES)), None)) is None:
        raise KVPassError(f"{source.name} has no tokenizer.json. {remedy}")
    check_is_real_file(first)
    with wrap_errors(f"The tokenizer of {source.name} cannot be read", remedy):
        return AutoTokenizer.from_pretrained(source.name, config=config, **source.for_transformers)


def processor_in(source: Source, tokenizer: PreTrainedTokenizerBase) -> Any:
    """None if there is none, or if it needs a package that is missing. The model then still takes text."""
    if not source.has_any(*_PROCESSOR_FILES):
        return None
    with wrap_errors(
        f"The processor of {source.name} cannot be read", "Mend its files, or download them again."
    ):
        try:
            processor = transformers.AutoProcessor.from_pretrained(source.name, **source.for_transformers)
        except ImportError as error:
            cause = " ".join(str(error).split()).partition(". ")[0]
            _log.warning("kvpass: %s takes no images here, and has only a tokenizer: %s.", source.name, cause)
            setattr(tokenizer, NO_PROCESSOR, cause)
            return None
    if not hasattr(processor, "image_processor"):
        return None
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    # The processor may have added its image tokens to its own.
    if len(tokenizer) >= len(processor.tokenizer):
        processor.tokenizer = tokenizer
    processor.tokenizer.chat_template = tokenizer.chat_template
    return processor


def given_tokenizer(given: Any, checkpoint: Checkpoint, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """What `tokenizer=` names, if it is one for this checkpoint."""
    if isinstance(tokenizer := getattr(given, "tokenizer", given), PreTrainedTokenizerBase):
        name = tokenizer.name_or_path or "that was given"
    else:
        is_name = isinstance(given, str | os.PathLike) and str(given).strip()
        if not is_name or (source := locate(given, None, None, trust_remote_code)).gguf_file:
            raise KVPassError(
                f"tokenizer={str(given)[:200]!r} is not supported. "
                "Give a hub id, a folder or a transformers tokenizer."
            )
        name, tokenizer = source.name, tokenizer_in(source)

    problem, remedy = f"The tokenizer {name} is not that of {checkpoint.name}", "Give the original model's."
    ids, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    renamed = set(added.values())
    for token, index in checkpoint.known_tokens().items():
        if ids.get(token) != index and index not in renamed:
            raise KVPassError(f"{problem}: its token {index} is not {token[:60]!r}. {remedy}")
    # Some originals add a token, such as one for images, that their text model has no row for.
    needed = 1 + max((index for token, index in ids.items() if token not in added), default=0)
    if needed > (rows := checkpoint.skeleton.config.get_text_config().vocab_size):
        raise KVPassError(f"{problem}: it has {needed:,} tokens, but the model only {rows:,}. {remedy}")
    return tokenizer
