"""Sinks, chunks, shared KV and latents, through every feature."""

import copy
import sys

import pytest
import torch
from attention_kinds import KINDS, LATENT, MORE_KINDS
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

import kvpass
from kvpass.kernels import ops
from kvpass.runtime import decoder
from kvpass.runtime.cache.compact import basis_file, fitting, sampling
from kvpass.upstream.transformers_private import CACHE_ARGUMENT
from kvpass.weights.packed_tensor import format_of

import tiny

ALL = KINDS | MORE_KINDS
slow = pytest.mark.slow


def made(name, dtype=torch.float32, **overrides):
    kind, settings = ALL[name]
    return tiny.model(kind, dtype, **settings | overrides)


def optimized(baseline, **options):
    return kvpass.optimize(copy.deepcopy(baseline), strict=True, **options)


def plan_of(model):
    return model.generate.current_engine().decoder.plan


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize("name", [*KINDS, *(pytest.param(name, marks=slow) for name in MORE_KINDS)])
def test_it_has_the_originals_logits_and_cache_and_the_same_bits_on_a_hit_with_drafts(name):
    model, prompt = optimized(baseline := made(name)), tiny.text(35) * 4
    _, cold = tiny.answer(model, prompt, 20, prefill_chunk_size=33)
    assert torch.equal(tiny.answer(model, prompt, 20)[1], cold)
    last = kvpass.report(model).last
    assert last.reused_tokens >= 128 and last.steps < 15

    inputs = tiny.batch([prompt, prompt[:47]])
    ours, theirs = (tiny.detailed(each, inputs, max_new_tokens=6) for each in (model, baseline))
    assert torch.equal(torch.stack(ours.logits)[:, 0], cold[:6])
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=1e-3)
    for own, expected in zip(tiny.cache_of(ours).layers, tiny.cache_of(theirs).layers, strict=True):
        both = ([x if x is None else x[0] for x in (layer.keys, layer.values)] for layer in (own, expected))
        torch.testing.assert_close(*both, rtol=0, atol=1e-3)

    stored = kvpass.report(model).kv_bytes_per_token
    cached = (
        x for layer in tiny.cache_of(theirs).layers for x in (layer.keys, layer.values) if x is not None
    )
    assert stored == sum(x[0, :, 0].nbytes for x in cached)


@slow
@pytest.mark.parametrize("name", ALL)
def test_beams_scoring_and_a_cache_that_is_passed_back(name):
    model = optimized(baseline := made(name))
    inputs = tiny.prompts(70, 9)
    assert torch.equal(*(m.generate(**inputs, num_beams=3, max_new_tokens=6) for m in (model, baseline)))
    tiny.assert_near(model, baseline, 1e-4)
    turns = []
    for each in (model, baseline):
        first = tiny.detailed(each, tiny.prompts(70))
        text = torch.cat([first.sequences, torch.tensor([tiny.text(30)])], 1)
        turns.append(tiny.logits(each, tiny.batch(text.tolist()), past_key_values=tiny.cache_of(first)))
    torch.testing.assert_close(*turns, rtol=0, atol=1e-3)


@slow
@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize(
    "options", [{}, {"kv": "int8"}, {"kv": "int3", "weights": "int8"}, {"backend": "torch"}], ids=str
)
@pytest.mark.parametrize("name", ALL)
def test_in_bf16_the_disk_drafts_and_threads_change_no_bit(name, options, tmp_path):
    baseline, prompt = made(name, torch.bfloat16), tiny.text(70) * 4
    plain = optimized(baseline, reuse="off", speculate="off", **options)
    model = optimized(baseline, cache_dir=tmp_path, **options)
    tiny.assert_near(plain, baseline.float(), 0.2)
    expected = tiny.answer(plain, prompt, 20)[1]
    torch.set_num_threads(3)
    for _ in range(2):
        actual = tiny.answer(model, prompt, 20)[1]
        assert torch.equal(actual, expected) or options == {"backend": "torch"}
        kvpass.cache(model).flush()
        kvpass.cache(model).clear(disk=False)
    assert tiny.reuse_of(model).disk_tokens >= 256


