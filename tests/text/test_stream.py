import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvpass.text.stream import Detokenizer
from kvpass.text.syntax.reply_stream import ReplyStream

import tiny


def like_sentencepiece():
    """It drops a text's first space, and spells rare characters in bytes."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    made = Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=made)


BYTES = tiny.byte_tokenizer()
texts = st.text("ab é🙂\n", max_size=30)


def pieces_of(stream, tokens):
    pieces = []
    for token in tokens:
        pieces += stream.add(token)
        if stream.stop:
            break
    return [piece.text for piece in (*pieces, *stream.finish(is_whole=True))]


@pytest.mark.parametrize("tokenizer", [BYTES, like_sentencepiece()], ids=["bytes", "pieces"])
@given(texts, texts, st.lists(texts.filter(len).map(lambda text: text[:3]), max_size=3))
def test_a_stream_is_the_text_up_to_its_first_stop_in_whole_characters(tokenizer, before, text, stops):
    prompt, whole = (
        tokenizer.encode(part, add_special_tokens=False) for part in (f"b{before}", f"b{before}{text}")
    )
    if whole[: len(prompt)] == prompt:
        pieces = pieces_of(ReplyStream(Detokenizer(tokenizer), None, stops, prompt), whole[len(prompt) :])
        said = "".join(pieces)
        assert text.startswith(said)
        assert not any(stop in said for stop in stops)
        assert said == text or text[len(said) :].startswith(tuple(stops))


@given(st.lists(st.integers(0, tiny.BYTE_VOCABULARY - 1), max_size=40))
def test_any_tokens_give_what_the_tokenizer_makes_of_them_all(tokens):
    assert "".join(pieces_of(ReplyStream(Detokenizer(BYTES), None, ()), tokens)) == BYTES.decode(
        tokens, skip_special_tokens=True
    )


def test_a_special_token_may_be_a_stop():
    stream = ReplyStream(Detokenizer(BYTES), None, ["<|call|>"])
    assert "".join(pieces_of(stream, BYTES.encode("a<|start|>b<|call|>c"))) == "ab"
