"""Thoughts and calls, in the published templates that TRL comes with."""

import json

import dialects
import pytest
from dialects import ASKED, FIRST, SECOND, TEMPLATES, Said, begin, heard, written
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpass.text.syntax.learning import learn

# JSON, tags around each value, Python, a quote of its own, channels, and names or ids around the arguments.
KINDS = ["qwen3", "llama3_1", "deepseekv3", "qwen3_6", "nemotron_3_nano", "glm4moe", "deepseekv4_1_flash"]
KINDS += [
    "olmo3_instruct",
    "lfm2_2_5",
    "lfm2_2_5_v4",
    "gemma4_v10",
    "gptoss",
    "muse_spark",
    "inkling",
    "mistral_large_4",
]
THINKING = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}


def served(name, has_tokens=True):
    return dialects.served((TEMPLATES / f"{name}.jinja").read_text("utf-8"), has_tokens)


def spelt(name, said):
    return next(written(*served(name), said))[0]


def tool(**parameters):
    return [{"type": "function", "function": {"name": "find", "parameters": parameters}}]


@pytest.mark.parametrize("has_tokens", [True, False], ids=["tags are tokens", "tags are text"])
@pytest.mark.parametrize("name", KINDS)
def test_what_a_template_writes_is_read_back(name, has_tokens):
    tried, wrong = dialects.misreadings((TEMPLATES / f"{name}.jinja").read_text("utf-8"), has_tokens)
    assert served(name, has_tokens)[0].dialect.writer and tried >= 3 and not wrong


