"""Prefix reuse, as a user of `generate` meets it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import xxhash

import kvpass
from kvpass.runtime.decoder import Decoder

import tiny
from tiny import BLOCK_BYTES, KV_FORMATS, reuse_of, text


@pytest.mark.parametrize("backend", tiny.NATIVE_BACKENDS)
@pytest.mark.parametrize("kv", KV_FORMATS)
@pytest.mark.parametrize(
    ("kind", "dtype", "settings"),
    [
        ("llama", torch.bfloat16, tiny.ODD),
        ("gemma2", torch.float32, {"sliding_window": 100}),
        ("gpt2", torch.float16, {}),
    ],
)
def test_a_hit_gives_the_bits_of_a_cold_run(kind, dtype, settings, kv, backend):
    warm, cold = tiny.warm_and_cold(kind, dtype, {"kv": kv, "backend": backend}, **settings)
    long = text(330)
    tiny.answer(warm, long)
    for shared in (1, 40, 63, 64, 65, 128, 200, 256, 330):
        for prompt in (long[:shared], [*long[:shared], 2, *text(9, seed=shared)]):
            assert torch.equal(tiny.answer(warm, prompt)[1], tiny.answer(cold, prompt)[1])
            usable = min(shared, len(prompt) - 1)
            assert (usable // 64 * 64 if kv else usable) <= reuse_of(warm).tokens <= usable
            assert reuse_of(cold).tokens == 0


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_a_hit_on_the_torch_backend_agrees_with_a_cold_run(kv):
    warm, cold = tiny.warm_and_cold(options={"kv": kv, "backend": "torch"})
    tiny.answer(warm, text(300))
    prompt = text(300)[:280] + text(9, seed=1)
    torch.testing.assert_close(tiny.answer(warm, prompt), tiny.answer(cold, prompt), rtol=0, atol=0.02)
    assert reuse_of(warm).tokens == 280


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_each_turn_of_a_chat_pays_only_for_its_new_tokens(kv):
    warm, cold = tiny.warm_and_cold(options={"kv": kv})
    history = text(50)
    for turn in range(8):
        prompt = history + text(21, seed=turn + 1)
        whole, logits = tiny.answer(warm, prompt, new=16)
        assert torch.equal(logits, tiny.answer(cold, prompt, new=16)[1])
        # A reply's last token has no KV yet.
        assert reuse_of(warm).tokens == (len(history) - 1 if turn else 0)
        history = whole
    assert kvpass.cache(warm).stats().tokens == len(history) - 1


@pytest.mark.parametrize("kv", KV_FORMATS)
@pytest.mark.parametrize("shared", [30, 64, 150, 700])
def test_a_batch_computes_its_common_prefix_once(kv, shared, monkeypatch):
    warm, cold = tiny.warm_and_cold(options={"kv": kv})
    inputs = tiny.batch([text(shared) + [3 + row] * (1 + 3 * row) for row in range(6)])
    expected = tiny.logits(cold, inputs, max_new_tokens=2)
    computed, real = [], Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda *args: computed.extend(args[1].token_ids) or real(*args))
    assert torch.equal(tiny.logits(warm, inputs, max_new_tokens=2), expected)
    last = kvpass.report(warm).last
    assert last.reused_tokens == 5 * shared
    assert len(computed) == last.prompt_tokens - last.reused_tokens + 6


def test_samples_of_one_prompt_share_it_and_draw_what_transformers_draws():
    optimized, baseline = tiny.pair(options={"cache_memory": 14 * BLOCK_BYTES})
    outputs = []
    for model in (optimized, baseline):
        torch.manual_seed(3)
        outputs.append(
            model.generate(**tiny.prompts(400), do_sample=True, num_return_sequences=8, max_new_tokens=9)
        )
    assert torch.equal(*outputs)
    assert kvpass.report(optimized).last.reused_tokens == 7 * 399


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_threads_that_share_prefixes_in_a_small_cache_get_cold_answers(kv):
    warm, cold = tiny.warm_and_cold(options={"kv": kv, "cache_memory": 24 * BLOCK_BYTES})
    prompts = [text(100 + 11 * (i % 17), seed=i % 5) + text(9, seed=i) for i in range(60)]

    def answer(numbered):
        if numbered[0] % 20 == 19:
            kvpass.cache(warm).clear()
        return tiny.answer(warm, numbered[1], new=20)[1]

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(answer, enumerate(prompts)))
    assert all(
        torch.equal(ours, tiny.answer(cold, p, new=20)[1]) for ours, p in zip(together, prompts, strict=True)
    )


def test_the_report_says_why_reuse_stopped():
    model, _ = tiny.pair(options={"cache_memory": 8 * BLOCK_BYTES})

    def stop(prompt):
        tiny.answer(model, prompt, new=1)
        return reuse_of(model).tokens, reuse_of(model).stop, reuse_of(model).stop_token

    assert stop(text(150)) == (0, "new", 0)
    assert stop(text(150)) == (149, "whole", 150)
    assert stop(text(150) + [2] * 9) == (150, "new", 150)
    assert stop(text(150)[:100] + [2] * 9) == (100, "parted", 100)
    assert "100 tokens: the prompt parted from what is cached at token 100" in str(kvpass.report(model))
    assert json.loads(json.dumps(kvpass.report(model).to_dict()))["last"]["reuse"][0]["stop"] == "parted"
    assert stop([2] * 7 * 64) == (0, "parted", 0)
    assert stop(text(150)) == (64, "evicted", 64)
    assert "was evicted" in str(kvpass.report(model))


def test_the_report_names_the_token_at_which_a_prompt_parts_from_a_sealed_block():
    model, _ = tiny.pair(options={"kv": "int4"})
    tiny.answer(model, text(300))
    tiny.answer(model, text(300)[:150] + [2] * 9)
    assert (reuse_of(model).tokens, reuse_of(model).stop, reuse_of(model).stop_token) == (128, "parted", 150)


def test_salts_keep_tenants_apart():
    model, _ = tiny.pair()
    salts = [None, "", "a", "b", "a\0", "\ud800"]
    for expected in (0, 99):
        for salt in salts:
            tiny.answer(model, text(100), cache_salt=salt)
            assert reuse_of(model).tokens == expected
    with pytest.raises(kvpass.KVPassError, match="cache_salt must be one text"):
        tiny.answer(model, text(100), cache_salt=["a"])


def test_a_call_that_falls_back_may_still_pass_a_salt():
    optimized, baseline = tiny.pair()
    call = tiny.prompts(9) | {"output_hidden_states": True, "max_new_tokens": 4}
    with pytest.warns(kvpass.FallbackWarning, match="output_hidden_states"):
        ours = optimized.generate(**call, cache_salt="a")
    assert torch.equal(ours, baseline.generate(**call))


@pytest.mark.parametrize("kv", KV_FORMATS)
@pytest.mark.parametrize("addresses", [1, 4])
def test_colliding_addresses_never_serve_another_text(monkeypatch, tmp_path, kv, addresses):
    real = xxhash.xxh3_128_digest
    monkeypatch.setattr(xxhash, "xxh3_128_digest", lambda data: bytes([real(data)[0] % addresses] * 16))
    warm, cold = tiny.warm_and_cold(options={"kv": kv, "cache_dir": tmp_path})
    a, b, c = (text(64, seed) for seed in range(3))
    for number, prompt in enumerate([a + b + c, b + b + c, a + c + c, a + b + c[:9], a + a + a] * 3):
        ours = tiny.answer(warm, prompt, cache_salt=str(number))[1]
        assert reuse_of(warm).tokens == 0
        assert torch.equal(ours, tiny.answer(cold, prompt)[1])
        assert torch.equal(ours, tiny.answer(warm, prompt)[1])
        if number % 4 == 3:
            kvpass.cache(warm).clear(disk=False)


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_long_documents_do_not_flush_a_hot_system_prompt(kv):
    model, _ = tiny.pair(options={"kv": kv, "cache_memory": 16 * BLOCK_BYTES})
    system = text(192)
    for question in range(4):
        tiny.answer(model, system + text(9, seed=question + 1))
    for document in range(8):
        tiny.answer(model, text(1200 if kv else 700, seed=10 + document))
        stats = kvpass.cache(model).stats()
        assert stats.memory_bytes <= stats.memory_limit == 16 * BLOCK_BYTES
    tiny.answer(model, [*system, 2])
    assert stats.evicted_blocks > 16 and reuse_of(model).tokens == len(system)


def test_what_was_hot_long_ago_gives_way_to_what_is_used_now():
    model, _ = tiny.pair(options={"cache_memory": 8 * BLOCK_BYTES})
    for _ in range(10):
        tiny.answer(model, text(250))
    for turn in range(40):
        tiny.answer(model, text(250, seed=1 + turn % 2))
    assert reuse_of(model).tokens >= 192


@pytest.mark.parametrize("kv", ["int8", "int4"])
def test_a_quantised_prompt_is_served_in_the_least_memory_that_holds_it(kv):
    _, cold = tiny.warm_and_cold(options={"kv": kv})
    least = 2 * BLOCK_BYTES + 9 * 64 * kvpass.report(cold).kv_bytes_per_token
    tight, _ = tiny.pair(options={"kv": kv, "cache_memory": least})
    assert torch.equal(tiny.answer(tight, text(650))[1], tiny.answer(cold, text(650))[1])
    with pytest.raises(kvpass.KVPassError, match=r"704 tokens need .* but cache_memory is"):
        tiny.answer(tight, text(704))


def test_a_text_too_large_for_the_budget_is_refused_before_it_evicts_or_computes():
    model, _ = tiny.pair(options={"cache_memory": 8 * BLOCK_BYTES})
    tiny.answer(model, text(100))
    before = kvpass.cache(model).stats()
    with pytest.raises(
        kvpass.KVPassError, match=r'need 320 KiB .* is 256 KiB\. Raise cache_memory, pass kv="int8"'
    ):
        model.generate(**tiny.batch([text(300, seed=1), text(600, seed=2)]), max_new_tokens=1)
    assert kvpass.cache(model).stats() == before


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_a_returned_cache_holds_the_reused_tokens_too(kv):
    warm, cold = tiny.warm_and_cold(options={"kv": kv})
    tiny.answer(warm, text(250))
    ours, theirs = (
        tiny.cache_of(tiny.detailed(m, tiny.batch([text(250)]), max_new_tokens=7)) for m in (warm, cold)
    )
    assert reuse_of(warm).tokens >= 192 and ours.get_seq_length() == 256
    for our, their in zip(ours.layers, theirs.layers, strict=True):
        assert torch.equal(our.keys, their.keys) and torch.equal(our.values, their.values)
