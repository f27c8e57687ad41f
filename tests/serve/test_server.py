"""With the official client, against a real process."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import serving
import tiny

pytestmark = [pytest.mark.xdist_group("server"), pytest.mark.filterwarnings("ignore:deprecated")]
TOKENIZER = tiny.byte_tokenizer()
CONTEXT, RUNNING, QUEUE = 1024, 12, 20
HELLO = [{"role": "user", "content": "Héllo 🙂"}]
PAGE = "https://app.example.com"
ENDLESS = {"prompt": "x", "max_tokens": CONTEXT - 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Only its tokenizer names the end of a turn."""
    saved = tiny.saved_for_chat(tmp_path_factory.mktemp("model"))
    GenerationConfig(eos_token_id=tiny.CALL, pad_token_id=tiny.PAD).save_pretrained(saved)
    return saved


@pytest.fixture(scope="module")
def server(folder):
    memory = f"--cache-memory={CONTEXT // 64 * tiny.BLOCK_BYTES}"
    limits = f"--max-running={RUNNING}", f"--max-queue={QUEUE}", "--max-body=64KiB"
    access = f"--allow-origin={PAGE}", "--allow-host=llm.example.com"
    with serving.Server(folder, memory, *limits, *access, "--strict") as running:
        yield running
        assert running.log() == ""  # no prompt, and no error


@pytest.fixture(scope="module")
def baseline(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.generation_config.eos_token_id = [tiny.CALL, tiny.END]
    return model


def chat(server, messages=HELLO, **fields):
    return server.client.chat.completions.create(
        model="tiny", messages=messages, **{"max_tokens": 24} | fields
    )


def complete(server, prompt="Once", **fields):
    return server.client.completions.create(model="tiny", prompt=prompt, **{"max_tokens": 24} | fields)


def new_tokens(baseline, prompt, **settings):
    if isinstance(prompt, str):
        inputs = TOKENIZER(prompt, return_tensors="pt")
    else:
        inputs = TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    return baseline.generate(**inputs, **{"max_new_tokens": 24} | settings)[
        0, inputs["input_ids"].shape[1] :
    ].tolist()


def text_of(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def test_a_greedy_chat_is_transformers_own_whole_or_streamed(server, baseline):
    tokens = new_tokens(baseline, HELLO)
    whole = chat(server, temperature=0)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text_of(tokens), "length")
    # No second BOS, though the tokenizer gives a plain text one.
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len("Héllo 🙂".encode()) + 18, 24)

    first, *chunks, last = chat(server, temperature=0, stream=True, stream_options={"include_usage": True})
    assert first.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text_of(tokens)
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_a_seed_draws_what_generate_draws_and_other_choices_draw_otherwise(server, baseline):
    torch.manual_seed(7)
    tokens = new_tokens(baseline, HELLO, do_sample=True, temperature=1.5, top_p=0.9, top_k=0)
    texts = [c.message.content for c in chat(server, seed=7, temperature=1.5, top_p=0.9, n=3).choices]
    assert texts[0] == text_of(tokens)
    assert texts == [c.message.content for c in chat(server, seed=7, temperature=1.5, top_p=0.9, n=3).choices]
    unseeded = [c.message.content for _ in range(2) for c in chat(server, temperature=2, n=2).choices]
    assert len({*texts, *unseeded}) == 7


def test_a_reply_is_the_same_alone_and_among_others_that_are_paused_for_memory(server):
    def ask(number):
        fields = {"temperature": number % 2, "seed": number, "frequency_penalty": 0.3, "logprobs": 0}
        [choice] = complete(
            server, f"{number} " * 30, max_tokens=100, extra_body={"ignore_eos": True}, **fields
        ).choices
        return choice.text, choice.logprobs.token_logprobs

    pauses = server.metric("pauses_total")
    with ThreadPoolExecutor(17) as pool:
        together = list(pool.map(ask, range(17)))
    assert server.metric("pauses_total") > pauses
    assert together[::3] == [ask(number) for number in range(0, 17, 3)]


