"""The tokenizer and the chat templates of a GGUF file."""

import math
import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from kvpass.weights.checkpoints.gguf.architectures import Architecture
from kvpass.weights.checkpoints.gguf.merges import Merge, merges_of
from kvpass.weights.checkpoints.gguf.metadata import Section
from kvpass.weights.checkpoints.gguf.pre_tokenizers import GPT_2, NAMES_BY_DIGEST, PRE_TOKENIZERS, digest_of
from kvpass.weights.checkpoints.gguf.vocabulary import Vocabulary

_SPACE = "▁"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_NOT_BYTE_LEVEL = ("gemma4", "sarvam-moe", "domyn-small")  # values of `pre`
_NO_MARKERS = ("<unk>", "<s>", "<|endoftext|>")
_READ_ELSEWHERE = ("tokens", "token_type", "*_token_id", "eos_token_ids", "suppress_tokens")
_HARMLESS = ("add_sep_token", "token_type_count", "clean_spaces")  # for pairs of texts, and for showing one
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_padding_token": (False,),
    "add_unknown_token": (False,),
    "remove_extra_whitespaces": (False,),
    "normalizer.lowercase": (False,),
    "normalizer.strip_accents": (False,),
    "metaspace.prepend_scheme": ("never",),
}


def tokenizer_of(
    metadata: Mapping[str, Any], vocabulary: Vocabulary, architecture: Architecture
) -> PreTrainedTokenizerBase:
    """Raises ValueError for whatever it cannot follow exactly, and for any key that it does not know."""
    given = Section(metadata, "tokenizer.ggml.")
    kind, pre = given.take("model", str), given.take("pre", str)
    if kind not in ("gpt2", "llama", "gemma4"):
        raise given.refusal("model", kind)
    if not vocabulary.tokens:
        raise given.refusal("tokens", None)
    if len(vocabulary.ids) < len(vocabulary.tokens):
        twice = next(token for at, token in enumerate(vocabulary.tokens) if vocabulary.ids[token] != at)
        raise ValueError(f"tokenizer.ggml.tokens has {twice[:60]!r} twice")

    # Filled in afterwards, as transformers copies what it is given, through JSON.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE()))
    backend = tokenizer.backend_tokenizer
    if given.take("normalizer.nfc", bool):
        backend.normalizer = normalizers.NFC()
    if kind == "gpt2" and pre not in _NOT_BYTE_LEVEL:
        add_bos = _set_byte_level(backend, given, vocabulary, pre)
    else:
        _set_sentencepiece(backend, given, vocabulary, has_scores=kind == "llama")
        add_bos = kind != "gpt2"

    adds = {
        "bos": given.take("add_bos_token", bool, add_bos and "bos" in vocabulary.roles),
        "eos": given.take("add_eos_token", bool, False),
    }
    # A file does not say this of its tokens. llama.cpp goes by the model's name.
    is_named = re.search("phi-?3", str(metadata.get("general.name")).lower())
    rstrip_special = kind == "llama" and bool(architecture.rstrip_special_tokens or is_named)
    _set_special_tokens(tokenizer, vocabulary, [role for role in adds if adds[role]], rstrip_special)
    tokenizer.chat_template = _chat_template(metadata, tokenizer.bos_token if adds["bos"] else None)

    given.ignore(*_READ_ELSEWHERE, *_HARMLESS)
    given.expect(_NEUTRAL)
    given.refuse_rest()
    return tokenizer


def _set_byte_level(backend: Tokenizer, given: Section, vocabulary: Vocabulary, name: str | None) -> bool:
    """Returns whether such a text starts with BOS, where the file does not say."""
    listed = given.take_list("merges", str) or []
    merges = _pairs(listed, vocabulary)
    if not merges and any(len(token) > 1 for token in vocabulary.ordinary()):
        raise given.refusal("merges", None)
    # Without merges, no pattern matters.
    known = name or (NAMES_BY_DIGEST.get(digest_of(listed), "") if merges else "default")
    if (pre := PRE_TOKENIZERS.get(known)) is None:
        raise given.refusal("pre", name)
    # llama.cpp never adds this space. transformers does, but only with GPT-2's pattern alone.
    if given.take("add_space_prefix", bool) and pre.patterns == (GPT_2,):
        raise given.refusal("add_space_prefix", True)
    given.ignore("scores")

    backend.model = BPE(vocabulary.ids, merges, ignore_merges=pre.ignore_merges)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    # An added token is plain text, but the decoder would take one such as "ö" for the byte that is spelt so.
    alphabet = set(as_bytes.alphabet())
    respellings = [
        decoders.Replace(Regex(rf"\A{re.escape(token)}\z"), as_bytes.pre_tokenize_str(token)[0][0])
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
        if kind in (*_SPECIAL, TokenType.USER_DEFINED) and not token.isascii() and alphabet.issuperset(token)
    ]
    backend.decoder = (
        decoders.Sequence([*respellings, decoders.ByteLevel()]) if respellings else decoders.ByteLevel()
    )
    return pre.add_bos


