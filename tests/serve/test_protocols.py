"""Each API's official client, against a real process whose model says what an agent's would."""

import json
import os
import random
import subprocess
from itertools import pairwise
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
import scripted
from scripted import ANSWER, CITIES

from kvpass.serve.protocols import response_store
from kvpass.serve.refusal import Refusal

import serving

pytestmark = pytest.mark.xdist_group("protocols")
SCHEMA = {"type": "object", "properties": {"days": {"type": "integer"}, "city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Of a city.", "parameters": SCHEMA}
ASKED = [{"role": "user", "content": "Is it sunny?"}]
CALLS = [{"city": city, "days": 2} for city in CITIES]
THOUGHTS = ["Step 0.", "Step 1.", "Step 2."]
both_ways = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


class Sky(pydantic.BaseModel):
    sky: str


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving.Server(
        scripted.saved(tmp_path_factory.mktemp("model")), "--strict", module="scripted"
    ) as running:
        yield running
        assert running.log() == ""


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(
        base_url=server.url.removesuffix("/v1"), api_key=serving.KEY, max_retries=0, timeout=60
    ) as client:
        yield client


def assert_each_turn_goes_on(usages):
    """With its thought. Each usage is the prompt's tokens, those cached, and the reply's."""
    for (prompt, _, reply), (_, cached, _) in pairwise(usages):
        assert cached > prompt + reply - 64 - 2


@both_ways
def test_a_chat_runs_a_loop_of_calls(server, streams):
    messages, replies = [*ASKED], []
    given = {"model": "tiny", "tools": [{"type": "function", "function": FUNCTION}], "messages": messages}
    given |= {
        "store": True,
        "verbosity": "low",
        "reasoning_effort": "high",
        "prompt_cache_options": {"ttl": "30m"},
    }
    for _ in THOUGHTS:
        if streams:
            with server.client.chat.completions.stream(
                **given, stream_options={"include_usage": True}
            ) as stream:
                replies.append(stream.get_final_completion())
        else:
            replies.append(server.client.chat.completions.create(**given))
        messages.append((message := replies[-1].choices[0].message).model_dump())
        messages += (
            {"role": "tool", "tool_call_id": call.id, "content": "Sun"} for call in message.tool_calls or ()
        )
    said = [reply.choices[0].message for reply in replies]
    assert [json.loads(own.tool_calls[0].function.arguments) for own in said[:2]] == CALLS
    assert [own.reasoning_content for own in said] == THOUGHTS and said[2].content == ANSWER
    assert [reply.choices[0].finish_reason for reply in replies] == ["tool_calls", "tool_calls", "stop"]
    usages = [reply.usage for reply in replies]
    assert_each_turn_goes_on(
        [(u.prompt_tokens, u.prompt_tokens_details.cached_tokens, u.completion_tokens) for u in usages]
    )


@both_ways
@pytest.mark.parametrize("is_stored", [False, True])
def test_responses_run_a_loop_of_calls(server, streams, is_stored):
    items, replies = [*ASKED], []
    for _ in THOUGHTS:
        given = {
            "model": "tiny",
            "tools": [{"type": "function", **FUNCTION}],
            "input": items,
            "store": is_stored,
        }
        given |= {"instructions": "Be brief.", "include": ["reasoning.encrypted_content"]}
        given |= {"previous_response_id": replies[-1].id} if is_stored and replies else {}
        if streams:
            with server.client.responses.stream(**given) as stream:
                numbers = [event.sequence_number for event in stream]
                replies.append(stream.get_final_response())
            assert numbers == list(range(len(numbers)))
        else:
            replies.append(server.client.responses.create(**given))
            openai.types.responses.Response.model_validate(replies[-1].to_dict())
        calls = [item for item in replies[-1].output if item.type == "function_call"]
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"} for call in calls
        ]
        items = results if is_stored else [*items, *(item.to_dict() for item in replies[-1].output), *results]
    assert [json.loads(reply.output[1].arguments) for reply in replies[:2]] == CALLS
    assert [reply.output[0].content[0].text for reply in replies] == THOUGHTS and replies[
        2
    ].output_text == ANSWER
    usages = [reply.usage for reply in replies]
    assert_each_turn_goes_on(
        [(u.input_tokens, u.input_tokens_details.cached_tokens, u.output_tokens) for u in usages]
    )


