import json

import pytest
import torch

import kvpass
from kvpass.runtime.decoder import Decoder

import tiny


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.tokenizer()


def distort(monkeypatch, change):
    original = Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda *args: change(original(*args)))


def test_an_fp32_model_is_judged_by_its_tokens(tokenizer):
    verdict = kvpass.verify(tiny.pair()[0], tokenizer)
    assert verdict.ok and "32 tokens identical" in str(verdict)
    assert all(
        c["accelerated"] and c["repeatable"] for c in json.loads(json.dumps(verdict.to_dict()))["comparisons"]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_judged_by_its_distance_from_fp32(tokenizer, dtype):
    optimized, baseline = tiny.pair("gemma2", dtype)
    verdict = kvpass.verify(optimized, tokenizer, ["Hello", [{"role": "user", "content": "Hi"}]])
    assert verdict.ok and all(0 < c.error < c.baseline_error for c in verdict.comparisons)
    assert all(parameter.dtype == dtype for parameter in optimized.parameters())
    against_a_copy = kvpass.verify(optimized, tokenizer, "Hello", baseline.float())
    assert against_a_copy.comparisons[0].error == pytest.approx(verdict.comparisons[0].error, rel=1e-3)


def test_transformers_own_error_is_taken_at_the_positions_of_generate(tokenizer):
    optimized, _ = tiny.pair("roberta", torch.float16, is_decoder=True)
    assert kvpass.verify(optimized, tokenizer, "Hello").comparisons[0].baseline_error < 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wrong_logits_fail_and_show_the_first_token_with_its_margin(tokenizer, monkeypatch, dtype):
    optimized, _ = tiny.pair(dtype=dtype)
    distort(monkeypatch, lambda logits: logits + 100 * (torch.arange(tiny.VOCABULARY) == ord("x")))
    verdict = kvpass.verify(optimized, tokenizer, "Hello")
    difference = verdict.comparisons[0].difference
    assert not verdict.ok and "FAILED" in str(verdict)
    assert (difference.index, difference.token) == (0, "x") and difference.margin > 0.01


def test_a_near_tie_is_shown_but_excused(tokenizer, monkeypatch):
    model = tiny.model()
    head = model.lm_head.weight.data
    head[1::2] = head[:-1:2]  # each odd token ties with the one before it
    head[-1] = 0
    kvpass.optimize(model)
    distort(monkeypatch, lambda logits: logits + 1e-5 * torch.arange(tiny.VOCABULARY))
    verdict = kvpass.verify(model, tokenizer, "Hello")
    assert verdict.ok and verdict.comparisons[0].difference.margin <= 1e-4


def test_logits_that_change_between_runs_fail(tokenizer, monkeypatch):
    optimized, _ = tiny.pair()
    distort(monkeypatch, lambda logits: logits + 1e-5 * torch.rand(logits.shape))
    verdict = kvpass.verify(optimized, tokenizer, "Hello")
    assert not verdict.ok and "second run" in str(verdict)


@pytest.mark.parametrize(
    ("prompts", "complaint"), [([], "no prompts"), ([""], "empty"), ([5], "must be a text")]
)
def test_bad_prompts_are_refused(tokenizer, prompts, complaint):
    with pytest.raises(kvpass.KVPassError, match=complaint):
        kvpass.verify(tiny.pair()[0], tokenizer, prompts)


def test_the_verdict_fails_when_nothing_ran_on_kvpass(tokenizer):
    with pytest.warns(kvpass.FallbackWarning):
        optimized, _ = tiny.pair(is_causal=False)
    verdict = kvpass.verify(optimized, tokenizer, "Hello")
    assert not verdict.ok and "nothing ran on kvpass" in verdict.rule and "not causal" in verdict.rule


def test_the_verdict_fails_when_one_prompt_fell_back(tokenizer):
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    optimized, _ = tiny.pair(rope_parameters=dynamic, max_position_embeddings=32)
    assert kvpass.verify(optimized, tokenizer, "Hello", max_new_tokens=4).ok
    with pytest.warns(kvpass.FallbackWarning):
        verdict = kvpass.verify(optimized, tokenizer, ["Hello", "Hello" * 7], max_new_tokens=4)
    assert not verdict.ok and "only 1 of 2 prompts ran on kvpass" in verdict.rule


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_each_prompt_is_run_cold_and_on_a_hit_and_the_users_cache_is_kept(tokenizer, backend):
    optimized, _ = tiny.pair(options={"backend": backend})
    kvpass.cache(optimized).warm(tokenizer("Hello there"), pin=True)
    for run in (1, 2):
        assert kvpass.verify(optimized, tokenizer, "Hello there").ok
        stats = kvpass.cache(optimized).stats()
        assert stats.reused_tokens == 10 * run and stats.pinned_bytes


@pytest.mark.parametrize("kv", ["int8", "int4"])
def test_a_lossy_cache_is_judged_by_its_divergence(tokenizer, monkeypatch, kv):
    optimized, _ = tiny.pair(options={"kv": kv}, initializer_range=0.1)
    verdict = kvpass.verify(optimized, tokenizer)
    assert verdict.ok and verdict.comparisons[-1].divergence > 1e-7 and "is lossy" in str(verdict)
    distort(monkeypatch, lambda logits: 2 * logits)
    assert not kvpass.verify(optimized, tokenizer).ok


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"weights": "int4", "kv": "int4"}, {"kv": "int8"}])
def test_a_lossy_option_is_reported_with_perplexity_divergence_and_agreement(
    tokenizer, monkeypatch, tmp_path, options
):
    original = tiny.model(initializer_range=0.05)
    optimized, _ = kvpass.load(tiny.saved(original, tmp_path), **options)
    prompt = "The same few words, again and again. " * 5
    verdict = kvpass.verify(optimized, tokenizer, prompt, max_new_tokens=4)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    assert verdict.ok and verdict.divergence > 0 and 0.5 < verdict.top1_agreement <= 1
    assert verdict.baseline_perplexity == pytest.approx(original(ids, labels=ids).loss.exp().item(), rel=1e-4)
    assert 0 < abs(verdict.perplexity / verdict.baseline_perplexity - 1) < 0.05
    assert all(word in str(verdict) for word in ("perplexity", "KL divergence", "top-1"))
    json.dumps(verdict.to_dict())
    distort(monkeypatch, lambda logits: 10 * logits)
    assert not kvpass.verify(optimized, tokenizer, prompt, max_new_tokens=4).ok