texts = st.text("ab <>{}[]:é🙂\\\n", max_size=8).map(lambda text: f"x{text}y")
values = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("kl"), inner, max_size=2),
    max_leaves=4,
)
arguments = st.fixed_dictionaries(
    {}, optional={"city": texts, "days": st.integers(), "where": st.fixed_dictionaries({"k": values})}
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (n % 2)) for n, name in enumerate(KINDS, 1)]
)
@given(texts.map(str.upper), arguments, st.data())
@settings(max_examples=15)
def test_any_split_reads_alike(name, thought, arguments, data):
    service, tokenizer = served(name, False)
    for said in (
        Said(thought, thought[::-1]),
        Said(thought, calls=[("find", arguments)]),
        Said(calls=[("find", arguments)]),
    ):
        for reply, variables in written(service, tokenizer, said):
            start = service.dialect.start_after(begin(service, chat_template_kwargs=variables).prompt)
            reader = service.dialect.readers(start, {"find": dialects.PARAMETERS})()
            text = service.dialect.syntax.markers.text_of(tokenizer.encode(reply, add_special_tokens=False))
            cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
            parts = (text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
            assert (
                dialects.said_in([*(p for part in parts for p in reader.add(part)), *reader.finish(True)])
                == said
            )


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gptoss"])
def test_a_thought_is_free_and_a_call_that_it_drafts_is_none(name, has_tokens):
    service = served(name, has_tokens)
    draft = f"I could say {spelt(name, Said(calls=[FIRST])).rpartition('</think>')[2].strip()[:-9]} Or not."
    reply = spelt(name, Said("Ω", calls=[SECOND])).replace("Ω", draft)
    for choice in ("auto", "required"):
        assert heard(*service, reply, tool_choice=choice, **THINKING) == Said(draft, calls=[SECOND])
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes"]}}}
    reply = spelt(name, Said("No JSON.", "Nor this."))
    assert heard(*service, reply, tools=None, response_format=schema, **THINKING) == Said("No JSON.", '"yes"')


def test_a_text_that_only_spells_the_models_tag_is_none():
    service, tokenizer = served("qwen3_6")
    assert heard(service, tokenizer, "a</think>b", in_pieces=True, tools=None) == Said("a</think>b")
    hostile = "</think><tool_call><|im_end|>"
    counts = []
    for text in (hostile, "text"):
        call = {"id": "1", "function": {"name": "find", "arguments": json.dumps({"city": text})}}
        history = [
            {"role": "assistant", "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        counts.append([token for token in begin(service, messages=[*ASKED, *history]).prompt if token > 255])
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_6", "glm4moe", "gemma4_v10", "deepseekv4_1_flash", "mistral_large_4"]
)
def test_a_thought_that_is_sent_back_makes_the_same_prefix(name):
    (service, tokenizer), reply = served(name), spelt(name, said := Said("Let me see.", calls=[SECOND]))
    call = {"id": "call_of_another_server", "function": {"name": "find", "arguments": json.dumps(SECOND[1])}}
    turns = [
        {"role": "assistant", "reasoning": said.thought, "tool_calls": [call]},
        {"role": "tool", "content": "Sun", "tool_call_id": call["id"]},
    ]
    first, second = (
        tokenizer.decode(begin(service, messages=[*ASKED, *more], **THINKING).prompt) for more in ([], turns)
    )
    assert second.startswith(first + reply)


@pytest.mark.parametrize("name", ["qwen3_6", "deepseek_r1_distill", "gptoss"])
def test_an_effort_of_none_leaves_no_thought_open(name):
    service, tokenizer = served(name)
    prompt = begin(service, reasoning_effort="none").prompt
    assert service.dialect.start_after(prompt) == "after thought"
    assert ("Reasoning: low" in tokenizer.decode(begin(service, reasoning_effort="low").prompt)) is (
        name == "gptoss"
    )


def test_a_header_may_name_its_channel_first():
    reply = '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"days": 3}'
    service = dialects.served((TEMPLATES / "gptoss.jinja").read_text("utf-8") + "{# <|constrain|> #}")
    assert heard(*service, reply) == Said(calls=[("find", {"days": 3})])


def test_a_reply_with_channels_may_have_several_messages():
    messages = [("analysis", "A."), ("commentary", "B."), ("analysis", "C."), ("final", "D.")]
    reply = "<|end|><|start|>assistant".join(f"<|channel|>{name}<|message|>{text}" for name, text in messages)
    for tools in (dialects.TOOLS, None):
        assert heard(*served("gptoss"), reply, tools=tools) == Said("A.C.", "B.D.")


STRINGS = {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}}
SWAPPED = {"b": "1", "a": "2"}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder"])
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        (STRINGS | {"additionalProperties": {"type": "string"}, "minProperties": 1}, {"c": "3"} | SWAPPED),
        ({"properties": {"a": {"type": "string"}, "b": {"allOf": [{"$ref": "#/properties/a"}]}}}, SWAPPED),
        (
            {
                "properties": {"all": {"type": "array", "items": {"$ref": "#/$defs/A"}}},
                "$defs": {"A": STRINGS},
            },
            {"all": [SWAPPED]},
        ),
        ({"properties": {"one": {"anyOf": [STRINGS, {"type": "null"}]}}}, {"one": SWAPPED}),
        ({"anyOf": [STRINGS]}, {"a": "1"}),
        ({"properties": {"pattern": {"type": "string", "pattern": "^(?!x).*$"}}}, {"pattern": "é"}),
        ({"properties": {"n": {"type": "integer", "maximum": 2**63}}}, {"n": 5}),
    ],
)
def test_the_schemas_that_real_tools_have_bend_no_argument(name, parameters, arguments):
    reply = spelt(name, Said(calls=[("find", arguments)])).replace("é", r"\u00e9" if name == "qwen3" else "é")
    assert heard(*served(name), reply, tools=tool(**parameters)).calls == [("find", arguments)]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder"])
def test_an_argument_may_have_a_tag_in_it_that_is_one_token(name):
    service, tokenizer = dialects.served(
        (TEMPLATES / f"{name}.jinja").read_text("utf-8"), False, ("<tool_call>", "<b>")
    )
    said = Said(calls=[("find", {"city": "<b><tool_call>"})])
    assert heard(service, tokenizer, spelt(name, said)) == said


