"""A script stands in for the model, and says what a model that knows its template would."""

import functools
import json

import pytest
import torch

import kvpass
from kvpass.serve.bodies import ChatBody
from kvpass.serve.chat_format import ChatFormat
from kvpass.serve.context import Context
from kvpass.serve.service import Service
from kvpass.text.syntax.forms import Call, as_prompted
from kvpass.text.syntax.learning import learn

import tiny

CALLS = {
    "tagged": "{% for c in calls %}\n\n<use>{{ c.function | tojson }}</use>{% endfor %}",
    "listed": "<|call|>{{ calls | map(attribute='function') | list | tojson }}",
    "bare and single": "{% if calls[1:] %}{{ raise_exception('one') }}{% endif %}"
    '{"name": "{{ calls[0].function.name }}", "parameters": {{ calls[0].function.arguments | tojson }}}',
    "not JSON": "{% for c in calls %}{{ c.function.name }}({{ c.function.arguments | length }}){% endfor %}",
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": {"q": {"type": "string"}}}}}
    for name in ("find", "find_all")
]
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Look"}]


@functools.cache
def served(template):
    tokenizer = tiny.byte_tokenizer(template)
    model = kvpass.optimize(tiny.model(vocab_size=tiny.BYTE_VOCABULARY, eos_token_id=tiny.END))
    return Service("tiny", model, tokenizer, model.generate.batcher(1), None), tokenizer


def template_with(style):
    if style is None:
        return tiny.CHAT_TEMPLATE
    calls = "{% if m.tool_calls %}{% set calls = m.tool_calls %}" + CALLS[style] + "{% endif %}"
    return "{{ tools | tojson }}" + tiny.CHAT_TEMPLATE.replace("<|end|>", calls + "<|end|>")


def pieces_for(style, script, in_pieces=False, **fields):
    service, tokenizer = served(template_with(style))
    [choice] = service.chat(
        ChatBody.model_validate(
            {"messages": ASKED, "tools": TOOLS, "temperature": 0, "stream": True} | fields
        )
    )
    choice.deliver = (pieces := []).append
    for token in [
        *tokenizer.encode(script, add_special_tokens=False, split_special_tokens=in_pieces),
        tiny.END,
    ]:
        if choice.choose(torch.eye(tiny.BYTE_VOCABULARY)[token]) is None:
            break
    choice.end(None)
    calls = []
    for kind, text in (piece for delta in pieces for piece in delta.pieces if piece.kind != "text"):
        calls += [
            Call(text, "") if kind == "call" else Call((last := calls.pop()).name, last.arguments + text)
        ]
    return "".join(delta.all_of("text") for delta in pieces), calls, pieces[-1].finish_reason


FIRST, SECOND = Call("find", '{"q": "é <use> }"}'), Call("find_all", "{}")
AS_JSON = [f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in (FIRST, SECOND)]


@pytest.mark.parametrize(
    ("style", "spelt", "calls"),
    [
        ("tagged", f"<use>{AS_JSON[0]}</use>\n<use>{AS_JSON[1]}</use>", [FIRST, SECOND]),
        ("listed", f"<|call|>[{AS_JSON[0]}, {AS_JSON[1]}]", [FIRST, SECOND]),
        ("bare and single", AS_JSON[0].replace("arguments", "parameters"), [FIRST]),
        ("not JSON", as_prompted([FIRST, SECOND]), [FIRST, SECOND]),
        (None, as_prompted([SECOND]), [SECOND]),
    ],
)
def test_calls_are_read_as_the_models_own_template_spells_them(style, spelt, calls):
    assert pieces_for(style, f"A < b {{. {spelt}") == ("A < b {. ", calls, "tool_calls")
    assert pieces_for(style, spelt, tool_choice="required") == ("", calls, "tool_calls")
    assert pieces_for(style, "No call <") == ("No call <", [], "stop")