@slow
@pytest.mark.parametrize("name", ALL)
def test_streamed_weights_give_the_same_bits(name, tmp_path):
    deep = {"num_hidden_layers": 6, "first_k_dense_replace": 6} if "latent" in name else {}
    tiny.assert_streams_the_same_bits(tiny.saved(made(name, **deep), tmp_path))


@slow
@pytest.mark.parametrize("name", KINDS)
def test_a_compact_prefix_gives_nearly_the_cold_logits(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "TEXTS", 6)
    monkeypatch.setattr(sampling, "LENGTH", 128)
    monkeypatch.setattr(fitting.Fit.basis, "__defaults__", (1.5,))
    monkeypatch.setattr(basis_file, "_path", lambda name: tmp_path / "bases" / f"{name.hex()}.safetensors")
    model = optimized(made(name), cache_codec="compact", cache_dir=tmp_path)
    cold = tiny.answer(model, tiny.text(400), 1)[1]
    kvpass.cache(model).flush()
    kvpass.cache(model).clear(disk=False)
    assert 0 < (tiny.answer(model, tiny.text(400), 1)[1] - cold).norm() < 0.1 * cold.norm()


@slow
@pytest.mark.parametrize("name", ["sinks", "shared", "latent", "interleaved latent"])
def test_borrowed_chunks_that_are_all_but_recomputed_give_the_cold_logits(name):
    model = optimized(baseline := made(name), reuse="chunks", recompute=0.99)
    first, second = tiny.text(150, seed=1), tiny.text(150, seed=2)
    tiny.answer(model, first + second)
    ours, theirs = (tiny.answer(each, [5, *second, *first, 6], 1)[1] for each in (model, baseline))
    assert tiny.reuse_of(model).approximate_tokens and (ours - theirs).norm() < 0.05 * theirs.norm()


@slow
def test_a_moved_latent_is_that_of_a_cold_run_where_it_depends_on_no_other_token():
    model = optimized(baseline := made("latent", num_hidden_layers=1), reuse="chunks", recompute=0.1)
    first, second = tiny.text(150, seed=1), tiny.text(150, seed=2)
    tiny.answer(model, first + second)
    ours, theirs = (tiny.answer(each, [5, *second, *first, 6], 1)[1] for each in (model, baseline))
    assert tiny.reuse_of(model).approximate_tokens and (ours - theirs).norm() < 1e-4 * theirs.norm()


@slow
@pytest.mark.triton
@pytest.mark.parametrize("name", KINDS)
def test_triton_serves_it(name):
    baseline = made(name).to(tiny.TRITON_DEVICE)
    tiny.assert_parity(optimized(baseline, backend="triton"), baseline, tiny.prompts(9, 3), max_new_tokens=2)


@slow
def test_a_prompts_tokens_skip_the_layers_that_only_read_kv_and_the_experts_that_they_do_not_choose():
    late = [
        i.on_wanted for i in plan_of(optimized(made("shared"))).instructions() if type(i.op) is ops.Attend
    ]
    assert late == [False, False, True, True, True]
    assert len(plan_of(optimized(made("chunks"))).ops(ops.ExpertLinear)) == 4


@slow
def test_a_latent_whose_expansion_has_a_bias_is_cached_expanded():
    baseline = tiny.model("deepseek_v3", **LATENT)
    for layer in baseline.model.layers:
        layer.self_attn.kv_b_proj.bias = torch.nn.Parameter(torch.randn(4 * 22))
    model = optimized(baseline)
    tiny.assert_near(model, baseline, 1e-4)
    assert kvpass.report(model).kv_bytes_per_token == 2 * 4 * 28 * 4


class CachingHeads(DeepseekV3Attention):
    """As remote code does."""

    def forward(self, *args, **kwargs):
        cache, twin = kwargs.pop(CACHE_ARGUMENT, None), copy.copy(self)

        def expand_kv(*latent):
            heads = self.expand_kv(*latent)
            return heads if cache is None else cache.update(*heads, self.layer_idx)

        twin.expand_kv = expand_kv
        return DeepseekV3Attention.forward(twin, *args, **kwargs)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)], ids=str)