@both_ways
def test_messages_run_a_loop_of_calls(claude, streams):
    messages, replies, kept = [*ASKED], [], {"cache_control": {"type": "ephemeral"}}
    given = {"model": "tiny", "messages": messages, "system": [{"type": "text", "text": "Be kind.", **kept}]}
    given |= {
        "tools": [{"name": "weather", "input_schema": SCHEMA, **kept}],
        "thinking": {"type": "adaptive"},
    }
    for _ in THOUGHTS:
        counted = claude.messages.count_tokens(**given).input_tokens
        if streams:
            with claude.messages.stream(**given, max_tokens=64_000) as stream:
                replies.append(stream.get_final_message())
        else:
            replies.append(claude.messages.create(**given, max_tokens=64_000))
            anthropic.types.Message.model_validate(replies[-1].to_dict())
        assert counted == replies[-1].usage.input_tokens + replies[-1].usage.cache_read_input_tokens
        uses = [block for block in replies[-1].content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": "Sun"} for use in uses]
        messages += [
            {"role": "assistant", "content": replies[-1].content},
            {"role": "user", "content": results},
        ]
    assert [reply.content[1].input for reply in replies[:2]] == CALLS and replies[2].content[1].text == ANSWER
    assert [reply.content[0].thinking for reply in replies] == THOUGHTS
    assert [reply.stop_reason for reply in replies] == ["tool_use", "tool_use", "end_turn"]
    usages = [(reply.usage.cache_read_input_tokens, reply.usage) for reply in replies]
    assert_each_turn_goes_on([(cached + u.input_tokens, cached, u.output_tokens) for cached, u in usages])


def test_structured_output_follows_a_free_thought(server, claude):
    asked = [{"role": "user", "content": "In JSON."}]
    chat = (
        server.client.chat.completions.parse(model="tiny", messages=asked, response_format=Sky)
        .choices[0]
        .message
    )
    response = server.client.responses.parse(model="tiny", input=asked, text_format=Sky)
    message = claude.messages.parse(model="tiny", messages=asked, max_tokens=99, output_format=Sky)
    assert chat.parsed == response.output_parsed == message.parsed_output == Sky(sky="clear")
    assert chat.reasoning_content == message.content[0].thinking == THOUGHTS[0]


def test_thoughts_can_be_turned_off_and_stops_and_logprobs_concern_the_text(server, claude):
    given = {"model": "tiny", "messages": ASKED, "max_tokens": 99}
    [block] = claude.messages.create(**given, thinking={"type": "disabled"}).content
    response = server.client.responses.create(model="tiny", input="Hi", reasoning={"effort": "none"})
    assert block.text == response.output_text == ANSWER and len(response.output) == 1
    stopped = claude.messages.create(**given, stop_sequences=["ep", "nn"])
    assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "It is su",
        "stop_sequence",
        "nn",
    )
    chat = server.client.chat.completions.create(**given, logprobs=True)
    [_, item] = server.client.responses.create(model="tiny", input="Hi", top_logprobs=1).output
    for logprobs in (chat.choices[0].logprobs.content, item.content[0].logprobs):
        assert "".join(own.token for own in logprobs) == ANSWER


def test_a_reply_that_is_cut_short_says_so(server, claude):
    response = server.client.responses.create(model="tiny", input="Hi", max_output_tokens=3)
    assert (response.incomplete_details.reason, response.output[0].content[0].text) == (
        "max_output_tokens",
        "Ste",
    )
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    message = claude.messages.create(model="tiny", messages=ASKED, tools=tools, max_tokens=52)
    assert (message.stop_reason, message.content[1].input) == ("max_tokens", {})


def test_a_last_message_of_the_assistants_is_continued(server, claude):
    begun = [*ASKED, {"role": "assistant", "content": "Well, "}]
    assert claude.messages.create(model="tiny", messages=begun, max_tokens=99).content[0].text == ANSWER
    tokens = server.http.post("/tokenize", json={"messages": begun, "continue_final_message": True}).json()[
        "tokens"
    ]
    assert (
        server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"].rstrip().endswith("Well,")
    )


def test_a_stored_response_is_read_until_it_is_deleted(server):
    responses = server.client.responses
    first, unkept = (responses.create(model="tiny", input="Hi", store=store) for store in (True, False))
    assert responses.retrieve(first.id) == first and len(first.id) > 50
    follows = {"model": "tiny", "input": "And?", "previous_response_id": first.id}
    assert (
        responses.input_tokens.count(**follows).input_tokens == responses.create(**follows).usage.input_tokens
    )
    responses.delete(first.id)
    for gone in (first, unkept):
        with pytest.raises(openai.BadRequestError, match="not stored here"):
            responses.create(model="tiny", input="And?", previous_response_id=gone.id)


def test_the_store_keeps_within_its_limits(monkeypatch):
    (
        monkeypatch.setattr(response_store, "MAX_BYTES", 100),
        monkeypatch.setattr(response_store, "MAX_RESPONSES", 3),
    )
    store = response_store.ResponseStore()
    for id_, size in zip("abcdef", (1, 1, 1, 1, 99, 101), strict=True):
        store.put(id_, response_store.Stored([], size))
    assert [store.get(id_).size for id_ in "de"] == [1, 99]
    for id_ in "abcf":
        with pytest.raises(Refusal, match="not stored"):
            store.get(id_)


