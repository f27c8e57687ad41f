"""A GGUF file's tokens are those of the model's own tokenizer, or the file is refused."""

import os
import random
import shutil
import subprocess

import pytest
from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer

import kvpass
from kvpass.loading import checkpoint_at
from kvpass.weights.checkpoints.gguf.architectures import ARCHITECTURES
from kvpass.weights.checkpoints.gguf.pre_tokenizers import NAMES_BY_DIGEST, PRE_TOKENIZERS, digest_of
from kvpass.weights.checkpoints.gguf.tokenizer import tokenizer_of
from kvpass.weights.checkpoints.gguf.vocabulary import vocabulary_of

from tiny_gguf import TEMPLATE, TOKENS, llama, write

QUANTISER = shutil.which(os.environ.get("LLAMA_QUANTIZE", "llama-quantize"))
TOKENIZER = QUANTISER and shutil.which("llama-tokenize", path=os.path.dirname(QUANTISER))  # noqa: PTH120
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = ["▁a", "ab", "▁ab", "<s", "▁", *"abs<>"]
CHAT = [{"role": "user", "content": "ab"}]


def prefixed(keys):
    return {key if "tokenizer." in key else f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def sentencepiece(pieces=PIECES, scores=None, control=(), own=(), **keys):
    kinds = [(TokenType.UNKNOWN, ["<unk>"]), (TokenType.CONTROL, ["<s>", "</s>", *control])]
    kinds += [(TokenType.USER_DEFINED, own), (TokenType.BYTE, BYTES), (TokenType.NORMAL, pieces)]
    tokens = [token for _, group in kinds for token in group]
    scores = scores or [-float(place) for place in range(len(pieces))]
    return prefixed(
        {
            "model": "llama",
            "tokens": tokens,
            "token_type": [int(kind) for kind, group in kinds for _ in group],
            "scores": [0.0] * (len(tokens) - len(pieces)) + scores,
            "merges": None,
            "eos_token_id": None,
        }
        | keys
    )


def byte_level(merges=("a b",), control=("<s>", "</s>"), own=(), **keys):
    words = [*sorted({*ByteLevel.alphabet()} - {*own}), *(merge.replace(" ", "") for merge in merges)]
    return prefixed(
        {
            "model": "gpt2",
            "pre": "gpt-2",
            "tokens": [*control, *own, *words],
            "token_type": [3] * len(control) + [4] * len(own) + [1] * len(words),
            "merges": list(merges),
            "bos_token_id": 0,
            "eos_token_id": 1,
        }
        | keys
    )


def built(metadata, architecture="llama"):
    metadata = {key: value for key, value in metadata.items() if value is not None}
    return tokenizer_of(metadata, vocabulary_of(metadata, 10**6), ARCHITECTURES[architecture])


def file_with(folder, metadata):
    model = llama(num_hidden_layers=1, vocab_size=len(metadata.get("tokenizer.ggml.tokens") or TOKENS))
    return write(folder / "a.gguf", model, metadata=metadata)


@pytest.mark.parametrize(
    ("keys", "text", "tokens"),
    [
        ({}, "ab", "▁ab"),
        ({}, " ab", "▁ ▁ab"),
        ({}, "", ""),
        ({}, "ab</s>ab", "▁ab </s> ▁ab"),
        ({}, "é\n", "▁ <0xC3> <0xA9> <0x0A>"),
        ({"add_space_prefix": False}, "ab ab</s>ab", "ab ▁ab </s> ab"),
        ({"add_space_prefix": False}, " ab", "▁ab"),
        ({"metaspace.prepend_scheme": "first"}, "ab</s>ab", "▁ab </s> ab"),
        ({"metaspace.prepend_scheme": "never"}, "ab", "ab"),
        ({"normalizer.nfc": True}, "e\u0301", "▁ <0xC3> <0xA9>"),
        ({"own": ["bb"], "add_space_prefix": False}, "abb", "a bb"),
        ({"model": "gemma4", "merges": ["a b", "▁ a"]}, " ab", "▁ ab"),
    ],
)
def test_a_sentencepiece_vocabulary_has_the_space_prefix_that_the_file_names(keys, text, tokens):
    assert built(sentencepiece(**keys)).tokenize(text) == tokens.split()


@pytest.mark.parametrize("has_prefix", [True, False])
def test_decoding_gives_the_text_back_with_its_spaces(has_prefix):
    tokenizer = built(sentencepiece(add_space_prefix=has_prefix))
    for text in ("", "ab", " ab", "  a  b ", "a , é 🚀\n"):
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def by_sentencepiece(text, scores):
    """Joins the neighbours that make the best token, and of equals the leftmost, for as long as any do."""
    parts = list(text)
    while joins := [at for at in range(len(parts) - 1) if parts[at] + parts[at + 1] in scores]:
        at = max(joins, key=lambda at: scores[parts[at] + parts[at + 1]])
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


@pytest.mark.parametrize("levels", [1, 4, 10**6])
def test_random_scores_give_sentencepieces_tokens_or_are_refused_for_their_ties(levels):
    generator, followed = random.Random(levels), 0
    for _ in range(40):
        pieces = list("▁abcd")
        for _ in range(generator.choice([3, 6, 20])):
            pieces = list(dict.fromkeys([*pieces, generator.choice(pieces) + generator.choice(pieces)]))
        scores = {piece: -float(generator.randrange(levels)) for piece in pieces}
        try:
            tokenizer = built(sentencepiece(pieces, list(scores.values()), add_space_prefix=False))
        except ValueError as error:
            assert "ties" in str(error) and len(set(scores.values())) < len(scores)
            continue
        followed += 1
        for text in ("".join(generator.choices(pieces, k=5)) for _ in range(25)):
            assert tokenizer.tokenize(text) == by_sentencepiece(text, scores)
    assert followed >= 15


def test_runs_of_spaces_with_one_score_grow_from_the_left():
    pieces = ["▁a", "a", "▁", *("▁" * length for length in (2, 4, 8, 5, 3, 6, 7))]
    scores = dict(zip(pieces, [-1.0, -2.0, -3.0] + [-1e9] * 7, strict=True))
    tokenizer = built(sentencepiece(pieces, list(scores.values())))
    for count in range(20):
        assert tokenizer.tokenize(" " * count + "a") == by_sentencepiece("▁" * (count + 1) + "a", scores)


SAMPLE = "I'LL  payNow 12345,\n你好a/\n"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|LL| | payNow| 12345|,|\n|你好a|/|\n"),
        ("smollm", "I|'|LL| | payNow| |1|2|3|4|5|,|\n|你好a|/|\n"),
        ("llama-bpe", "I|'LL| | payNow| |123|45|,\n|你好a|/\n"),
        ("qwen2", "I|'LL| | payNow| |1|2|3|4|5|,\n|你好a|/\n"),
        ("seed-coder", "I|'LL| | payNow| |1|2|3|4|5|,|\n|你好a|/|\n"),
        ("gpt-4o", "I'LL| | pay|Now| |123|45|,\n|你好a|/\n"),
        ("tekken", "I|'LL| | pay|Now| |1|2|3|4|5|,\n|你好a|/\n"),
        ("tekken-num3", "I|'LL| | pay|Now| |12|345|,\n|你好a|/\n"),
        ("laguna", "I|'LL| | payNow| |1|2|3|4|5|,|\n|你好a|/|\n"),
        ("kimi-k2", "I'LL| | pay|Now| |123|45|,\n|你好|a|/\n"),
        ("tiny_aya", "I'LL| | pay|Now| |12|345|,\n|你好a|/\n"),
        ("deepseek-v3", "I|'LL| | payNow| |123|45|,\n|你好|a|/\n"),
        ("deepseek-llm", "I|'|LL| | payNow| |12345|,|\n|你好|a|/|\n"),
        ("deepseek-coder", "I|'|LL| | payNow| |1|2|3|4|5|,|\n|你好|a|/|\n"),
        ("falcon", "I|'|LL| | payNow| |123|45|,|\n|你好a|/|\n"),
    ],
)
def test_a_text_is_split_as_the_file_says(name, words):
    spans = built(byte_level(pre=name)).backend_tokenizer.pre_tokenizer.pre_tokenize_str(SAMPLE)
    assert [SAMPLE[start:end] for _, (start, end) in spans] == words.split("|")