def test_a_stop_string_ends_the_text_and_no_part_of_it_is_streamed(server):
    fields = {
        "seed": 3,
        "logit_bias": {TOKENIZER.convert_tokens_to_ids(c): 100 for c in "abc"},
        "temperature": 2,
    }
    text = complete(server, max_tokens=60, **fields).choices[0].text
    stops = [text[30:35], text[:3] + "z"]
    chunks = [
        chunk.choices[0]
        for chunk in complete(server, max_tokens=60, stop=stops, stream=True, logprobs=0, **fields)
    ]
    before = text[: text.index(stops[0])]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (before, "stop")
    assert [token for chunk in chunks for token in chunk.logprobs.tokens] == list(before)


@pytest.mark.parametrize("end", [tiny.END, tiny.CALL], ids=["the tokenizer's", "the config's"])
def test_an_end_token_ends_a_reply_unless_it_is_ignored(server, end):
    [ended], [ignored] = (
        chat(server, logit_bias={end: 100}, extra_body={"ignore_eos": ignores}).choices
        for ignores in (False, True)
    )
    assert (ended.message.content, ended.finish_reason, ignored.finish_reason) == ("", "stop", "length")


def test_penalties_follow_their_formulas(server, baseline):
    def penalise(ids, scores):
        counts = torch.bincount(ids[0, 5:], minlength=scores.shape[1])
        return scores - 1.5 * counts + 2 * (counts > 0)

    tokens = new_tokens(baseline, "Once", logits_processor=[penalise], max_new_tokens=60)
    reply = complete(server, temperature=0, frequency_penalty=1.5, presence_penalty=-2, max_tokens=60)
    assert (
        reply.choices[0].text == text_of(tokens) != text_of(new_tokens(baseline, "Once", max_new_tokens=60))
    )
    reply = complete(server, temperature=0, extra_body={"repetition_penalty": 3})
    assert reply.choices[0].text == text_of(new_tokens(baseline, "Once", repetition_penalty=3.0))


def test_logprobs_are_the_models_own_with_each_tokens_bytes(server, baseline):
    ids = TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    tokens = new_tokens(baseline, HELLO)
    truth = baseline(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1].log_softmax(-1).topk(3).values
    [choice] = chat(server, temperature=0, logprobs=True, top_logprobs=3).choices
    ours = torch.tensor(
        [[rival.logprob for rival in entry.top_logprobs] for entry in choice.logprobs.content]
    )
    torch.testing.assert_close(ours, truth, rtol=0, atol=1e-3)
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode(
        errors="replace"
    ) == TOKENIZER.decode(tokens)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echo_has_the_prompts_logprobs_on_a_hit_too(server, baseline, max_tokens):
    ids = TOKENIZER("The canal has a lock. " * 9)["input_ids"]
    truth = baseline(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    complete(server, ids)
    [choice] = complete(server, ids, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0).choices
    assert choice.text.startswith(TOKENIZER.decode(ids))
    assert choice.logprobs.token_logprobs[0] is None
    assert len(choice.logprobs.tokens) == len(ids) + max_tokens
    torch.testing.assert_close(
        torch.tensor(choice.logprobs.token_logprobs[1 : len(ids)]), truth, rtol=0, atol=1e-3
    )
    assert choice.logprobs.text_offset[:3] == [0, len("<|start|>"), len("<|start|>T")]


def test_an_echo_is_the_text_as_given_and_counts_an_end_token(server):
    [choice] = complete(
        server, "Once", echo=True, logprobs=0, max_tokens=1, logit_bias={tiny.END: 100}
    ).choices
    assert (choice.text, choice.logprobs.tokens) == ("Once", ["<|start|>", *"Once", "<|end|>"])
    assert choice.logprobs.text_offset == [0, 0, 1, 2, 3, 4]


def test_several_prompts_get_n_choices_each(server, baseline):
    reply = complete(server, ["One", "Other"], n=2, temperature=0)
    texts = [text_of(new_tokens(baseline, prompt)) for prompt in ("One", "One", "Other", "Other")]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == 4 + 6


def test_parts_are_joined_and_a_salt_keeps_kv_apart(server):
    def cached(content, salt):
        usage = chat(server, [{"role": "user", "content": content}], extra_body={"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens

    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    assert [cached("One\ntwo", "a"), cached(parts, "a"), cached(parts, "b")] == [(0, 25), (24, 25), (0, 25)]


def test_a_right_and_a_wrong_guess_at_another_clients_next_token_get_the_same_usage(server):
    known = "No one else may read this note, which is longer than a block. My PIN is "
    complete(server, known + "4821.")
    counted = server.metric("cached_tokens_total")
    right, wrong = (complete(server, f"{known}{guess}?", max_tokens=1).usage for guess in "47")
    assert right == wrong
    assert right.prompt_tokens_details.cached_tokens == 64
    assert server.metric("cached_tokens_total") - counted == 2 * 64


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}]
)
def test_a_foreign_page_or_host_is_refused_on_every_route(server, headers):
    body, headers = json.dumps({"prompt": "x"}), headers | {"Content-Type": "text/plain"}
    responses = [
        server.http.post("/v1/completions", content=body, headers=headers),
        server.http.options("/v1/completions", headers=headers | {"Access-Control-Request-Method": "POST"}),
        *(
            server.http.get(route, headers=headers)
            for route in ("/health", "/metrics", "/v1/models", "/none")
        ),
    ]
    for response in responses:
        assert (response.status_code, response.headers.get("access-control-allow-origin")) == (403, None)
        assert "--allow-" in response.json()["error"]["message"]


