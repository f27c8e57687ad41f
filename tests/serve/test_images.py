"""Images and adapters, with the official client, against a real process."""

import base64
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import peft
import pytest
import torch
import vision
from starlette.testclient import TestClient
from transformers import AutoModelForCausalLM

import kvpass
from kvpass.serve.access import Access
from kvpass.serve.app import make_app
from kvpass.serve.limits import Limits
from kvpass.serve.service import Service
from kvpass.serve.worker import Worker
from kvpass.text.image_files import decode_images

import serving
import tiny

pytestmark = pytest.mark.xdist_group("images")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = vision.saved_for_chat(tmp_path_factory.mktemp("model"))
    for seed in range(2):
        vision.picture(seed).save(folder / f"{seed}.png")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving.Server(folder, "--strict") as running:
        yield running
        assert running.log() == ""


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def ask(server, text, *urls, model="tiny", **fields):
    parts = [
        *({"type": "image_url", "image_url": {"url": url}} for url in urls),
        {"type": "text", "text": text},
    ]
    messages = [{"role": "user", "content": parts}]
    return server.client.chat.completions.create(
        model=model, messages=messages, max_tokens=12, temperature=0, **fields
    )


def test_each_client_gets_transformers_reply_to_its_own_images(server, folder):
    first, second = folder / "0.png", folder / "1.png"
    cases = [[first], [second], [second, first], []]
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(
            lambda own: ask(server, "What?", *(data_url(file.read_bytes()) for file in own), n=2), cases
        )
    for files, reply in zip(cases, replies, strict=True):
        assert {choice.message.content for choice in reply.choices} == {
            vision.reply(folder, ("user", *files, "What?"))
        }


def test_the_other_protocols_take_images_too(server, folder):
    url, expected = (
        data_url((file := folder / "0.png").read_bytes()),
        vision.reply(folder, ("user", folder / "0.png", "What?")),
    )
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    response = server.client.responses.create(
        model="tiny", input=[{"role": "user", "content": parts}], max_output_tokens=12, temperature=0
    )
    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(file.read_bytes()).decode(),
    }
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    body = {"messages": [{"role": "user", "content": blocks}], "max_tokens": 12, "temperature": 0}
    assert (
        response.output_text
        == server.http.post("/v1/messages", json=body).json()["content"][0]["text"]
        == expected
    )
    assert (
        server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
        == response.usage.input_tokens
    )


def test_a_stream_is_kept_alive_while_its_images_are_read(folder, monkeypatch):
    monkeypatch.setattr("kvpass.serve.exchange.KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(
        "kvpass.serve.service.decode_images", lambda files: time.sleep(0.2) or decode_images(files)
    )
    model, processor = kvpass.load(folder)
    worker, is_done = Worker(batcher := model.generate.batcher(1), 1), threading.Event()
    app = make_app(Service("tiny", model, processor, batcher, None), worker, Limits(), Access())
    with ThreadPoolExecutor(1) as pool, closing(TestClient(app, "http://localhost")) as client:
        pool.submit(worker.work_while, lambda: not is_done.is_set())
        try:
            for data, ending in (
                ((folder / "0.png").read_bytes(), "finish_reason"),
                (b"Hi", "is not an image"),
            ):
                content = [{"type": "image_url", "image_url": data_url(data)}]
                body = {"messages": [{"role": "user", "content": content}], "stream": True, "max_tokens": 2}
                assert (
                    ending in client.post("/v1/chat/completions", json=body).text.partition(": keep-alive")[2]
                )
        finally:
            is_done.set()


def test_only_the_same_image_is_a_hit(server, folder):
    urls = [data_url((folder / f"{seed}.png").read_bytes()) for seed in (0, 0, 1)]
    replies = [ask(server, "Describe it. " * 9, url, extra_body={"cache_salt": "own"}) for url in urls]
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
    assert cached == [0, replies[0].usage.prompt_tokens - 1, 0]


def test_what_is_no_image_in_the_request_gets_400_and_nothing_is_fetched(server, folder):
    image, before = (folder / "0.png").read_bytes(), server.metric('responses_total{status="200"}')
    for cause, urls in {
        "fetches nothing": [f"{server.url}/models"],
        "Image 2 is no data URL": [data_url(image), str(folder / "0.png")],
        "not valid base64": ["data:image/png;base64,é"],
        "is not an image": [data_url(b"Hello")],
        "is damaged": [data_url(image[:-400])],
        "the limit is 16": [data_url(image)] * 17,
    }.items():
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(server, "What?", *urls)
    assert server.metric('responses_total{status="200"}') == before
    assert ask(server, "What?", data_url(image)).usage.completion_tokens


def test_adapters_are_listed_as_models_and_answer_as_with_peft(tmp_path):
    base, tokenizer = tiny.saved_for_chat(tmp_path / "base"), tiny.byte_tokenizer()
    models = {
        name: AutoModelForCausalLM.from_pretrained(base) for name in ("tiny", "law.v2", str(tmp_path / "2"))
    }
    for number, name in enumerate([*models][1:], 1):
        models[name] = peft.get_peft_model(models[name], peft.LoraConfig(r=number, init_lora_weights=False))
        models[name].save_pretrained(tmp_path / str(number))
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    flags = f"--adapter=law.v2={tmp_path / '1'}", f"--adapter={tmp_path / '2'}", "--strict"
    with serving.Server(base, *flags) as server, ThreadPoolExecutor(3) as pool, torch.no_grad():
        assert [card.id for card in server.client.models.list()] == [*models]
        for name, reply in zip(
            models, pool.map(lambda name: ask(server, "Hi", model=name), models), strict=True
        ):
            ids = models[name].generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
            assert (reply.model, reply.choices[0].message.content) == (
                name,
                tokenizer.decode(ids, skip_special_tokens=True),
            )
        with pytest.raises(openai.NotFoundError, match=r"law\.v2"):
            ask(server, "Hi", model="law")
