"""Layers with a window release the blocks behind it."""

import pytest
import torch
from transformers import DynamicCache

import kvpass
from kvpass.upstream.transformers_private import CACHE_ARGUMENT

import tiny
from tiny import BLOCK_BYTES, KV_FORMATS, reuse_of, text

WINDOW = 128
LONG = text(20 * WINDOW)
SETTINGS = {"sliding_window": WINDOW, "max_position_embeddings": 4096}


def in_one_window(kind="mistral", blocks=3, **options):
    """With room for a window and the block that is being written."""
    return tiny.warm_and_cold(kind, options={"cache_memory": int(blocks * BLOCK_BYTES)} | options, **SETTINGS)


def assert_cold_bits(warm, cold, prompt):
    assert torch.equal(tiny.answer(warm, prompt)[1], tiny.answer(cold, prompt)[1])


@pytest.mark.parametrize("options", [{}, {"reuse": "off"}, {"backend": "torch"}], ids=str)
def test_a_text_of_twenty_windows_needs_the_kv_of_one(options):
    options = options | {"cache_memory": 3 * BLOCK_BYTES}
    optimized, baseline = tiny.pair("mistral", options=options, **SETTINGS)
    tiny.assert_parity(optimized, baseline, tiny.batch([LONG]), max_new_tokens=70)
    assert optimized.generate.batcher(1).longest_text > 10**6


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_its_end_still_hits_and_a_shorter_prefix_is_computed_again(kv):
    warm, cold = in_one_window(blocks=5, kv=kv)
    assert_cold_bits(warm, cold, whole := tiny.answer(warm, LONG)[0])
    assert reuse_of(warm).tokens == len(whole) - 1
    assert_cold_bits(warm, cold, LONG[:700])
    assert (reuse_of(warm).tokens, reuse_of(warm).stop) == (0, "evicted")
    assert_cold_bits(warm, cold, [*LONG[:700], 5])
    assert reuse_of(warm).tokens == 700


def test_blocks_behind_the_window_are_found_until_they_are_evicted():
    warm, cold = in_one_window(blocks=99)
    tiny.answer(warm, LONG)
    for length in (30, 700, 2000):
        assert_cold_bits(warm, cold, LONG[:length])
        assert reuse_of(warm).tokens == length - 1


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_where_only_some_layers_slide_the_others_keep_the_whole_text(kv):
    warm, cold = in_one_window("gemma2", blocks=(41 + 3) / 2, kv=kv)
    assert_cold_bits(warm, cold, LONG)
    assert_cold_bits(warm, cold, [*LONG, 5])
    assert reuse_of(warm).tokens == len(LONG)


@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
@pytest.mark.parametrize("kv", [None, "int8"])
def test_blocks_that_are_evicted_before_their_text_ends_reach_the_disk(kind, kv, tmp_path):
    warm, cold = in_one_window(kind, blocks=8 if kind == "gemma2" else 3, kv=kv, cache_dir=tmp_path)
    tiny.answer(warm, LONG[:800])
    kvpass.cache(warm).flush()
    kvpass.cache(warm).clear(disk=False)
    assert_cold_bits(warm, cold, LONG[:790])
    assert reuse_of(warm).disk_tokens == 789


def test_a_text_that_comes_partly_from_a_tier_and_partly_from_memory_is_cached_on(monkeypatch):
    monkeypatch.setattr("kvpass.runtime.setup._has_own_memory", lambda device: True)
    warm, cold = in_one_window(blocks=10)
    # The first three blocks leave, and the fourth, which is used twice, stays.
    for earlier in (LONG[:600], LONG[:330], text(200, seed=1)):
        tiny.answer(warm, earlier)
    for reused in (270, 369):
        assert_cold_bits(warm, cold, LONG[:270] + text(100, seed=2))
        assert reuse_of(warm).tokens == reused


def test_a_pin_holds_one_window():
    warm, cold = in_one_window(blocks=7)
    kvpass.cache(warm).warm(LONG[:1000], pin=True)
    assert kvpass.cache(warm).stats().pinned_bytes == 3 * BLOCK_BYTES
    tiny.answer(warm, text(900, seed=1))
    assert_cold_bits(warm, cold, [*LONG[:1000], 5])
    assert reuse_of(warm).tokens == 1000


@pytest.mark.parametrize("make", [lambda model: None, lambda model: DynamicCache()], ids=["sliding", "whole"])
def test_a_returned_cache_has_all_that_transformers_would_keep(make):
    models, inputs = tiny.pair("gemma2", options={"strict": True}, **SETTINGS), tiny.batch([LONG[:500]])
    ours, theirs = (tiny.cache_of(tiny.detailed(m, inputs, **{CACHE_ARGUMENT: make(m)})) for m in models)
    for our, their in zip(ours.layers, theirs.layers, strict=True):
        torch.testing.assert_close((our.keys, our.values), (their.keys, their.values), rtol=0, atol=1e-3)


@pytest.mark.usefixtures("cheap_nodes")
def test_drafts_and_beams_slide_too():
    draft = tiny.model("mistral", sliding_window=20)
    options = {"speculate": draft, "cache_memory": 8 * BLOCK_BYTES}
    optimized, baseline = tiny.pair("mistral", options=options, sliding_window=24)
    tiny.assert_parity(optimized, baseline, tiny.prompts(100), max_new_tokens=170)
    assert kvpass.report(optimized).last.tokens_per_step > 1
    tiny.assert_parity(optimized, baseline, tiny.prompts(180), num_beams=3, max_new_tokens=20)
