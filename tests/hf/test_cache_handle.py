import json

import numpy as np
import psutil
import pytest
import torch

import kvpass

import tiny
from tiny import BLOCK_BYTES, KV_FORMATS, reuse_of, text


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        np.array,
        torch.tensor,
        lambda ids: torch.tensor([ids]),
        lambda ids: [torch.tensor(ids), [4, 5]],
        lambda ids: {"input_ids": ids, "attention_mask": [1] * len(ids)},
        lambda ids: tiny.batch([ids, text(140, seed=1)]),
    ],
)
def test_ids_in_any_usual_form_are_warmed_whole(form):
    warm, cold = tiny.warm_and_cold()
    kvpass.cache(warm).warm(form(text(100)))
    assert torch.equal(tiny.answer(warm, [*text(100), 2])[1], tiny.answer(cold, [*text(100), 2])[1])
    assert reuse_of(warm).tokens == 100


@pytest.mark.parametrize(
    ("ids", "complaint"),
    [
        ("Hello", "tokenizer"),
        (None, "tokenizer"),
        ([1.5], "tokenizer"),
        ([-1], "tokenizer"),
        ([[[1]]], "tokenizer"),
        ([{"role": "system", "content": "Hello"}], "apply_chat_template"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "shape"),
        ([], "empty"),
        ([tiny.VOCABULARY], "outside the model's vocabulary"),
        (text(300), "need 160 KiB"),
    ],
)
def test_what_cannot_be_warmed_gets_a_clear_error(ids, complaint):
    optimized, baseline = tiny.pair(options={"cache_memory": 4 * BLOCK_BYTES})
    with pytest.raises(kvpass.KVPassError, match=complaint):
        kvpass.cache(optimized).warm(ids, pin=True)
    assert kvpass.cache(optimized).stats().memory_bytes == 0
    tiny.assert_parity(optimized, baseline, tiny.prompts(200))


def test_a_cache_that_is_off_or_absent_says_so():
    with pytest.raises(kvpass.KVPassError, match="not optimized"):
        kvpass.cache(tiny.model())
    model, _ = tiny.pair(options={"reuse": "off"})
    handle = kvpass.cache(model)
    with pytest.raises(kvpass.KVPassError, match='reuse="off"'):
        handle.warm([1])
    tiny.answer(model, text(200))
    assert (handle.stats().memory_bytes, reuse_of(model).stop) == (0, "off")
    kvpass.restore(model)
    with pytest.raises(kvpass.KVPassError, match="not optimized"):
        handle.stats()


def test_a_text_past_the_length_where_positions_are_rescaled_is_not_warmed():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model, _ = tiny.pair(rope_parameters=rope, max_position_embeddings=100)
    with pytest.raises(kvpass.KVPassError, match="Warm a shorter text"):
        kvpass.cache(model).warm(text(150))


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_a_pin_outlasts_any_traffic_until_it_is_unpinned(kv):
    model, _ = tiny.pair(options={"kv": kv, "cache_memory": 8 * BLOCK_BYTES})
    handle, system = kvpass.cache(model), text(150)

    def reused_after_traffic():
        for seed in range(1, 40):
            for _ in range(3):
                tiny.answer(model, text(200, seed), new=1)
        tiny.answer(model, system + [2] * 60, cache_salt="tenant")
        return reuse_of(model).tokens

    for _ in range(2):
        handle.warm(system, pin=True, cache_salt="tenant")
    assert reused_after_traffic() == reused_after_traffic() == 150
    assert handle.stats().pinned_bytes > 2 * BLOCK_BYTES
    assert not handle.unpin(system)
    assert handle.unpin(system, cache_salt="tenant")
    assert (handle.stats().pinned_bytes, reused_after_traffic()) == (0, 0)


@pytest.mark.parametrize("kv", KV_FORMATS)
def test_a_warmed_prompt_is_reused_to_its_last_token_by_every_question(kv, tmp_path):
    model, _ = tiny.pair(options={"kv": kv, "cache_dir": tmp_path})
    kvpass.cache(model).warm(text(120))
    for question in range(4):
        tiny.answer(model, text(120) + [3 + question] * 20)
        assert reuse_of(model).tokens == 120
        if question == 2:
            kvpass.cache(model).clear(disk=False)


def test_a_refusal_also_names_what_the_whole_reply_would_need():
    model, _ = tiny.pair(options={"cache_memory": 2 * BLOCK_BYTES})
    with pytest.raises(kvpass.KVPassError, match=r"need 96 KiB.*By max_new_tokens they would need 256 KiB"):
        tiny.answer(model, text(150), new=300)
    assert len(tiny.answer(kvpass.optimize(model, cache_memory="256KiB"), text(150), new=300)[0]) == 450


def test_a_call_that_pins_leave_no_room_for_is_told_of_them():
    model, _ = tiny.pair(options={"cache_memory": 4 * BLOCK_BYTES})
    kvpass.cache(model).warm(text(192), pin=True)
    with pytest.raises(kvpass.KVPassError, match=r"need 64 KiB of KV cache, beside 96 KiB that pins.*unpin"):
        tiny.answer(model, text(100, seed=1))


def test_stats_count_and_clear_forgets():
    model, _ = tiny.pair()
    handle = kvpass.cache(model)
    handle.warm(text(100), pin=True)
    tiny.answer(model, text(100) + [2] * 50, new=1)
    stats = handle.stats()
    assert (stats.blocks, stats.memory_bytes, stats.pinned_bytes) == (4, 4 * BLOCK_BYTES, 2 * BLOCK_BYTES)
    assert (stats.prompt_tokens, stats.reused_tokens) == (250, 100)
    assert json.loads(json.dumps(stats.to_dict()))["tokens"] == 150 + 36
    assert "100 of 250 prompt tokens" in str(stats)
    handle.clear()
    assert (handle.stats().memory_bytes, handle.stats().pinned_bytes) == (0, 0)
    tiny.answer(model, text(100))
    assert reuse_of(model).tokens == 0


@pytest.mark.parametrize("kv", [None, "int4"])
def test_the_process_holds_no_more_than_the_budget_and_clear_gives_it_back(kv):
    budget, process = 48 << 20, psutil.Process()
    wide = {"num_hidden_layers": 1, "num_key_value_heads": 4, "head_dim": 512}
    model, _ = tiny.pair(options={"kv": kv, "cache_memory": budget}, **wide)
    handle = kvpass.cache(model)
    handle.warm(text(640))
    handle.clear()
    before = process.memory_info().rss
    # Short prompts fill exact blocks, and long ones sealed blocks.
    for seed, length in enumerate([60] * 60 + [640] * 40):
        handle.warm(text(length, seed))
    assert 0.8 * budget < process.memory_info().rss - before < 1.1 * budget
    handle.clear()
    assert process.memory_info().rss - before < 0.1 * budget


def test_a_changed_model_starts_with_an_empty_cache():
    optimized, baseline = tiny.pair()
    handle = kvpass.cache(optimized)
    handle.warm(tiny.prompts(100), pin=True)
    for model in (optimized, baseline):
        model.model.layers[0].self_attn.k_proj.weight.data.mul_(1.5)
    assert handle.stats().blocks == 0
    tiny.assert_parity(optimized, baseline, tiny.prompts(100))
