"""Tensor parallelism. Every rank of a launched job runs these tests, side by side."""

import contextlib
import copy
import os
import random
import time

import accelerate
import hybrids
import pytest
import torch
import torch.distributed as dist
from attention_kinds import KINDS

import kvpass
from kvpass.runtime.cache import budget
from kvpass.runtime.speculation.step_costs import StepCosts

import batches
import tiny

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
TENSOR = {"parallel": "tensor", "strict": True}
HEADS = {"num_attention_heads": 2 * RANKS, "num_key_value_heads": RANKS, "hidden_size": 32 * RANKS}


def sharded(kind="llama", options=None, **overrides):
    return tiny.pair(kind, options=TENSOR | (options or {}), **HEADS | overrides)


def assert_same_on_all(value):
    values = [None] * RANKS
    dist.all_gather_object(values, value)
    assert values == [value] * RANKS


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 101}),
        ("gpt2", {"num_key_value_heads": 2 * RANKS}),
        pytest.param("gpt_neox", {"num_key_value_heads": 2 * RANKS}, marks=pytest.mark.slow),
        pytest.param("phi3", {}, marks=pytest.mark.slow),
        pytest.param("phi", {}, marks=pytest.mark.slow),
        pytest.param("qwen3", {}, marks=pytest.mark.slow),
        pytest.param("olmo2", {}, marks=pytest.mark.slow),
        ("mixtral", {}),
        pytest.param("gemma2", {"sliding_window": 16}, marks=pytest.mark.slow),
        ("opt", {"num_key_value_heads": 2 * RANKS, "ffn_dim": 200, "word_embed_proj_dim": 24}),
    ],
)
def test_any_layout_gives_the_tokens_of_one_process(kind, overrides):
    optimized, baseline = sharded(kind, **overrides)
    tiny.assert_parity(optimized, baseline, tiny.prompts(70, 5))
    alone = kvpass.report(kvpass.optimize(baseline))
    assert kvpass.report(optimized).kv_bytes_per_token * RANKS == alone.kv_bytes_per_token


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_attention_gives_the_tokens_and_the_cache_of_one_process(name):
    kind, settings = KINDS[name]
    optimized, baseline = sharded(kind, **settings)
    tiny.assert_parity(optimized, baseline, tiny.prompts(70, 5))
    caches = (tiny.cache_of(tiny.detailed(each, tiny.prompts(9))) for each in (optimized, baseline))
    torch.testing.assert_close(*(cache.layers[1].keys for cache in caches), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["generic", "torch"])
def test_other_backends(backend):
    tiny.assert_parity(*sharded(options={"backend": backend}), tiny.prompts(20))


def test_generate_batch_gives_all_ranks_the_same_replies_and_a_manager_is_refused():
    optimized, baseline = sharded(options={"cache_memory": 8 * tiny.BLOCK_BYTES})
    outputs = optimized.generate_batch(batches.PROMPTS * 2, max_new_tokens=20)
    assert batches.tokens_of(outputs) == batches.alone(baseline, batches.PROMPTS, 20) * 2
    torch.manual_seed(RANK)
    optimized.generation_config.do_sample = True
    assert_same_on_all(batches.tokens_of(optimized.generate_batch(batches.PROMPTS, max_new_tokens=5)))
    with pytest.raises(kvpass.KVPassError, match="Call generate_batch"):
        optimized.init_continuous_batching()


@pytest.mark.slow
def test_generate_batch_stays_in_step_whatever_each_ranks_clock_memory_and_cache_say(monkeypatch):
    optimized, baseline = sharded()
    noise, record = random.Random(RANK), StepCosts.record
    monkeypatch.setattr(
        StepCosts, "record", lambda costs, nodes, _: record(costs, nodes, noise.uniform(1, 1.2))
    )
    monkeypatch.setattr(budget, "free_memory", lambda _: (5 + 90 * RANK) * tiny.BLOCK_BYTES)
    for _ in range(2):
        outputs = optimized.generate_batch(batches.PROMPTS, max_new_tokens=30)
        assert batches.tokens_of(outputs) == batches.alone(baseline, batches.PROMPTS, 30)
        if RANK == 0:
            kvpass.cache(optimized).clear()


@pytest.mark.slow
def test_a_norm_after_attention_gets_all_heads():
    tiny.assert_parity(*sharded("bitnet"), tiny.prompts(20))