def test_rounded_weights_without_a_checkpoint_need_a_baseline(tokenizer):
    optimized, baseline = tiny.pair(options={"weights": "int8"}, initializer_range=0.1)
    with pytest.raises(kvpass.KVPassError, match="baseline="):
        kvpass.verify(optimized, tokenizer, "Hello")
    assert kvpass.verify(optimized, tokenizer, "H", baseline, max_new_tokens=4).ok


@pytest.mark.parametrize("kv", [None, "int8"])
def test_what_chunks_and_the_codec_cost_is_measured_on_the_prompts_that_are_long_enough(tokenizer, kv):
    def costs(prompts, recompute):
        options = {"reuse": "chunks", "recompute": recompute, "cache_codec": "compact", "kv": kv}
        verdict = kvpass.verify(
            kvpass.optimize(tiny.model(), **options), tokenizer, prompts, max_new_tokens=4
        )
        assert all(str(own) in str(verdict) for own in verdict.approximations)
        return json.loads(json.dumps(verdict.to_dict()))["approximations"], str(verdict)

    text = tokenizer.decode(tiny.text(300))
    (chunks, codec), _ = costs(["Hello", text], 0.1)
    assert (chunks["prompts"], codec["prompts"]) == (1, 1) and codec["approximate_tokens"] % 64 == 0
    assert all(own["divergence"] > 1e-4 and own["approximate_tokens"] > 128 for own in (chunks, codec))
    assert costs([text], 0.999)[0][0]["divergence"] == 0
    assert "not measured" in costs(["Hello"], 0.1)[1]