def test_a_file_that_names_no_pattern_is_known_by_its_merges(monkeypatch):
    assert set(NAMES_BY_DIGEST.values()) <= PRE_TOKENIZERS.keys()
    assert digest_of(["a b", "1 2"]) == "18ec084b61266a6f"
    for name, tokens in [("gpt-2", ["12"]), ("qwen2", ["1", "2"])]:
        monkeypatch.setitem(NAMES_BY_DIGEST, digest_of(["a b", "1 2"]), name)
        assert built(byte_level(["a b", "1 2"], pre=None)).tokenize("12") == tokens


def test_no_splitting_loses_any_text():
    text = SAMPLE + "\r\n\t e\u0301 नमस्ते \uff0c٣ 😶‍🌫️ ~$_ <s> a . b  "
    for name in PRE_TOKENIZERS:
        tokenizer = built(byte_level(pre=name))
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text, name


def test_llama_3_takes_a_word_whole_that_no_merge_makes():
    metadata = byte_level(["a b", "b a"]) | prefixed({"merges": ["a b"]})
    assert built(metadata).tokenize("ba") == ["b", "a"]
    assert built(metadata | prefixed({"pre": "llama-bpe"})).tokenize("ba") == ["ba"]


@pytest.mark.skipif(not TOKENIZER, reason="it needs llama.cpp's llama-tokenize beside llama-quantize")
@pytest.mark.parametrize("name", ["llama", "default", "falcon", "deepseek-llm", "llama-bpe", "qwen35"])
def test_a_random_text_gets_the_ids_that_llama_cpp_gives_it(tmp_path, name):
    bits = [*"ab '1.,$\n\t", "  ", "'s", "1234", "Ab", "你好", "é", "🚀", "</s>", "<|own|>"]
    text = "".join(random.Random(0).choices(bits, k=1500))
    spelt = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]
    # With a merge for any two bytes, a cut in the wrong place shows.
    merges = list(dict.fromkeys(f"{spelt[at]} {spelt[at + 1]}" for at in range(len(spelt) - 1)))
    own = ["<|own|>"]
    path = file_with(
        tmp_path, sentencepiece(own=own) if name == "llama" else byte_level(merges, own=own, pre=name)
    )
    (tmp_path / "text").write_bytes(text.encode())
    command = [TOKENIZER, "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable"]
    theirs = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert str(checkpoint_at(path).read_tokenizer().encode(text)) == theirs.strip()


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
def test_every_added_token_is_whole_and_none_is_invented_even_after_saving(tmp_path, vocabulary):
    control, own = ["<\uff5cbegin\uff5c>", "[INST]", "<|a b|>"], ["<think>", "ö", "   "]
    metadata = vocabulary(control=control, own=own, add_space_prefix=False, add_bos_token=True)
    tokens, (model, original) = metadata["tokenizer.ggml.tokens"], kvpass.load(file_with(tmp_path, metadata))
    original.save_pretrained(tmp_path / "saved")
    for tokenizer in (original, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert tokenizer.get_vocab() == {token: index for index, token in enumerate(tokens)}
        assert len(tokenizer) == model.config.vocab_size
        for token in (*control, *own):
            ids = tokenizer.encode(f"a{token}b")
            assert ids == [tokenizer.bos_token_id, *map(tokens.index, ("a", token, "b"))]
            assert tokenizer.decode(ids[1:]) == f"a{token}b"
            assert tokenizer.decode(ids, skip_special_tokens=True) == (
                "ab" if token in control else f"a{token}b"
            )


@pytest.mark.parametrize(
    "metadata", [sentencepiece(), sentencepiece(model="gemma4", merges=["< s", "<s >"]), byte_level(["< s"])]
)
def test_text_that_spells_a_control_token_can_remain_text(metadata):
    tokenizer = built(metadata)
    ids = tokenizer.encode("<s>", add_special_tokens=False, split_special_tokens=True)
    assert tokenizer.bos_token_id not in ids and tokenizer.decode(ids, skip_special_tokens=True) == "<s>"


@pytest.mark.parametrize(
    ("metadata", "tokens"),
    [
        (sentencepiece(), "<s> ▁ab"),
        (sentencepiece(add_bos_token=False, add_eos_token=True), "▁ab </s>"),
        (byte_level(), "ab"),
        (byte_level(add_bos_token=True, add_eos_token=True), "<s> ab </s>"),
        (byte_level(pre="llama-bpe"), "<s> ab"),
        (byte_level(pre="tekken", add_bos_token=False), "ab"),
    ],
)
def test_bos_and_eos_are_added_as_the_file_says(metadata, tokens):
    tokenizer = built(metadata)
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("ab")) == tokens.split()