@pytest.mark.parametrize("weights", [None, pytest.param("int8", marks=pytest.mark.slow), "int4"])
def test_a_rank_holds_its_share_and_can_stream_it(weights):
    sizes = {
        "hidden_size": 256,
        "head_dim": 128,
        "intermediate_size": 512 * RANKS + 64,
        "num_hidden_layers": 4,
    }
    sizes |= {"initializer_range": 0.03}
    optimized, alone = sharded(options={"weights": weights}, **sizes)
    streamed = copy.deepcopy(alone)
    share, whole = (
        kvpass.report(m).weight_bytes for m in (optimized, kvpass.optimize(alone, weights=weights))
    )
    assert share <= 1.25 * whole / RANKS
    tiny.assert_near(optimized, alone, 0.03 if weights else 1e-5)

    kvpass.optimize(streamed, **TENSOR, weights=weights, weight_memory=int(0.75 * share))
    assert kvpass.report(streamed).streamed_bytes
    assert torch.equal(*(tiny.logits(m, tiny.prompts(70)) for m in (optimized, streamed)))


def test_a_returned_cache_has_all_heads():
    ours, theirs = (tiny.cache_of(tiny.detailed(m, tiny.prompts(9))) for m in sharded())
    torch.testing.assert_close(ours.layers[1].values, theirs.layers[1].values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kv", [pytest.param(None, marks=pytest.mark.slow), "int8"])
def test_reuse_batches_and_drafts_change_no_bit_whatever_each_ranks_clock_says(kv, monkeypatch):
    cold, _ = sharded(options={"kv": kv, "reuse": "off", "speculate": "off"})
    warm, _ = sharded(options={"kv": kv})
    noise, record = random.Random(RANK), StepCosts.record
    monkeypatch.setattr(
        StepCosts, "record", lambda costs, nodes, _: record(costs, nodes, noise.uniform(1, 1.2))
    )
    prompt = tiny.text(50) * 3
    tiny.logits(warm, tiny.batch([prompt[:140], prompt[:9]]))
    # With this bias the text repeats itself, and drafts are right.
    ours, theirs = (tiny.answer(m, prompt, 60, sequence_bias={(7,): 6.0})[1] for m in (warm, cold))
    assert torch.equal(ours, theirs)
    last = kvpass.report(warm).last
    assert last.reused_tokens >= 128 and last.steps < 50
    assert_same_on_all((last.reused_tokens, last.steps, ours.tolist()))


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"output_hidden_states": True}])
def test_ranks_with_different_seeds_sample_what_the_first_would(settings):
    optimized, baseline = sharded(options={"strict": False})
    call = tiny.prompts(9, 4) | {"do_sample": True, "max_new_tokens": 20} | settings
    torch.manual_seed(RANK)
    with (
        pytest.warns(kvpass.FallbackWarning)
        if "output_hidden_states" in settings
        else contextlib.nullcontext()
    ):
        ours = optimized.generate(**call)
    torch.manual_seed(0)
    assert torch.equal(ours, baseline.generate(**call))


def test_the_first_rank_chooses_and_stops():
    optimized, _ = sharded()
    favourite = {(5 + RANK,): 99.0}

    def stop(ids, scores):
        time.sleep(0.01 * RANK)
        return torch.tensor([ids.shape[1] >= 12 - 2 * RANK])

    output = optimized.generate(
        **tiny.prompts(8), max_new_tokens=20, sequence_bias=favourite, stopping_criteria=[stop]
    )
    assert output[0, 8:].tolist() == [5] * 4


def test_ranks_with_different_free_memory_evict_the_same(monkeypatch):
    optimized, baseline = sharded()
    monkeypatch.setattr(budget, "free_memory", lambda _: (3 + 90 * RANK) * tiny.BLOCK_BYTES)
    for seed in (0, 1, 2, 3, 4, 5, 0, 5):
        tiny.assert_parity(optimized, baseline, tiny.prompts(70, seed=seed))
    stats = kvpass.cache(optimized).stats()
    assert stats.evicted_blocks
    assert_same_on_all(stats)


def test_a_block_on_disk_counts_only_if_all_ranks_have_theirs(tmp_path):
    optimized, baseline = sharded(options={"cache_dir": tmp_path})
    cache, prompt = kvpass.cache(optimized), tiny.prompts(150)
    for loses_files, from_disk in ((False, 0), (False, 149), (RANK == 1, 0)):
        cache.flush()
        cache.clear(disk=loses_files)
        tiny.assert_parity(optimized, baseline, prompt)
        assert tiny.reuse_of(optimized).disk_tokens == from_disk


@pytest.mark.slow
def test_a_hybrids_state_on_disk_counts_only_if_all_ranks_have_theirs(tmp_path):
    optimized, baseline = sharded("qwen3_5_text", {"cache_dir": tmp_path}, **hybrids.SETTINGS["qwen3_5_text"])
    cache, prompt = kvpass.cache(optimized), tiny.prompts(150)
    for loses_files, from_disk in ((False, 0), (False, 128), (RANK == 1, 0)):
        cache.flush()
        cache.clear(disk=loses_files)
        tiny.assert_parity(optimized, baseline, prompt)
        assert tiny.reuse_of(optimized).disk_tokens == from_disk


