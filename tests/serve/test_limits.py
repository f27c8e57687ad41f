"""A heavy request is refused with its limit, before the work that would make it heavy."""

import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvpass
from kvpass.serve import chat_format, constraint
from kvpass.serve.bodies import ChatBody, CompletionBody
from kvpass.serve.parsing import DEEPEST, MAX_VALUES, JsonReader, parse
from kvpass.serve.refusal import Refusal
from kvpass.serve.service import Service

import tiny

CONTEXT = 20_000
HELLO = [{"role": "user", "content": "Hello"}]
WITH_TOOLS = "{{ tools | tojson }}" + tiny.CHAT_TEMPLATE.replace(
    "<|end|>", "{% for c in m.tool_calls %}<use>{{ c.function | tojson }}</use>{% endfor %}<|end|>"
)


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.byte_tokenizer(WITH_TOOLS)


@pytest.fixture(scope="module")
def service(tokenizer):
    model = kvpass.optimize(tiny.model(vocab_size=tiny.BYTE_VOCABULARY))
    return Service("tiny", model, tokenizer, model.generate.batcher(1), CONTEXT)


def choices_for(service, **fields):
    if "prompt" in fields:
        return service.completion(parse(CompletionBody, json.dumps(fields).encode(), CONTEXT))
    return service.chat(parse(ChatBody, json.dumps({"messages": HELLO} | fields).encode(), CONTEXT))


def says(text):
    return {"messages": [{"role": "user", "content": text}]}


def calls(*arguments):
    made = [{"function": {"name": "f", "arguments": text}} for text in arguments]
    return {"messages": [{"role": "assistant", "tool_calls": made}]}


def follows(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def nested(depth, inmost=0):
    return functools.reduce(lambda inner, _: [inner], range(depth), inmost)


CHAIN = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(7000)} | {"d7000": {}}
HEAVY = {
    "description": (
        {"tools": [{"type": "function", "function": {"name": "f", "description": "a" * 10**6}}]},
        CONTEXT,
    ),
    "CJK": (says("語" * 150_000), CONTEXT),
    "CJK prompt": ({"prompt": "語" * 150_000}, CONTEXT),
    "empty messages": ({"messages": [{"role": "user", "content": ""}] * 30_000}, CONTEXT),
    "invalid messages": ({"messages": [{}] * 300_000}, MAX_VALUES),
    "arguments": (calls(*[json.dumps([0] * 100_000)] * 3), MAX_VALUES),
    "deep arguments": (calls(json.dumps(nested(150))), DEEPEST),
    "depth": ({"metadata": {"a": nested(DEEPEST)}}, DEEPEST),
    "fields": (dict.fromkeys(map(str, range(300)), 0), 256),
    "variables": ({"chat_template_kwargs": dict.fromkeys(map(str, range(300)), 0)}, 256),
    "salt": ({"cache_salt": "s" * 2000}, 1024),
    "stops": ({"stop": ["a"] * 99}, 16),
    "prompts": ({"prompt": ["a"] * 999}, 128),
    "token ids": ({"prompt": [1] * 300_000}, CONTEXT),
    "schema": (follows({"const": "a" * 300_000}), 1 << 18),
    "references": (follows({"$defs": CHAIN, "$ref": "#/$defs/d0"}), "limit of the compiler's stack"),
}


@pytest.mark.parametrize("name", HEAVY)
def test_a_heavy_request_is_refused_with_its_limit_and_little_of_it_is_tokenised(
    service, tokenizer, monkeypatch, name
):
    (fields, limit), lengths, original = HEAVY[name], [], tokenizer._encode_plus
    monkeypatch.setattr(
        tokenizer, "_encode_plus", lambda text, **more: lengths.append(len(text)) or original(text, **more)
    )
    with pytest.raises(Refusal, match=rf"\b{limit}\b") as refusal:
        choices_for(service, **fields)
    assert refusal.value.status == 400
    assert sum(lengths) < CONTEXT


def test_what_just_fits_is_served(service):
    [empty] = choices_for(service, **says(""))
    [full] = choices_for(service, **says("a" * (CONTEXT - 1 - len(empty.prompt))))
    assert (len(full.prompt), full.max_tokens) == (CONTEXT - 1, 1)
    assert len(choices_for(service, prompt=[[1] * (CONTEXT - 1)] * 16)) == 16
    fields = {f"field{i}": {"type": "string"} for i in range(200)}
    assert choices_for(service, **follows({"properties": fields, "required": list(fields)}))


@given(st.text('"\\[]{},a'), st.integers(0, 3))
def test_brackets_and_quotes_in_a_string_do_not_count(text, more):
    value = [text, nested(DEEPEST - 2 + more, text)]
    if more > 1:
        with pytest.raises(Refusal, match=f"is {DEEPEST - 1 + more} levels deep"):
            JsonReader(1).read(json.dumps(value))
    else:
        assert JsonReader(1).read(json.dumps(value)) == value


@pytest.mark.parametrize(
    "fields", [{"messages": [{}] * 999}, {"modalities": [0] * 999}, {"logit_bias": {"a": 1, "b": 1}}]
)
def test_only_the_first_of_many_errors_is_built(fields):
    with pytest.raises(ValueError, match=r"^1 validation error"):
        ChatBody.model_validate({"messages": HELLO} | fields)


def test_a_template_is_stopped_at_its_limit_and_the_next_request_is_served(service, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(chat_format, "RENDERING_SECONDS", -1)
        with pytest.raises(Refusal, match="template takes longer than the limit"):
            choices_for(service)
    assert choices_for(service)


def test_a_mask_that_takes_too_long_refuses_its_schema(service, monkeypatch):
    monkeypatch.setattr(constraint, "MASK_SECONDS", -1)
    with pytest.raises(Refusal, match="a token takes longer than the limit"):
        choices_for(service, **follows({"type": "object"}))


def test_the_tokenizer_keeps_no_cache_of_words_whose_speed_would_show_other_clients(monkeypatch):
    tokenizer, sizes = tiny.byte_tokenizer(), []
    monkeypatch.setattr(type(tokenizer.backend_tokenizer.model), "_resize_cache", sizes.append)
    model = kvpass.optimize(tiny.model(vocab_size=tiny.BYTE_VOCABULARY))
    Service("tiny", model, tokenizer, model.generate.batcher(1), CONTEXT)
    assert sizes == [0]


def test_half_a_surrogate_pair_in_arguments_stays_as_it_was_sent(service, tokenizer):
    [choice] = choices_for(service, **calls('"\\ud800"'))
    assert "ud800" in tokenizer.decode(choice.prompt)


def test_the_offsets_of_bytes_that_are_no_text_take_linear_work(service, tokenizer, monkeypatch):
    broken, spelt, original = tokenizer.encode("語")[-1], [], tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **more: spelt.append(len(ids)) or original(ids, **more)
    )
    choices_for(service, prompt=[broken] * 1000, echo=True, logprobs=0)
    assert sum(spelt) < 100 * 1000
