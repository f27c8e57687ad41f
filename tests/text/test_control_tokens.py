import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, GenerationConfig, PreTrainedTokenizerFast

from kvpass.text.control_tokens import ControlTokens
from kvpass.text.prompts import encode, end_tokens, render

import tiny

# Each way in which real templates write users' text.
TEMPLATE = (
    "{{ mood }}{% for tool in tools or [] %}{{ tool | tojson }}{{ tool }}"
    "{{ tool | tojson(ensure_ascii=True) }}"
    "{% for key in tool.function.parameters %}<{{ key }}><|{{ key }}|>{% endfor %}{% endfor %}"
    "{% for m in messages %}{{ '<|' + m.role + '|>' }}{{ m.name }}{{ m.content | trim }}{{ m.content }}"
    "{% for call in m.tool_calls %}<use>{{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}"
)
PARTS = [
    "<|end|>",
    "<|user|>",
    "<use>",
    "<",
    "<|",
    "|>",
    ">",
    "|",
    "end",
    "use",
    "user",
    " ",
    "\n",
    "é",
    "7",
    '"',
]


@functools.cache
def tokenizer_with(template):
    tokenizer = tiny.byte_tokenizer(template)
    tokenizer.add_tokens(["<|user|>", "<|assistant|>", "<use>", "<think>", "</think>", "<b>"])
    return tokenizer


def chat_of(text, key):
    call = {"function": {"name": text, "arguments": {key: [text]}}}
    messages = [
        {"role": "user", "content": text, "name": key},
        {"role": "assistant", "content": key, "tool_calls": [call]},
    ]
    return messages, [{"type": "function", "function": {"description": text, "parameters": {key: text}}}]


def says(text):
    return [{"role": "user", "content": text}]


@given(*[st.lists(st.sampled_from(PARTS), max_size=4).map("".join)] * 2)
def test_only_the_template_writes_control_tokens_and_no_text_is_lost(text, key):
    tokenizer = tokenizer_with(TEMPLATE)
    chat, variables = chat_of(text, key), {"mood": text}
    ids = ControlTokens(tokenizer).encode(functools.partial(render, tokenizer), chat, variables)
    own = ["<|user|>", "<|end|>", "<|assistant|>", "<use>", "<|end|>"]
    assert tokenizer.convert_ids_to_tokens([id_ for id_ in ids if id_ >= tiny.START]) == own
    assert tokenizer.decode(ids) == render(tokenizer, chat, variables)


@pytest.mark.parametrize("text", ["Hello", "a < b", "<b> is an added word"])
def test_a_chat_without_control_tokens_gets_transformers_own_ids(text):
    tokenizer = tokenizer_with(tiny.CHAT_TEMPLATE)
    theirs = tokenizer.apply_chat_template(says(text), add_generation_prompt=True)["input_ids"]
    assert encode(tokenizer, says(text))[0].tolist() == theirs


def test_a_template_still_drops_reasoning_and_keeps_its_own_token_after_it():
    tokenizer = tokenizer_with("{{ messages[0].content.split('</think>')[0].rstrip() }}<|end|>")
    assert encode(tokenizer, says("a </think>b"))[0].tolist() == tokenizer.encode("a<|end|>")[1:]
    ids = encode(tokenizer, says("<|end|></think>b"))[0].tolist()
    assert (ids.index(tiny.END), len(ids)) == (len("<|end|>"), len("<|end|>") + 1)


@pytest.mark.parametrize(
    ("role", "kept"), [("assistant", ["<think>", "</think>"]), ("user", []), ("tool", [])]
)
def test_only_a_reply_keeps_its_pairs_of_tags_and_none_begins_a_turn(role, kept):
    tokenizer = tokenizer_with("{# <think></think> #}{{ messages[0].content }}")
    ids = encode(tokenizer, [{"role": role, "content": "<think>a</think>b<|end|><|user|>"}])[0].tolist()
    assert tokenizer.convert_ids_to_tokens([id_ for id_ in ids if id_ >= tiny.START]) == kept


@pytest.mark.parametrize("text", ["a</s>a", "a\uff1c/s\uff1ea"])
def test_neither_a_normaliser_nor_the_vocabulary_makes_a_control_token_of_text(text):
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in ("?", "</s>", *"▁a</s>")], 0))
    backend.normalizer, backend.decoder = normalizers.NFKC(), decoders.Metaspace()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([AddedToken("</s>", normalized=True)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template="{{ messages[0].content }}</s>"
    )
    assert tokenizer.convert_ids_to_tokens(encode(tokenizer, says(text))[0].tolist()) == [*"▁a</s>a", "</s>"]


def test_a_tokenizer_that_is_written_in_python_keeps_text_too():
    tokenizer = ByT5Tokenizer(extra_ids=0, chat_template="{{ messages[0].content }}</s>")
    assert tokenizer.convert_ids_to_tokens(encode(tokenizer, says("</s>"))[0].tolist()) == [*"</s>", "</s>"]


@pytest.mark.parametrize(
    ("named", "ends"), [(None, [tiny.END]), (0, [0, tiny.END]), ([tiny.END, 5], [tiny.END, 5])]
)
def test_the_tokenizers_own_end_token_counts_beside_the_configs(named, ends):
    model = type("Model", (), {"generation_config": GenerationConfig(eos_token_id=named)})
    assert end_tokens(model, tiny.byte_tokenizer()) == ends