def test_a_cache_that_one_rank_has_cleared_is_cleared_on_all():
    optimized, baseline = sharded()
    tiny.assert_parity(optimized, baseline, tiny.prompts(70))
    if RANK == 0:
        kvpass.cache(optimized).clear()
    tiny.assert_parity(optimized, baseline, tiny.prompts(70))
    assert tiny.reuse_of(optimized).tokens == 0


def test_different_prompts_are_refused_and_the_next_call_works():
    optimized, baseline = sharded()
    with pytest.raises(kvpass.KVPassError, match="serving prompts, but not the same"):
        optimized.generate(**tiny.prompts(9, seed=RANK), max_new_tokens=3)
    tiny.assert_parity(optimized, baseline, tiny.prompts(9))


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_on_one_rank_ends_the_call_on_all_and_the_next_works(failing):
    optimized, baseline = sharded()

    def processor(ids, scores):
        return scores * (1 / (ids.shape[1] < 12 or failing != RANK))

    expected = (
        (ZeroDivisionError, None) if failing == RANK else (kvpass.KVPassError, f"Rank {failing} has raised")
    )
    with pytest.raises(expected[0], match=expected[1]):
        optimized.generate(**tiny.prompts(9), max_new_tokens=9, logits_processor=[processor])
    tiny.assert_parity(optimized, baseline, tiny.prompts(9))


def test_an_error_on_all_ranks_keeps_the_cache():
    optimized, baseline = sharded()
    kvpass.cache(optimized).warm(tiny.text(70), pin=True)
    with pytest.raises(kvpass.KVPassError, match="outside the model's vocabulary"):
        optimized.generate(torch.tensor([[999]]), max_new_tokens=2)
    tiny.assert_parity(optimized, baseline, tiny.batch([tiny.text(70)]))
    assert tiny.reuse_of(optimized).tokens == 69


def test_heads_that_do_not_divide_are_refused_by_name():
    made = tiny.model(num_attention_heads=5 * RANKS, num_key_value_heads=5, hidden_size=10 * RANKS)
    with pytest.raises(
        kvpass.KVPassError, match=rf"{RANKS} ranks do not divide num_key_value_heads=5\. Launch 5"
    ):
        kvpass.optimize(made, **TENSOR)
    assert "generate" not in vars(made)
    # Its config has no such field.
    made = tiny.model("gpt_bigcode", **HEADS)
    made.config.num_key_value_heads = None
    with pytest.raises(kvpass.KVPassError, match="num_key_value_heads=1"):
        kvpass.optimize(made, **TENSOR)


@pytest.mark.slow
def test_a_loaded_model_verifies(tmp_path):
    # transformers saves on the first rank only.
    dist.broadcast_object_list(
        folder := [tiny.saved(tiny.model(**HEADS, tie_word_embeddings=True), tmp_path)]
    )
    assert kvpass.verify(*kvpass.load(folder[0], **TENSOR), prompts=["Once upon a time"]).ok


@pytest.mark.slow
def test_a_model_with_a_device_map_is_refused(tmp_path):
    offloaded = accelerate.disk_offload(tiny.model(**HEADS), tmp_path, execution_device="cpu")
    with pytest.raises(kvpass.KVPassError, match="Load it with no device_map"):
        kvpass.optimize(offloaded, **TENSOR)


@pytest.mark.slow
def test_a_change_on_one_rank_compiles_again_on_all():
    optimized, baseline = sharded()
    if RANK == 0:
        optimized.config.note = "changed"
        assert kvpass.cache(optimized).stats().tokens == 0
    tiny.assert_parity(optimized, baseline, tiny.prompts(9))


def test_ranks_with_different_weights_are_refused():
    with pytest.raises(kvpass.KVPassError, match="sharding a model, but not the same"):
        sharded(seed=RANK)


def test_a_rank_that_cannot_load_ends_the_others_call(tmp_path):
    dist.broadcast_object_list(folder := [tiny.saved(tiny.model(**HEADS), tmp_path)])
    with pytest.raises(kvpass.KVPassError, match="missing" if RANK == 1 else "Rank 1 has raised"):
        kvpass.load(tmp_path / "missing" if RANK == 1 else folder[0], **TENSOR)


@pytest.mark.slow
def test_embeddings_are_served_and_chunks_are_repaired_alike_on_all_ranks():
    optimized, alone = sharded(options={"reuse": "chunks", "recompute": 0.5}, num_hidden_layers=3)
    width = alone.config.hidden_size
    tiny.assert_parity(optimized, alone, {"inputs_embeds": torch.randn(1, 9, width)})
    kvpass.optimize(alone, reuse="chunks", recompute=0.5)
    for text in (tiny.text(150), [5, *tiny.text(150)]):
        tiny.assert_parity(optimized, alone, tiny.batch([text]))
    assert tiny.reuse_of(optimized).recomputed_tokens