@pytest.mark.parametrize("start", ["{{ bos_token }}", "<s>", ""])
def test_a_chat_starts_with_one_bos(start):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    tokenizer = built(byte_level(add_bos_token=True) | template)
    ids = tokenizer.apply_chat_template(CHAT, return_dict=False)
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "ab"]


def test_a_template_for_tools_is_used_with_tools():
    tokenizer = built(
        byte_level() | {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}
    )
    assert [tokenizer.apply_chat_template(CHAT, tools, tokenize=False) for tools in (None, [{}])] == [
        "a",
        "b",
    ]


def test_phi_3s_markers_take_the_spaces_after_them():
    metadata = sentencepiece(control=["<|user|>"])
    for tokenizer in (built(metadata, "phi3"), built(metadata | {"general.name": "Phi-3 mini"})):
        ids = tokenizer.encode("<s> ab<|user|>\n ab", add_special_tokens=False)
        assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "▁", "▁ab", "<|user|>", "▁ab"]
    assert "<0x0A>" in built(metadata).tokenize("<|user|>\n ab")


def test_padding_on_an_ordinary_token_leaves_it_text(tmp_path):
    metadata = byte_level(["! !"], padding_token_id=2, unknown_token_id=2**32 - 1)
    model, tokenizer = kvpass.load(file_with(tmp_path, metadata))
    assert tokenizer.tokenize("!!!") == ["!!", "!"] and tokenizer.decode([2], skip_special_tokens=True) == "!"
    assert tokenizer.pad_token_id == model.generation_config.pad_token_id == 1