MESSAGE = {"messages": ASKED, "max_tokens": 9}
BODIES = {
    "/v1/chat/completions": MESSAGE | {"tools": [{"type": "function", "function": FUNCTION}]},
    "/v1/messages": {
        "messages": [
            *ASKED,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "1", "name": "weather", "input": {"days": 1}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Sun", "is_error": True}],
            },
        ],
        "system": "Be kind.",
        "max_tokens": 2,
        "tools": [{"name": "weather", "input_schema": SCHEMA | {"required": ["city"]}}],
        "tool_choice": {"type": "tool", "name": "weather"},
    },
    "/v1/responses": {
        "input": [
            {"role": "developer", "content": [{"type": "input_text", "text": "Hi"}]},
            *ASKED,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"days": 1}'},
            {"type": "function_call_output", "call_id": "1", "output": "Sun"},
        ],
        "instructions": "Be kind.",
        "max_output_tokens": 2,
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "weather"}],
        },
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "/tokenize": {"prompt": "Hi", "add_special_tokens": False},
    "/detokenize": {"tokens": [3, 4]},
}
BODIES |= {
    "/v1/messages/count_tokens": BODIES["/v1/messages"],
    "/v1/responses/input_tokens": BODIES["/v1/responses"],
}


@pytest.mark.parametrize("route", BODIES)
def test_every_route_has_the_key_the_origin_check_and_the_limits(server, route):
    def refusal(status, **request):
        response = server.http.post(route, **{"json": BODIES[route]} | request)
        assert response.status_code == status
        assert (response.json().get("type") == "error") is route.startswith("/v1/messages")
        return response.json()["error"]["message"]

    assert server.http.post(
        route, json=BODIES[route], headers={"Authorization": "", "x-api-key": serving.KEY}
    ).is_success
    assert "API key" in refusal(401, headers={"Authorization": ""})
    assert "allow-origin" in refusal(403, headers={"Origin": "https://elsewhere.example"})
    assert "max-body" in refusal(413, json={"model": "x" * (5 << 20)})
    assert "not served" in refusal(404, json=BODIES[route] | {"model": "other"})
    assert "misspelt" in refusal(400, json=BODIES[route] | {"misspelt": 1})


def spoilt(value, draw):
    if not (value and isinstance(value, dict | list)) or draw.random() < 0.15:
        return draw.choice(
            [None, True, -1, 1e300, 2**70, "", "é", [], [[]], [{}], {}, {"type": []}, {"$ref": "#"}]
        )
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    (copy := value.copy())[key] = spoilt(value[key], draw)
    return copy


@pytest.mark.parametrize("route", [route for route in BODIES if not route.endswith("_tokens")])
def test_a_body_with_any_field_spoilt_gets_no_server_error(server, route):
    draw = random.Random(0)
    for body in (spoilt(BODIES[route], draw) for _ in range(150)):
        assert server.http.post(route, json=body).status_code in (200, 400), body


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "tools.0: the tool 'web_search'"),
        (
            "/v1/responses",
            {"input": [{"type": "function_call_output", "output": "x"}]},
            "input.0.function_call_output.call_id",
        ),
        (
            "/v1/messages",
            {
                "messages": [*ASKED, {"role": "assistant", "content": "{"}],
                "output_format": {"type": "json_schema", "schema": {}},
            },
            "has begun",
        ),
        ("/v1/responses", {"background": True}, "background"),
        ("/v1/messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "the tool 'bash_20250124'"),
        ("/v1/messages", {"max_tokens": None}, "max_tokens"),
        ("/v1/messages", {"system": "x" * 9000}, "prompt is too long"),
        ("/v1/chat/completions", {"tools": [{"type": "custom", "custom": {}}]}, "the tool 'custom'"),
        ("/detokenize", {"tokens": [10**6]}, "tokens must be ids"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, route, fields, named):
    response = server.http.post(route, json=BODIES[route] | fields)
    assert response.status_code == 400 and named in response.json()["error"]["message"]


@pytest.mark.parametrize("route", [*BODIES][:3])
def test_a_stream_is_kept_alive_until_its_first_token(server, route):
    asked = [{"role": "user", "content": "Think slowly."}]
    body = BODIES[route] | {"input" if "input" in BODIES[route] else "messages": asked, "stream": True}
    assert ": keep-alive\n\n" in server.http.post(route, json=body).text


@pytest.mark.slow
@pytest.mark.skipif("KVPASS_CLIENTS" not in os.environ, reason="make test-clients installs them")
def test_agent_frameworks_run_a_loop_of_calls(server):
    script = Path(__file__).parents[1] / "clients" / "frameworks.py"
    done = subprocess.run(
        [os.environ["KVPASS_CLIENTS"], script, server.url, serving.KEY], capture_output=True, text=True
    )
    results = json.loads(done.stdout or pytest.fail(done.stderr))
    assert len(results) == 20 and results == dict.fromkeys(results, [[*CITIES], ANSWER])  # noqa: RUF024
