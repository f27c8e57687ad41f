"""Every feature on each well-known family, and on the language model inside a multimodal one."""

import contextlib
import copy
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import kvpass

import tiny

_SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "tiny_configs.py"))
tiny_configs, missing_modules = _SCRIPT["tiny_configs"], _SCRIPT["missing_modules"]
WINDOW = {"sliding_window": 24}
FAMILIES = {
    **{kind: {} for kind in ("llama", "qwen2", "qwen3", "gemma", "phi", "granite", "olmo2", "stablelm")},
    **{kind: {} for kind in ("cohere", "falcon", "gpt2", "gpt_neox", "opt")},
    **dict.fromkeys(("mistral", "gemma2", "gemma3_text", "phi3", "starcoder2"), WINDOW),
    "mixtral": WINDOW,
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "smollm3": {"no_rope_layer_interval": 2},
}


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize("kind", FAMILIES)
def test_reuse_drafts_and_quantised_kv_are_native(kind):
    exact, baseline = tiny.pair(kind, options={"strict": True}, **FAMILIES[kind])
    prompt = tiny.text(50) * 4
    tiny.assert_parity(exact, baseline, tiny.batch([prompt, prompt[:70]]))

    plain = kvpass.optimize(baseline, kv="int8", reuse="off", speculate="off", strict=True)
    tiny.assert_near(plain, exact, 1e-4)  # before any block is sealed
    fast = kvpass.optimize(exact, kv="int8", strict=True)
    text, first = tiny.answer(fast, prompt, 30)
    assert torch.equal(first, tiny.answer(plain, prompt, 30)[1])
    assert torch.equal(first, tiny.answer(fast, prompt, 30)[1])
    last = kvpass.report(fast).last
    assert last.reused_tokens >= 192 and last.steps < 15 and len(text) == 230


@pytest.mark.parametrize("kind", ["llava", "gemma3", "mistral3", "gemma4", "idefics3", "qwen3_vl"])
def test_a_text_only_call_to_a_multimodal_model_is_served(kind):
    torch.manual_seed(0)
    config = next(tiny_configs(kind))
    if kind == "qwen3_vl":
        config.text_config.rope_parameters["mrope_section"] = [2, 3, 3]
    if kind == "gemma4":
        config.text_config.num_kv_shared_layers = 0  # as in its larger checkpoints; the others fall back
    baseline = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    with (
        pytest.warns(kvpass.FallbackWarning, match="no kernel")
        if kind == "gemma4"
        else contextlib.nullcontext()
    ):
        optimized = kvpass.optimize(copy.deepcopy(baseline))
    tiny.assert_parity(optimized, baseline, tiny.prompts(20, 5), use_cache=False, eos_token_id=None)


@pytest.mark.parametrize(
    ("kind", "field", "values"),
    [
        ("lfm2", "layer_types", {"conv", "full_attention"}),
        ("gemma3_text", "layer_types", {"sliding_attention", "full_attention"}),
        ("laguna", "layer_types", {"sliding_attention", "full_attention"}),
        ("cohere2_moe", "mlp_layer_types", {"dense", "sparse"}),
        ("smollm3", "no_rope_layers", {0, 1}),
    ],
)
def test_a_tiny_config_has_each_kind_of_layer(kind, field, values):
    assert set(getattr(next(tiny_configs(kind)), field)) == values


def test_a_tiny_model_that_lacks_a_kind_of_layer_is_noticed():
    config = next(tiny_configs("jamba"))
    assert not missing_modules(AutoModelForCausalLM.from_config(config))
    config.attn_layer_period, config.attn_layer_offset = 8, 4
    assert "JambaAttention" in missing_modules(AutoModelForCausalLM.from_config(config))
