"""The tier between a GPU's memory and the disk, here with the CPU in the GPU's place."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvpass
from kvpass.runtime import setup as cache_setup

import tiny

FOUR_BLOCKS = {"cache_memory": 4 * tiny.BLOCK_BYTES}


@pytest.fixture(autouse=True)
def host_tier(monkeypatch):
    monkeypatch.setattr(cache_setup, "_has_own_memory", lambda device: True)


def flood(model, texts):
    for seed in range(1, texts + 1):
        tiny.answer(model, tiny.text(190, seed))


@pytest.mark.parametrize("kv", tiny.KV_FORMATS)
def test_an_evicted_text_comes_back_to_the_token_with_its_bits(kv):
    model, cold = tiny.warm_and_cold(options=FOUR_BLOCKS | {"kv": kv})
    tiny.answer(model, tiny.text(180))
    flood(model, 2)
    assert kvpass.cache(model).stats().host_bytes > 0
    prompt = [*tiny.text(180)[:170], 2, 2]
    assert torch.equal(tiny.answer(model, prompt)[1], tiny.answer(cold, prompt)[1])
    assert (tiny.reuse_of(model).tokens, tiny.reuse_of(model).disk_tokens) == (170, 0)


@pytest.mark.parametrize("with_disk", [False, True])
def test_it_keeps_to_its_limit_and_what_it_drops_is_left_to_the_disk(tmp_path, with_disk):
    model, _ = tiny.pair(options=FOUR_BLOCKS | ({"cache_dir": tmp_path} if with_disk else {}))
    _, first = tiny.answer(model, tiny.text(180))
    flood(model, 8)
    stats = kvpass.cache(model).stats()
    assert stats.host_bytes == stats.host_limit == 4 * stats.memory_limit and "host" in str(stats)
    assert torch.equal(tiny.answer(model, tiny.text(180))[1], first)
    assert tiny.reuse_of(model).tokens == tiny.reuse_of(model).disk_tokens == 179 * with_disk


def test_neither_another_salt_nor_a_cleared_cache_finds_its_blocks():
    model, _ = tiny.pair(options=FOUR_BLOCKS)
    tiny.answer(model, tiny.text(180))
    flood(model, 2)
    tiny.answer(model, tiny.text(180), cache_salt="other")
    assert tiny.reuse_of(model).tokens == 0
    kvpass.cache(model).clear()
    assert kvpass.cache(model).stats().host_bytes == 0
    tiny.answer(model, tiny.text(180))
    assert tiny.reuse_of(model).tokens == 0


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kv=st.sampled_from([None, "int4"]),
    calls=st.lists(
        st.tuples(st.integers(0, 3), st.integers(1, 190), st.integers(0, 9)), min_size=8, max_size=16
    ),
)
def test_any_run_of_calls_gives_the_cold_bits(kv, calls):
    model, cold = tiny.warm_and_cold(options=FOUR_BLOCKS | {"kv": kv})
    for seed, shared, own in calls:
        prompt = tiny.text(190, seed)[:shared] + [2] * own
        assert torch.equal(tiny.answer(model, prompt)[1], tiny.answer(cold, prompt)[1])