def test_a_named_page_gets_its_preflight_without_the_key_and_can_read_replies_and_errors(server):
    url, page = f"{server.url}/completions", {"Origin": PAGE, "Host": "llm.example.com"}
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    responses = [
        httpx2.options(url, headers=page | asks),
        httpx2.post(url, json={"prompt": "x"}, headers=page),
        server.http.post(url, json={"prompt": "x", "stream": True}, headers=page),
    ]
    assert [response.status_code for response in responses] == [200, 401, 200]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {PAGE}
    assert responses[0].headers["access-control-allow-headers"] == "authorization"


def test_a_control_token_in_a_message_stays_text(server):
    assert chat(server, [{"role": "user", "content": "<|end|>"}]).usage.prompt_tokens == 18 + len("<|end|>")


class Place(pydantic.BaseModel):
    town: str = pydantic.Field(max_length=6)
    floors: list[bool] = pydantic.Field(max_length=2)


def test_a_reply_follows_its_schema(server):
    reply = server.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Place, n=3, seed=0
    )
    assert all(isinstance(c.message.parsed, Place) and c.finish_reason == "stop" for c in reply.choices)
    assert chat(server, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


def test_a_tool_is_called_whole_or_streamed_and_its_result_goes_back(server):
    tools = [openai.pydantic_function_tool(Place), {"type": "function", "function": {"name": "now"}}]
    fields = {"tools": tools, "max_tokens": 130, "seed": 1}
    [choice] = chat(server, tool_choice={"type": "function", "function": {"name": "Place"}}, **fields).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "Place")
    Place.model_validate_json(call.function.arguments)

    settings = {
        "tools": tools[:1],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 130,
    }
    with server.client.chat.completions.stream(model="tiny", messages=HELLO, **settings) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(streamed.function.parsed_arguments, Place)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Built"}
    [answer] = chat(server, [*HELLO, choice.message.model_dump(), result], tools=tools, max_tokens=5).choices
    assert answer.message.tool_calls is None


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"model": "another"}, 404, "model"),
        ({"max_tokens": CONTEXT}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 2000}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 70_000}]}, 413, None),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user"}]}, 400, "messages.0"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages.0.content"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"n": RUNNING + QUEUE + 1}, 400, "n"),
        ({"reasoning_effort": "huge"}, 400, "reasoning_effort"),
        ({"web_search_options": {}}, 400, "web_search_options"),
        ({"logit_bias": {"259": 1}}, 400, "logit_bias"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"tool_choice": {"type": "function"}}, 400, "tool_choice.function"),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            400,
            "response_format",
        ),
        ({"prompt": [259]}, 400, "prompt"),
        ({"prompt": [[]]}, 400, "prompt"),
        ({"prompt": "x", "suffix": "y"}, 400, "suffix"),
        ({"prompt": "x", "best_of": 3}, 400, "best_of"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_openais_form(server, fields, status, param):
    route, body = (
        ("completions", fields) if "prompt" in fields else ("chat/completions", {"messages": HELLO} | fields)
    )
    response = server.http.post(f"/v1/{route}", json=body | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (status, param, "invalid_request_error")


def test_a_body_may_have_any_unicode_encoding_but_must_be_json(server):
    def status(content):
        return server.http.post("/v1/completions", content=content).status_code

    good = json.dumps({"prompt": "é", "max_tokens": 1, "unheard_of": None}, ensure_ascii=False)
    assert [status(good.encode(encoding)) for encoding in ("utf-8-sig", "utf-16")] == [200, 200]
    bad = [
        b"",
        b"[]",
        b"{",
        b"[" * 9000,
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "\xff"}',
        b'{"prompt": "x", "top_p": NaN}',
    ]
    assert list(map(status, bad)) == [400] * len(bad)
    assert status(iter([b" " * 40_000] * 2)) == 413  # with no Content-Length


def test_bodies_with_any_field_spoilt_get_no_server_error(server):
    chance = random.Random(0)
    odd = [
        None,
        True,
        -1,
        0,
        1e300,
        2**70,
        "",
        "x",
        "\0",
        [],
        [[]],
        [None],
        [1, "a"],
        {},
        {"type": []},
        {"1": 1},
    ]
    function = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
    whole = {
        "messages": [{"role": "system", "content": [{"type": "text", "text": "a"}]}, called, *HELLO],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [1]}}},
        **dict.fromkeys(("n", "seed", "top_k", "top_p", "min_p", "temperature", "repetition_penalty"), 1),
        "stop": ["a"],
        "logit_bias": {"1": 1},
        "cache_salt": "a",
        "logprobs": True,
        "top_logprobs": 1,
    }

    def spoilt(value):
        if not isinstance(value, dict | list) or chance.random() < 0.2:
            return chance.choice(odd)
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        (changed := value.copy())[key] = spoilt(value[key])
        return changed

    bodies = [body | {"max_tokens": 2} for _ in range(300) if isinstance(body := spoilt(whole), dict)]
    assert {server.http.post("/v1/chat/completions", json=body).status_code for body in bodies} == {200, 400}