@pytest.mark.parametrize("none", [-1, 2**32 - 1])
def test_padding_outside_the_vocabulary_is_none(tmp_path, none):
    model, tokenizer = kvpass.load(file_with(tmp_path, byte_level(padding_token_id=none)))
    assert model.config.pad_token_id is model.generation_config.pad_token_id is tokenizer.pad_token is None


def test_an_end_of_turn_is_a_control_token_whatever_its_type_but_a_tag_is_not():
    metadata = byte_level(control=["<s>", "<end>"], own=["<end_of_turn>", "</s>"])
    assert vocabulary_of(metadata, 10**6).ends == [1, 2]
    assert built(metadata).decode([2, 3], skip_special_tokens=True) == "</s>"


@pytest.mark.parametrize(
    ("metadata", "complaint"),
    [
        (byte_level(pre="novel-9"), r"tokenizer\.ggml\.pre is 'novel-9'"),
        (byte_level(pre=None), r"tokenizer\.ggml\.pre is missing"),
        (byte_level(model="t5"), r"tokenizer\.ggml\.model is 't5'"),
        (byte_level(add_space_prefix=True), "add_space_prefix is True"),
        (byte_level(novelty=3), r"tokenizer\.ggml\.novelty is 3"),
        (byte_level(add_bos_token=True, bos_token_id=None), "no bos_token_id"),
        (byte_level(add_bos_token="yes"), "add_bos_token is 'yes', not true or false"),
        (byte_level(control=["<s>", "<s>"]), "'<s>' twice"),
        (byte_level(["ab"]), "'ab', which is no pair"),
        (byte_level() | prefixed({"merges": None}), "merges is missing"),
        (byte_level() | prefixed({"merges": ["b a"]}), "'b a', which is no pair"),
        (sentencepiece(remove_extra_whitespaces=True), "remove_extra_whitespaces is True"),
        (sentencepiece(["a", "b", "ab", "ba"], [-1000.0] * 4), "scores has ties"),
        (sentencepiece(["a", "ab"]), "'ab', but not 'b'"),
        (sentencepiece(["a", "a" * 2000]), "2,000 characters, and the limit is 1,024"),
    ],
)
def test_a_tokenizer_that_cannot_be_followed_is_refused_by_name(tmp_path, metadata, complaint):
    with pytest.raises(kvpass.KVPassError, match=rf"a\.gguf.*{complaint}.*tokenizer="):
        kvpass.load(file_with(tmp_path, metadata))


def test_the_original_tokenizer_can_be_brought(tmp_path):
    original = built(byte_level(["1 2"], pre="qwen2") | {"tokenizer.chat_template": TEMPLATE})
    original.save_pretrained(tmp_path / "original")
    path = file_with(tmp_path, byte_level(["1 2"], pre="novel-9"))
    assert kvpass.load(path, tokenizer=original)[1] is original
    model, tokenizer = kvpass.load(path, tokenizer=tmp_path / "original", weights="int8")
    assert tokenizer.tokenize("12") == ["1", "2"] and tokenizer.chat_template == TEMPLATE
    assert model.generation_config.eos_token_id == [1]
    assert kvpass.verify(model, tokenizer, "Hello", max_new_tokens=2)


def test_a_tokenizer_that_is_not_the_models_is_refused(tmp_path):
    path = file_with(tmp_path, byte_level(pre="novel-9"))
    for given, complaint in [
        (built(byte_level(["b a"])), "its token 258 is not 'ab'"),
        (built(byte_level(["a b", "b a"])), "has 260 tokens, but the model only 259"),
        (tmp_path, r"no tokenizer\.json"),
        (path, "Give a hub id, a folder or"),
        (3, "Give a hub id, a folder or"),
    ]:
        with pytest.raises(kvpass.KVPassError, match=complaint):
            kvpass.load(path, tokenizer=given)


def test_safetensors_without_a_tokenizer_can_be_given_one(tmp_path):
    llama(num_hidden_layers=1).save_pretrained(tmp_path / "model")
    built(byte_level()).save_pretrained(tmp_path / "tokenizer")
    assert kvpass.load(tmp_path / "model", tokenizer=str(tmp_path / "tokenizer"))[1].tokenize("ab") == ["ab"]