def _set_sentencepiece(backend: Tokenizer, given: Section, vocabulary: Vocabulary, has_scores: bool) -> None:
    merges = _pairs(given.take_list("merges", str) or [], vocabulary)
    scores = given.take_list("scores", float, len(vocabulary.tokens)) or [0.0] * len(vocabulary.tokens)
    if not math.isfinite(sum(scores)):
        raise given.refusal("scores", scores)
    if not has_scores and not merges:
        raise given.refusal("merges", None)
    if has_scores and not (merges and len(set(scores)) == 1):
        each = zip(vocabulary.tokens, scores, vocabulary.types, strict=True)
        merges = merges_of(
            {token: score for token, score, kind in each if _is_merged(token, kind)}, vocabulary.ids
        )
    unknown = vocabulary.tokens[vocabulary.roles["unknown"]] if "unknown" in vocabulary.roles else None
    backend.model = BPE(vocabulary.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)

    scheme = given.take("metaspace.prepend_scheme", str)
    if scheme not in (None, "never", "first", "always"):
        raise given.refusal("metaspace.prepend_scheme", scheme)
    has_prefix = given.take("add_space_prefix", bool, has_scores or bool(scheme)) and scheme != "never"
    steps = [] if backend.normalizer is None else [backend.normalizer]
    if has_prefix and scheme:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    elif has_prefix:  # before each stretch of text between added tokens, even one that starts with a space
        steps.append(normalizers.Prepend(_SPACE))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    strip = [decoders.Strip(" ", left=1)] if has_prefix else []
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )


def _is_merged(token: str, kind: int) -> bool:
    """No merge makes a control token, so that text which spells one can remain text.

    A user-defined token is found before any merge, unless it is spelt with the sign for a space.
    """
    return kind == TokenType.NORMAL or (kind == TokenType.USER_DEFINED and _SPACE in token)


def _pairs(listed: list[str], vocabulary: Vocabulary) -> list[Merge]:
    """Of two that are the same, the first counts."""
    merges = []
    for merge in dict.fromkeys(listed):
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut < 0 or (made := vocabulary.ids.get(left + right)) is None:
            raise ValueError(f"tokenizer.ggml.merges has {merge[:60]!r}, which is no pair that makes a token")
        if vocabulary.types[made] not in _SPECIAL:
            merges.append((left, right))
    return merges


def _set_special_tokens(
    tokenizer: PreTrainedTokenizerFast, vocabulary: Vocabulary, added_roles: list[str], rstrip_special: bool
) -> None:
    tokens, roles = vocabulary.tokens, vocabulary.roles
    for role in added_roles:
        if role not in roles:
            raise ValueError(f"tokenizer.ggml.add_{role}_token is true, but it has no {role}_token_id")
    whole = (*_SPECIAL, TokenType.USER_DEFINED)
    is_special = {at: kind in _SPECIAL for at, kind in enumerate(vocabulary.types) if kind in whole}
    is_special |= {roles[role]: True for role in added_roles}
    added = []
    for at, special in is_special.items():
        rstrip = rstrip_special and tokens[at] not in _NO_MARKERS
        added.append(AddedToken(tokens[at], special=special, normalized=False, rstrip=rstrip))
    tokenizer.backend_tokenizer.add_tokens(added)
    for name, role in _ROLES.items():
        if roles.get(role) in is_special:
            setattr(tokenizer, name, tokens[roles[role]])
    for role in added_roles:
        setattr(tokenizer, f"add_{role}_token", True)


def _chat_template(metadata: Mapping[str, Any], bos: str | None) -> Any:
    given = Section(metadata, "tokenizer.")
    templates = given.take_rest("chat_template.", str)
    if default := given.take("chat_template", str):
        templates["default"] = default
    # llama.cpp adds BOS to a chat too, so some files' producers take it out of the template.
    for name, template in templates.items():
        if bos and bos not in template and "bos_token" not in template:
            templates[name] = "{{ bos_token }}" + template
    return templates.get("default") if templates.keys() <= {"default"} else templates
