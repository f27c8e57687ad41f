"""The engine's loop, without a model."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpass.runtime.engine import Engine
from kvpass.runtime.policy import STEP_TOKENS
from kvpass.runtime.request import Request

import fake_model

BLOCK = fake_model.EXACT_BYTES


def decode(engine, request, count, between=lambda: None):
    with engine.serving([request]):
        for _ in range(count):
            engine.run([request])
            assert fake_model.text_seen(engine, request) == request.tokens
            between()
            request.tokens.append(7)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 700), st.sampled_from([None, 50, 9999])), min_size=1, max_size=4))
def test_every_token_is_scheduled_once_and_only_the_last_is_wanted(shapes):
    engine = fake_model.engine()
    requests = [Request([n] * length, max_step_tokens=most) for n, (length, most) in enumerate(shapes)]
    engine.run(requests)
    steps = engine.decoder.steps
    assert all(0 < len(step.token_ids) <= STEP_TOKENS for step in steps)
    assert sum(len(step.wanted) for step in steps) == len(requests)
    for n, (length, most) in enumerate(shapes):
        own = [[p for p, token in zip(s.positions, s.token_ids, strict=True) if token == n] for s in steps]
        assert [p for part in own for p in part] == list(range(length))
        assert max(map(len, own)) <= (most or STEP_TOKENS)


def test_a_long_prompt_does_not_stall_a_decoding_request():
    engine, long, decoding = fake_model.engine(), Request([0] * 2000), Request([1, 2])
    engine.run([decoding])
    engine.add([long])
    engine.step([long])
    decoding.tokens.append(3)
    engine.add([decoding])
    engine.step([decoding])
    assert decoding.is_ready and not long.is_ready


def test_a_turn_takes_no_longer_for_more_requests(monkeypatch):
    engine, requests = fake_model.engine(64 * BLOCK), [Request([n % 256, n // 256]) for n in range(1100)]
    looked_at, step = [], engine.step
    monkeypatch.setattr(engine, "step", lambda own: looked_at.append(len(own)) or step(own))
    engine.run(requests)
    assert all(fake_model.text_seen(engine, request) == request.tokens for request in requests)
    assert sum(looked_at) <= 4 * len(requests)


def test_a_younger_call_waits_for_the_room_that_an_older_one_holds(monkeypatch):
    monkeypatch.setattr(Engine, "patience_seconds", 600)
    engine, older, younger = fake_model.engine(3 * BLOCK), Request([1] * 100), Request([2] * 100)
    with ThreadPoolExecutor(1) as thread, engine.serving([older]):
        engine.run([older])
        theirs = thread.submit(decode, engine, younger, 5)
        with pytest.raises(TimeoutError):
            theirs.result(0.1)
        assert older.computed == 100
    theirs.result()
    assert engine.scheduler.preemptions == 0


def test_a_call_that_an_older_one_waits_for_gets_the_room_in_the_end(monkeypatch):
    monkeypatch.setattr(Engine, "patience_seconds", 0.02)
    engine = fake_model.engine(3 * BLOCK)
    with ThreadPoolExecutor(1) as thread:
        decode(
            engine,
            Request([1] * 100),
            3,
            lambda: thread.submit(decode, engine, Request([2] * 100), 2).result(),
        )


def test_a_call_within_a_callback_does_not_wait_for_its_own_thread(monkeypatch):
    monkeypatch.setattr(Engine, "patience_seconds", 600)
    engine = fake_model.engine(3 * BLOCK)
    decode(engine, Request([1] * 100), 3, lambda: decode(engine, Request([2] * 100), 2))


@pytest.mark.parametrize("windows", [(0,), (70, 0)])
def test_threads_that_outgrow_the_cache_together_all_finish(windows):
    engine, start = fake_model.engine(4 * BLOCK * len(windows), windows=windows), threading.Barrier(6)

    def work(seed):
        start.wait()
        decode(engine, Request([seed] * (20 + 20 * seed)), 90)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)
    assert engine.lookup.cache.budget.held_bytes == 0