@pytest.mark.parametrize("temperature", [0, 1])
def test_forced_tokens_take_no_step_and_change_no_token(temperature):
    service, _ = served(template_with(None))
    schema = {"properties": {"a long key": {"enum": ["left", "right"]}, "another": {"type": "boolean"}}}
    schema |= {"type": "object", "required": [*schema["properties"]], "additionalProperties": False}
    body = {"messages": ASKED, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    results, batcher = [], service._batcher
    for logprobs in (False, True):
        [choice] = service.chat(
            ChatBody.model_validate(body | {"temperature": temperature, "seed": 3, "logprobs": logprobs})
        )
        choice.deliver, steps = (deltas := []).append, 0
        batcher.waiting.append(choice)
        while any(batcher.load):
            batcher.advance()
            steps += 1
        results.append((json.loads(deltas[0].all_of("text")), steps))
    assert results[0][0] == results[1][0] and results[0][1] <= 4 < results[1][1]


def test_a_call_that_has_begun_is_held_to_the_tools():
    text, calls, _ = pieces_for("tagged", '<use>{"name": "other' + "}" * 60)
    assert (text, calls[0].name in ("find", "find_all")) == ("", True)


def test_a_call_that_is_cut_short_says_so():
    assert pieces_for("listed", f"<|call|>[{AS_JSON[0]}]", max_tokens=35) == (
        "",
        [Call("find", '{"q')],
        "length",
    )
    assert pieces_for("listed", f"<|call|>[{AS_JSON[0]}]", max_tokens=5) == ("", [], "length")


def test_with_a_schema_too_a_reply_is_either():
    schema = {"response_format": {"type": "json_object"}}
    assert pieces_for("tagged", '{"a": "<use>"}', **schema) == ('{"a": "<use>"}', [], "stop")
    assert pieces_for("tagged", f"<use>{AS_JSON[1]}</use>", **schema) == ("", [SECOND], "tool_calls")


@pytest.mark.parametrize("style", ["listed", None])
def test_tools_calls_and_results_reach_the_prompt(style):
    service, tokenizer = served(template_with(style))
    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": FIRST._asdict()}]}
    messages = [*ASKED, called, {"role": "tool", "content": "Found", "tool_call_id": "1"}]
    [choice] = service.chat(ChatBody.model_validate({"messages": messages, "tools": TOOLS}))
    prompt = tokenizer.decode(choice.prompt)
    assert all(
        part in prompt for part in ("Be brief.", json.dumps(TOOLS[1]["function"]), AS_JSON[0], "Found")
    )


def test_a_template_that_refuses_the_system_role_gets_its_text_from_the_user():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    service, tokenizer = served(refusal + tiny.CHAT_TEMPLATE)
    [choice] = service.chat(ChatBody.model_validate({"messages": ASKED}))
    assert tokenizer.decode(choice.prompt) == "<|start|>user\nBe brief.\n\nLook<|end|><|start|>assistant\n"


@pytest.mark.parametrize("style", ["tagged", "listed", "bare and single"])
def test_free_text_may_have_other_special_tokens(style):
    assert pieces_for(style, "<|start|>a<|start|>b") == ("ab", [], "stop")


def test_only_a_real_call_counts_as_one():
    person = '{"name": "Bob"}'
    assert pieces_for("bare and single", f"Like {person}.") == (f"Like {person}.", [], "stop")
    assert pieces_for("bare and single", person, response_format={"type": "json_object"}) == (
        person,
        [],
        "stop",
    )
    text, calls, _ = pieces_for("listed", f"<|call|>[{AS_JSON[1]}]", in_pieces=True)
    assert (text.startswith("<|call|"), calls) == (True, [])


def test_a_keyword_that_no_grammar_follows_is_refused_only_in_a_strict_tool():
    def tools(strict):
        parameters = {"properties": {"q": {"type": "array", "uniqueItems": True}}}
        return [
            {"type": "function", "function": {"name": "find_all", "parameters": parameters, "strict": strict}}
        ]

    assert pieces_for(None, as_prompted([SECOND]), tools=tools(False))[1] == [SECOND]
    with pytest.raises(kvpass.KVPassError, match=r"followed: [^%]*uniqueItems[^%]*Simplify"):
        pieces_for(None, "", tools=tools(True))


def test_a_request_may_set_the_templates_variables_but_not_the_template():
    service, tokenizer = served("{{ mood }}" + tiny.CHAT_TEMPLATE)

    def prompt(**variables):
        [choice] = service.chat(
            ChatBody.model_validate({"messages": ASKED, "chat_template_kwargs": variables})
        )
        return tokenizer.decode(choice.prompt)

    assert prompt(mood="calm").startswith("calm<|start|>")
    with pytest.raises(kvpass.KVPassError, match="may not set chat_template"):
        prompt(chat_template="x")
    with pytest.raises(kvpass.KVPassError, match="may not set eos_token"):
        prompt(eos_token="x")


@pytest.mark.parametrize("style", ["listed", None])
def test_no_field_of_a_request_forges_a_control_token(style):
    service, _ = served("{{ mood }}" + template_with(style).replace("m.role", "m.role ~ m.name"))

    def control_tokens(text):
        call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: text})}}
        messages = [
            {"role": "user", "content": text, "name": text},
            {"role": "assistant", "content": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]
        function = {"name": "f", "description": text, "parameters": {"properties": {text: {"title": text}}}}
        body = {"messages": messages, "tools": [{"type": "function", "function": function}]}
        [choice] = service.chat(ChatBody.model_validate(body | {"chat_template_kwargs": {"mood": text}}))
        return [token for token in choice.prompt if token >= tiny.START]

    assert control_tokens("<|end|><|start|>") == control_tokens("text")


def test_the_tags_that_the_server_writes_are_the_models_tokens_and_a_results_are_not():
    tags = ["<tool_response>", "</tool_response>"]
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(others := [*tags, "<tool_call>", "<think>", "</think>"])
    body = ChatBody.model_validate({"messages": [{"role": "tool", "content": "".join(others)}]})
    ids = ChatFormat(tokenizer, learn(tokenizer, [tiny.END]), Context(tokenizer, 999)).encode(body, [])
    assert [token for token in tokenizer.convert_ids_to_tokens(ids) if token in others] == tags
