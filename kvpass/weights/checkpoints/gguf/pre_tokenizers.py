"""How each value of `tokenizer.ggml.pre` splits a text into words, before their bytes are merged.

Each name means what it does in llama.cpp. Where its regex engine only comes near a pattern, as with upper and
lower case, the pattern here is the original.
"""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    ignore_merges: bool = False  # a word that is a token is not built by merges
    add_bos: bool = False  # where the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _UP_TO_THREE_DIGITS, _THREE_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}", "[0-9]{3}"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# Letters that have a case, as DeepSeek's first tokenizer lists them.
_CASED = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b"
    "\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59"
    "\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3"
    "\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124"
    "\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _by_letters(
    digits: str, letters: str = r"\p{L}+", signs: str = rf"{_SIGNS}[\r\n]*", spaces: str = _SPACES
) -> str:
    """GPT-4's pattern, and its variants."""
    return "|".join((_CONTRACTION, _LEAD + letters, digits, signs, spaces))


def _by_case(digits: str, tail: str = f"{_CONTRACTION}?", but: str = "", after_signs: str = r"\r\n/") -> str:
    """GPT-4o's pattern, and its variants."""
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{tail}|{_LEAD}{upper}+{lower}*{tail}"
    return "|".join((words, digits, f"{_SIGNS}[{after_signs}]*", _SPACES))


GPT_2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_GPT_4, _GPT_4O, _QWEN_2 = (
    _by_letters(_UP_TO_THREE_DIGITS),
    _by_case(_UP_TO_THREE_DIGITS),
    _by_letters(_DIGIT),
)
_QWEN_3_5 = _by_letters(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_DEEPSEEK_3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)
_DIGITS_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_SPACES_IN_POWERS_OF_TWO = "|".join(
    (r"\s*[\r\n]+", *(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s")
)
_DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_KIMI = r"\p{Han}+|" + _by_case(_UP_TO_THREE_DIGITS, but=r"&&[^\p{Han}]", after_signs=r"\r\n")
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
    f"\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_EXAONE_MOE = (
    rf"{_CONTRACTION}|{_LEAD}(?:\p{{L}}\p{{M}}*(?: \p{{L}}\p{{M}}*)*)+|{_DIGIT}|{_SIGNS}[\r\n/]?|"
    r"\s*[\r\n]|\s+(?!\S)|\s+"
)

_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": PreTokenizer(
        (GPT_2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, GPT_2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        (_GPT_4,), True, True
    ),
    "glm4 glm5": PreTokenizer((_GPT_4,), ignore_merges=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_GPT_4,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 hunyuan solar-open grok-2": PreTokenizer(
        (_QWEN_2,)
    ),
    "bailingmoe bailingmoe2 llada-moe domyn-edge": PreTokenizer((_QWEN_2,)),
    "laguna": PreTokenizer((r"\n+", _QWEN_2)),
    "ufakzeka": PreTokenizer((_QWEN_2.removeprefix(f"{_CONTRACTION}|"),)),
    "jais-2": PreTokenizer((_by_letters(_UP_TO_THREE_DIGITS, spaces=_SPACES_IN_POWERS_OF_TWO),)),
    "k2-horizon": PreTokenizer((_by_letters(_UP_TO_THREE_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]+"),)),
    "qwen35": PreTokenizer((_QWEN_3_5,)),
    "seed-coder": PreTokenizer((_by_letters(_DIGIT, signs=_SIGNS),)),
    "minicpm5": PreTokenizer((_UP_TO_THREE_DIGITS, _by_letters(_DIGITS)), ignore_merges=True),
    "exaone-moe": PreTokenizer((_EXAONE_MOE,)),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": PreTokenizer((_GPT_4O,)),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT, tail=""),), True, True),
    "tekken-num3": PreTokenizer((_by_case(_DIGITS_FROM_THE_RIGHT, tail=""),), True, True),
    "inkling2": PreTokenizer((_GPT_4O,), ignore_merges=True),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "tiny_aya cohere2moe": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT_4O)),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _by_case(_DIGIT)), ignore_merges=True),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(
        (_UP_TO_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_3)
    ),
    "deepseek-llm": PreTokenizer((r"[\r\n]", rf"\s?[{_CASED}]+", _DEEPSEEK_SIGNS, r"\s+$", _ASIAN, _DIGITS)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT_2, _THREE_DIGITS)),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT_2, _DIGITS, _THREE_DIGITS)),
}
PRE_TOKENIZERS = {name: pre for names, pre in _BY_NAMES.items() for name in names.split()}

# Files from before there was such a key. Merges are learnt under one pattern, so they tell which.
NAMES_BY_DIGEST = {
    "04e3597d7996f292": "gpt-2",
    "0a1f07b1d32153dc": "mpt",  # GPT-NeoX's
    "0cd100e0ab7dbd83": "llama-bpe",
    "bbeef245f0b03a96": "qwen2",
    "8715d8d6d92d1b0c": "starcoder",
    "da302fc35c8c3284": "refact",
    "3c86e94c54c92cfe": "deepseek-coder",
    "cb5bed793622288a": "deepseek-llm",
    "26a620e10c7991c8": "falcon",
}


def digest_of(merges: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(merges).encode()).hexdigest()[:16]
