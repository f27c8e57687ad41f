"""Mixtures of experts, with every way of storing their weights."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

import kvpass
from benchmarks.tiny_configs import tiny_configs
from kvpass.runtime.scoring import score
from kvpass.weights.packed_tensor import PackedTensor

import tiny

MIXTRAL = {"kind": "mixtral", "num_local_experts": 4}
QWEN = {"kind": "qwen3_moe", "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
TRANSPOSED = {"kind": "aria_text", "moe_num_experts": 4, "moe_topk": 2}
GROUPED = {
    "kind": "deepseek_v3",
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "kv_lora_rank": 24,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 8,
    "v_head_dim": 12,
    "num_key_value_heads": 4,
}


def stacks_of(model):
    return [parameter for parameter in model.parameters() if parameter.dim() == 3]


@pytest.mark.parametrize("backend", [*tiny.BACKENDS, pytest.param("triton", marks=pytest.mark.triton)])
def test_every_backend_gives_the_baselines_logits(backend):
    device = tiny.TRITON_DEVICE if backend == "triton" else "cpu"
    options = {"backend": backend, "strict": True, "speculate": "off"}
    optimized, baseline = tiny.pair(**QWEN, options=options, device=device, norm_topk_prob=True)
    tiny.assert_parity(optimized, baseline, tiny.prompts(9, 4), max_new_tokens=3)


def test_experts_that_no_token_chooses_are_never_read():
    optimized, baseline = tiny.pair(**QWEN | {"num_experts": 16}, options={"strict": True})
    engine, ids = optimized.generate.current_engine(), tiny.text(3)
    before = score(engine, ids)
    routed = baseline(torch.tensor([ids]), output_router_logits=True).router_logits
    for layer, scores in zip(optimized.model.layers, routed, strict=True):
        idle = sorted(set(range(16)) - set(scores.topk(3).indices.flatten().tolist()))
        for stack in stacks_of(layer):
            stack.data[idle] = torch.nan
    assert torch.equal(score(engine, ids), before)


def test_a_router_with_groups_is_native_beside_latent_attention():
    optimized, baseline = tiny.pair(**GROUPED, options={"strict": True})
    tiny.assert_parity(optimized, baseline, tiny.prompts(70, 4), use_cache=False)


def test_a_router_with_groups_is_native_at_its_published_sizes():
    sizes = {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
    baseline = tiny.model(**GROUPED | sizes | {"moe_intermediate_size": 8})
    baseline.model.layers[1].mlp.gate.e_score_correction_bias.normal_(std=0.1)
    optimized = kvpass.optimize(copy.deepcopy(baseline), strict=True)
    tiny.assert_parity(optimized, baseline, tiny.prompts(70, 4), use_cache=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["phimoe", "longcat_flash", "ergo", "gpt_oss", "xmod", "gemma3n_text", "apertus", "laguna"]
)
def test_models_with_small_ops_of_their_own_are_wholly_native(kind):
    torch.manual_seed(0)
    baseline = AutoModelForCausalLM.from_config(next(tiny_configs(kind)), dtype=torch.float32).eval()
    optimized = kvpass.optimize(copy.deepcopy(baseline), strict=True)
    tiny.assert_parity(optimized, baseline, tiny.prompts(20, 5), use_cache=False, eos_token_id=None)
    kvpass.optimize(baseline.bfloat16(), weights="int8", strict=True)


@pytest.mark.parametrize("seed", range(2))
def test_a_near_tie_between_experts_in_16_bits_does_not_fail_the_self_check(seed):
    optimized = kvpass.optimize(tiny.model(**MIXTRAL, dtype=torch.bfloat16, seed=seed), strict=True)
    tiny.assert_near(optimized, tiny.model(**MIXTRAL, dtype=torch.bfloat16, seed=seed).float(), 0.3)


@pytest.mark.parametrize("settings", [MIXTRAL, TRANSPOSED], ids=["mixtral", "transposed"])
def test_weights_packs_the_experts_and_the_original_code_still_runs_on_them(settings):
    packed, baseline = tiny.pair(
        **settings, options={"weights": "int8", "strict": True}, initializer_range=0.05
    )
    assert all(isinstance(stack, PackedTensor) for stack in stacks_of(packed))
    assert kvpass.report(packed).weight_bytes < 0.35 * sum(p.nbytes for p in baseline.parameters())
    tiny.assert_near(packed, baseline, 0.1)

    ids, restored = torch.tensor([tiny.text(20)]), kvpass.restore(copy.deepcopy(packed))
    assert [stack.shape for stack in stacks_of(restored)] == [stack.shape for stack in stacks_of(baseline)]
    for implementation in ("eager", "batched_mm", "grouped_mm"):
        packed.set_experts_implementation(implementation)
        torch.testing.assert_close(packed.forward(ids).logits, restored(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("settings", [QWEN, TRANSPOSED], ids=["qwen", "transposed"])
def test_streamed_experts_give_the_same_bits(settings, tmp_path):
    tiny.assert_streams_the_same_bits(tiny.saved(tiny.model(**settings, num_hidden_layers=4), tmp_path))


def test_a_quantised_copy_drafts_for_a_mixture():
    optimized, baseline = tiny.pair(**MIXTRAL, options={"speculate": "self", "strict": True})
    tiny.assert_parity(optimized, baseline, tiny.prompts(20))


def test_a_changed_expert_is_noticed():
    optimized, baseline = tiny.pair(**MIXTRAL, options={"strict": True})
    tiny.assert_parity(optimized, baseline, tiny.prompts(70))
    for model in (optimized, baseline):
        stacks_of(model)[0].data[2] *= -1
    tiny.assert_parity(optimized, baseline, tiny.prompts(70))