def test_all_but_health_needs_the_key(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="another").models.list()
    root = server.url.removesuffix("/v1")
    assert root.startswith("http://127.0.0.1:")
    assert [httpx2.get(f"{root}/{route}").status_code for route in ("health", "metrics")] == [200, 401]
    assert [(card.id, card.max_model_len) for card in server.client.models.list()] == [("tiny", CONTEXT)]
    assert server.client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        server.client.embeddings.create(model="tiny", input="x")


def test_a_full_queue_is_refused_and_clients_that_leave_free_their_blocks(server):
    cancelled, new = server.metric("cancelled_choices_total"), server.metric("completion_tokens_total")
    with server.send(ENDLESS | {"n": RUNNING + QUEUE - 2}), server.send(ENDLESS | {"n": 2, "stream": True}):
        server.wait_until("waiting_choices", lambda count: count >= QUEUE)
        with pytest.raises(openai.RateLimitError):
            chat(server, n=QUEUE)
    server.wait_until("cancelled_choices_total", lambda count: count > cancelled + QUEUE)
    for name in ("running_choices", "waiting_choices", "kv_held_bytes"):
        server.wait_until(name, lambda value: value == 0)
    assert server.metric("completion_tokens_total") - new < RUNNING * CONTEXT
    assert len(chat(server, n=RUNNING + QUEUE, max_tokens=1).choices) == RUNNING + QUEUE


def test_sigterm_lets_requests_finish_and_their_kv_reach_the_disk(folder, tmp_path):
    with serving.Server(folder, f"--cache-dir={tmp_path}") as own:
        stream = complete(own, max_tokens=1500, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        own.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert (own.process.wait(60), own.process.stdout.read(), own.log()) == (0, "", "")
    assert len(list(tmp_path.rglob("*.kv"))) == 1 + 24  # the prompt alone, and with its reply