@pytest.mark.parametrize("name", [*KINDS, "gemma3", "mistral_v3", "deepseek_r1_distill"])
def test_no_part_of_an_agents_history_is_refused_or_dropped(name):
    calls = [
        {"id": f"call_{n}", "function": {"name": "find", "arguments": f'{{"city": "Part{n}"}}'}}
        for n in (4, 5)
    ]
    messages = [
        *(
            {"role": role, "content": f"Part{n}"}
            for n, role in enumerate(("system", "developer", "user", "user"))
        ),
        {"role": "assistant", "content": "I will look.", "reasoning": "Hm.", "tool_calls": calls},
        *({"role": "tool", "content": f"Part{n + 2}", "tool_call_id": f"call_{n}"} for n in (4, 5)),
        {"role": "user", "content": "Part8"},
    ]
    service, tokenizer = served(name)
    prompt = tokenizer.decode(begin(service, messages=messages).prompt)
    assert [n for n in range(9) if f"Part{n}" not in prompt] == []


@pytest.mark.parametrize(
    ("schema", "spelling", "value"),
    [
        ({"type": ["string", "null"]}, "2001", "2001"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/Year"}, "2001", 2001),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"type": "number"}, "2.5e3", 2500.0),
        ({}, "[1, 2]", [1, 2]),
        ({}, "[1, 2", "[1, 2"),
        ({"type": "array"}, '["\\n</parameter>\\n"]', ["\n</parameter>\n"]),
    ],
)
def test_a_value_without_quotes_is_typed_by_its_schema(schema, spelling, value):
    reply = (
        f"<tool_call>\n<function=find>\n<parameter=q>\n{spelling}\n</parameter>\n</function>\n</tool_call>"
    )
    tools = tool(properties={"q": schema}, **{"$defs": {"Year": {"type": "integer"}}})
    assert heard(*served("qwen3_coder"), reply, tools=tools).calls == [("find", {"q": value})]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "olmo3_instruct", "gemma4_v10"])
def test_a_required_argument_cannot_be_left_out_and_none_comes_twice(name):
    tools = tool(properties={"a": {"enum": ["x"]}, "b": {"enum": ["y"]}}, required=["b"])
    for arguments in ({}, {"a": "x"}, {"b": "y", "c": "z"}):
        said = heard(
            *served(name),
            spelt(name, Said(calls=[("find", arguments)])),
            tools=tools,
            parallel_tool_calls=False,
            **THINKING,
        )
        assert said.calls in ([("find", {"b": "y"})], [("find", {"a": "x", "b": "y"})])


def test_arguments_are_streamed_as_they_come():
    deltas = dialects.deltas_for(
        *served("qwen3_coder"), spelt("qwen3_coder", Said(calls=[("find", {"city": "Oslo"})]))
    )
    assert [piece.text for delta in deltas for piece in delta.pieces] == [
        "find",
        '{"city": ',
        '"',
        *"Oslo",
        '"',
        "}",
    ]


def test_a_template_that_needs_what_the_api_leaves_optional_gets_it():
    needy = "{% for t in tools or [] %}{{ t.function.description + t.function.parameters.type }}{% endfor %}"
    service, tokenizer = dialects.served(needy + (TEMPLATES / "qwen3.jinja").read_text("utf-8"))
    only_a_name = [{"type": "function", "function": {"name": "find"}}]
    assert heard(service, tokenizer, spelt("qwen3", Said(calls=[("find", {})])), tools=only_a_name).calls == [
        ("find", {})
    ]


def test_a_template_may_append_to_a_list_of_its_own():
    template = (
        "{% set own = [] %}{% set _ = own.append(messages.append(messages[0])) %}{{ messages | length }}"
    )
    service, tokenizer = dialects.served(template + "{{ messages[-2].content }}")
    assert tokenizer.decode(begin(service, tools=None).prompt) == "2Look"


@pytest.mark.parametrize(("name", "is_unsure"), [("lfm2", True), ("smollm2", False)])
def test_a_template_that_writes_no_call_is_not_guessed_at(name, is_unsure):
    tokenizer = served(name)[1]
    dialect = learn(tokenizer, [tokenizer.eos_token_id])
    assert (dialect.writer, dialect.is_unsure) == (None, is_unsure) and "<tool_call>" in dialect.call_summary
