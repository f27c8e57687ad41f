"""The tokenizer, chat template and end tokens of a GGUF file."""

import warnings
from typing import Any

from tokenizers import AddedToken, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from kvpass.weights.checkpoints.checkpoint import blaming
from kvpass.weights.checkpoints.gguf_architectures import Architecture
from kvpass.weights.checkpoints.gguf_file import GgufFile

# A file names how its text is split before merging. transformers knows those with a pattern of their own.
_SPLIT_AS_GPT2 = {"default", "gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion"}
_SPLIT_AT_DIGITS = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"}
# These take a word whole if it is a token, and start with BOS even if the file does not say so.
_LIKE_LLAMA_3 = {"llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken"}
_NO_MARKERS = ("<unk>", "<s>", "<|endoftext|>")
# Many files mark only the end of a text. As in llama.cpp, these end a reply too.
_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
)


def tokenizer_of(file: GgufFile, architecture: Architecture) -> Any:
    path, splitting = file.parts[0].path, file.metadata.get("tokenizer.ggml.pre", "default")
    with blaming(f"The tokenizer in {path} cannot be read", "Choose another file of this model."):
        # Not from_pretrained, which would prefer a tokenizer.json that lies beside the file.
        tokenizer = PreTrainedTokenizerFast(gguf_file=path.name, name_or_path=str(path.parent))
        backend = tokenizer.backend_tokenizer
        if file.metadata.get("tokenizer.ggml.model") != "gpt2":
            if architecture.markers_take_spaces:
                markers = tokenizer.added_tokens_decoder.values()
                backend.add_tokens([_taking_spaces(t) for t in markers if t.content not in _NO_MARKERS])
            return tokenizer
        if splitting in _LIKE_LLAMA_3:
            backend.model.ignore_merges = True
            tokenizer.add_bos_token = file.metadata.get("tokenizer.ggml.add_bos_token", True)
        if splitting in _SPLIT_AT_DIGITS:
            digits = pre_tokenizers.Digits(individual_digits=True)
            backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
        elif splitting not in _SPLIT_AS_GPT2 and not isinstance(
            backend.pre_tokenizer, pre_tokenizers.Sequence
        ):
            warnings.warn(
                f"kvpass: {path} splits text as {splitting!r}, which is unknown here, so some texts get "
                "other tokens than the model was trained on. Use the tokenizer of the original model.",
                stacklevel=2,
            )
    return tokenizer


def _taking_spaces(token: AddedToken) -> AddedToken:
    return AddedToken(token.content, rstrip=True, normalized=False, special=token.special)


def generation_config_of(file: GgufFile, tokenizer: Any) -> GenerationConfig:
    ids = {
        name: file.metadata.get(f"tokenizer.ggml.{name}_token_id")
        for name in ("bos", "padding", "eos", "eot", "eom")
    }
    first, pad, *ends = ids.values()
    added = tokenizer.get_added_vocab()
    ends = [token for token in dict.fromkeys([*ends, *map(added.get, _ENDS)]) if token is not None]
    return GenerationConfig(bos_token_id=first, pad_token_id=pad, eos_token_id=ends or None)