def test_a_latent_is_expanded_for_a_model_whose_own_cache_holds_heads(dtype):
    baseline = made("interleaved latent", dtype)
    for layer in baseline.model.layers:
        layer.self_attn.__class__ = CachingHeads
    model = optimized(baseline)
    ours, theirs = (
        tiny.cache_of(tiny.detailed(m, tiny.prompts(70), max_new_tokens=1)) for m in (model, baseline)
    )
    for own, expected in zip(ours.layers, theirs.layers, strict=True):
        for x, y in (own.keys, expected.keys), (own.values, expected.values):
            assert x.shape == y.shape and x.dtype == y.dtype
            assert (x - y).norm() < (1e-5 if dtype == torch.float32 else 0.1) * y.norm()
    assert kvpass.report(model).kv_bytes_per_token == 2 * (32 + 6) * dtype.itemsize


def indexed():
    return tiny.model("deepseek_v32", **LATENT, index_topk=20, index_n_heads=2, index_head_dim=12)


@pytest.mark.parametrize("build", [indexed, pytest.param(lambda: tiny.model(sliding_window=20), marks=slow)])
def test_attention_that_leaves_out_keys_of_long_texts_is_served_for_short_ones(build):
    baseline, inputs = build(), tiny.prompts(15, 4)
    model = kvpass.optimize(copy.deepcopy(baseline))
    tiny.assert_parity(model, baseline, inputs, max_new_tokens=6, use_cache=False)
    with pytest.warns(kvpass.FallbackWarning, match="may pass 20 tokens"):
        tiny.assert_parity(model, baseline, inputs, False, max_new_tokens=7, use_cache=False)


@slow
def test_a_cache_that_would_lack_the_indexers_keys_is_left_to_the_original():
    model = kvpass.optimize(copy.deepcopy(baseline := indexed()))
    with pytest.warns(kvpass.FallbackWarning, match="layout of its own"):
        tiny.assert_parity(model, baseline, tiny.prompts(9), False, max_new_tokens=2)


@slow
def test_an_indexer_that_leaves_places_empty_falls_back(monkeypatch):
    baseline = tiny.model("deepseek_v32", **LATENT, index_topk=200, index_n_heads=2, index_head_dim=12)
    file = sys.modules[type(baseline).__module__]
    select = file.select_topk_indices
    monkeypatch.setattr(file, "select_topk_indices", lambda scores, budget: select(scores, budget - 1))
    with pytest.warns(kvpass.FallbackWarning, match="an indexer selects"):
        kvpass.optimize(baseline)


@slow
def test_queries_that_are_scaled_by_their_column_are_served_unless_pads_change_the_scale():
    model = kvpass.optimize(copy.deepcopy(baseline := made("chunks", floor_scale=30, attn_scale=1.0)))
    tiny.assert_parity(model, baseline, tiny.prompts(110))
    tiny.assert_parity(model, baseline, tiny.prompts(15, 4))
    with pytest.warns(kvpass.FallbackWarning, match="counts the pads"):
        tiny.assert_parity(model, baseline, tiny.prompts(110, 70), accelerated=False)


@slow
@pytest.mark.parametrize("name", ["latent", "shared"])
def test_layers_may_lie_on_several_devices(name, monkeypatch):
    def devices_of(bound, main):
        return [torch.device("cpu", index % 2) for index in range(len(bound.segments))]

    monkeypatch.setattr(decoder, "devices_of", devices_of)
    model = optimized(baseline := made(name))
    tiny.assert_parity(model, baseline, tiny.prompts(70, 5), prefill_chunk_size=33)
    assert len(model.generate.current_engine().decoder.backend.parts) > 1


@slow
def test_a_latent_is_absorbed_from_a_quantised_checkpoint(tmp_path):
    sizes = {"kv_lora_rank": 64, "q_lora_rank": 64, "v_head_dim": 16, "intermediate_size": 128}
    baseline, texts = made("latent", initializer_range=0.05, **sizes), ["".join(map(chr, tiny.text(200)))]
    model, _ = kvpass.load(kvpass.quantize(baseline, tiny.tokenizer(), texts, tmp_path / "out"), strict=True)
    assert format_of(model.model.layers[0].self_attn.kv_b_proj.weight)
    assert kvpass.report(model).kv_bytes_per_token == 2 * (64 + 6) * 4
    tiny.assert_near(model, baseline, 0.3)
