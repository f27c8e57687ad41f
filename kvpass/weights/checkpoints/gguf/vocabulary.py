"""A GGUF file's tokens, their types, and those with a role."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from kvpass.weights.checkpoints.gguf.metadata import Section

_ROLE_KEY = re.compile(r"tokenizer\.ggml\.(\w+)_token_id")
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_ROLES = {"unknown": 0, "bos": 1, "eos": 2}
_MARKER = re.compile(r"▁?(<(?!0x).+>|\[.+\])")
# Many files name only the end of a text. As in llama.cpp, these end a reply too, whatever their type.
_EOS_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot|>",
    "<|return|>",
    "<|call|>",
    "<turn|>",
    "<end_of_utterance>",
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
)
# In some vocabularies these are ordinary text, such as an HTML tag.
_EOS_IF_CONTROL = ("</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]")


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    ids: dict[str, int]
    types: list[int]  # of gguf.TokenType
    roles: dict[str, int]  # such as "bos" and "padding"
    ends: list[int]

    def ordinary(self) -> dict[str, int]:
        """Without what the converter makes up for the embedding's spare rows."""
        return {
            token: index
            for index, token in enumerate(self.tokens)
            if self.types[index] == TokenType.NORMAL and not token.startswith(("[PAD", "[EMPTY_"))
        }


def vocabulary_of(metadata: Mapping[str, Any], rows: int) -> Vocabulary:
    """Raises ValueError for what is at odds with itself or with the embedding's `rows`."""
    given = Section(metadata, "tokenizer.ggml.")
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(given.take_list("tokens", str) or ())]
    if len(tokens) > rows:
        raise ValueError(f"tokenizer.ggml.tokens has {len(tokens):,} tokens, but the model has only {rows:,}")
    ids = {token: index for index, token in enumerate(tokens)}
    types = list(given.take_list("token_type", int, len(tokens)) or [TokenType.NORMAL] * len(tokens))
    roles = _roles(metadata, len(tokens) or rows)

    # A role may fall on an ordinary token, such as padding on "!". That one must remain text.
    markers = [index for index in roles.values() if tokens and _MARKER.fullmatch(tokens[index])]
    ends = [ids[token] for token in _EOS_TOKENS if token in ids]
    for index in (*markers, *ends):
        types[index] = TokenType.CONTROL
    ends += [
        ids[token] for token in _EOS_IF_CONTROL if token in ids and types[ids[token]] == TokenType.CONTROL
    ]
    if {"<|end|>", "<|return|>"} <= ids.keys():  # then it only parts the messages of one reply
        ends.remove(ids["<|end|>"])
    named = [roles[role] for role in _ENDING_ROLES if role in roles]
    named += [index for index in given.take_list("eos_token_ids", int) or () if 0 <= index < rows]
    # `generate` masks the padding in a prompt, and a tokenizer makes it special.
    if tokens and "padding" in roles and types[roles["padding"]] != TokenType.CONTROL:
        del roles["padding"]
        if "eos" in roles and types[roles["eos"]] == TokenType.CONTROL:
            roles["padding"] = roles["eos"]
    return Vocabulary(tokens, ids, types, roles, list(dict.fromkeys(named + ends)))


def _roles(metadata: Mapping[str, Any], count: int) -> dict[str, int]:
    given, keys = Section(metadata, "tokenizer.ggml."), map(_ROLE_KEY.fullmatch, metadata)
    roles = {key[1]: given.take(f"{key[1]}_token_id", int) for key in keys if key}
    for role in ("bos", "eos"):
        if not 0 <= roles.get(role, 0) < count:
            raise ValueError(f"{given.shown(f'{role}_token_id', roles[role])}, but it has {count:,} tokens")
    defaults = _SENTENCEPIECE_ROLES if metadata.get("tokenizer.ggml.model") == "llama" else {}
    # Some converters write -1 for none.
    return {role: index for role, index in (defaults | roles).items() if 0 <= index < count}
