"""Promises 1 and 2 on tiny models."""

import copy
import types

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import kvpass

import tiny

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "phi3": {"partial_rotary_factor": 0.8},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}
OTHERS = [
    "gemma3_text",
    "phi",
    "granite",
    "gpt_neox",
    "olmo2",
    "stablelm",
    "starcoder2",
    "cohere",
    "falcon",
    "gptj",
]
BATCH = tiny.prompts(70, 1, 13)


@pytest.mark.parametrize("backend", tiny.BACKENDS)
@pytest.mark.parametrize("sizes", [{}, tiny.ODD], ids=["even", "odd"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_an_fp32_model_is_wholly_native_and_gives_the_baselines_tokens(kind, sizes, backend):
    optimized, baseline = tiny.pair(
        kind, options={"backend": backend, "strict": True}, **FAMILIES[kind] | sizes
    )
    tiny.assert_parity(optimized, baseline, BATCH)
    report = kvpass.report(optimized)
    assert (report.backend, report.fallbacks) == (backend, [])


def test_a_soft_cap_is_ignored_where_the_models_sdpa_ignores_it(monkeypatch):
    def as_in_older_releases(*arguments, softcap=None, **settings):
        return sdpa_attention_forward(*arguments, **settings)

    # As a function of transformers' own file, since a patch would fall back.
    older = types.FunctionType(as_in_older_releases.__code__, sdpa_attention_forward.__globals__)
    older.__kwdefaults__ = as_in_older_releases.__kwdefaults__
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", older)
    baseline = tiny.model("gemma2", **FAMILIES["gemma2"])
    baseline.config._attn_implementation = "sdpa"
    tiny.assert_parity(kvpass.optimize(copy.deepcopy(baseline), strict=True), baseline, BATCH)


@pytest.mark.parametrize("kind", OTHERS)
def test_other_families_need_no_code_of_their_own(kind):
    settings = {"gptj": {"rotary_dim": 8}, "gemma3_text": {"sliding_window": 9}}.get(kind, {})
    tiny.assert_parity(*tiny.pair(kind, options={"strict": True}, **settings), BATCH)


@pytest.mark.parametrize("backend", tiny.BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_16_bit_model_is_at_least_as_close_to_fp32_as_transformers(kind, dtype, backend):
    optimized, baseline = tiny.pair(kind, dtype, {"backend": backend, "strict": True}, **FAMILIES[kind])
    inputs = tiny.prompts(*[20] * 8)
    ours = tiny.detailed(optimized, inputs, max_new_tokens=16)
    with torch.no_grad():
        exact, rounded = (
            m(ours.sequences[:, :-1]).logits[:, -16:] for m in (copy.deepcopy(baseline).float(), baseline)
        )
    assert (torch.stack(ours.logits, 1) - exact).abs().mean() <= (rounded - exact).abs().mean()


@pytest.mark.parametrize("length", [8, 9, 10, 300])
def test_a_window_holds_exactly_its_keys(length):
    tiny.assert_parity(*tiny.pair("mistral", sliding_window=9), tiny.prompts(length), max_new_tokens=3)


def test_a_window_that_is_only_in_the_mask_holds_on_a_hit_of_a_shorter_prefix():
    window = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 2}
    sizes = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    optimized, baseline = tiny.pair("qwen2_moe", options={"strict": True}, **window, **sizes)
    for length in (200, 90):
        tiny.assert_parity(optimized, baseline, tiny.batch([tiny.text(200)[:length]]))
    assert tiny.reuse_of(optimized).tokens == 89
    assert [layer.window for layer in optimized.generate.current_engine().decoder.plan.layers] == [24, 0]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 32},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scaling_is_folded_into_the_table(rope):
    tiny.assert_parity(*tiny.pair(rope_parameters={"rope_theta": 1e4} | rope), BATCH)


def test_a_prompt_longer_than_one_step_is_prefilled_in_chunks():
    tiny.assert_parity(*tiny.pair(), tiny.prompts(1100, 600), max_new_tokens=3)


@pytest.mark.parametrize("backend", tiny.NATIVE_BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "gemma2", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_logits_are_the_same_bits_in_any_batch_chunking_and_thread_count(kind, dtype, backend):
    model = tiny.model(kind, dtype, **tiny.ODD, **{"sliding_window": 100} if kind == "gemma2" else {})
    kvpass.optimize(model, backend=backend, reuse="off", strict=True)
    batch = tiny.prompts(40, 290, 1)
    alone = {"input_ids": batch["input_ids"][1:2]}
    expected = tiny.logits(model, alone, max_new_tokens=5)[0]
    for threads, chunk in [(1, 1), (2, None), (3, 7), (5, 100)]:
        torch.set_num_threads(threads)
        assert torch.equal(tiny.logits(model, alone, max_new_tokens=5, prefill_chunk_size=chunk)[0], expected)
        assert torch.equal(tiny.logits(model, batch, max_new_tokens=5, prefill_chunk_size=chunk)[1], expected)

    # A generated token's successor, computed by prefill this time.
    longer = torch.cat([alone["input_ids"], expected[None, :4].argmax(-1)], dim=1)
    inputs = {"input_ids": longer, "attention_mask": torch.ones_like(longer)}
    assert torch.equal(tiny.logits(model, inputs, max_new_tokens=1)[0, 0], expected[4])
