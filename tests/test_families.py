"""Every feature on each well-known family, and on the language model inside a multimodal one."""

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
@pytest.mark.slow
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
    optimized = kvpass.optimize(copy.deepcopy(baseline), strict=True)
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


def tiny_of(kind, dtype=torch.float32):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(next(tiny_configs(kind)), dtype=dtype).eval()
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, use_cache=True)
    return model


_SLOW = ("mpt", "gpt_neo", "gpt_neox_japanese", "xglm", "trocr", "whisper", "roformer", "marian", "dbrx")
WITHOUT_THE_INTERFACES = ["bloom", "bart", *(pytest.param(kind, marks=pytest.mark.slow) for kind in _SLOW)]


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize("kind", WITHOUT_THE_INTERFACES)
def test_every_call_is_served_without_position_ids_or_the_attention_interface(kind):
    model = kvpass.optimize(copy.deepcopy(baseline := tiny_of(kind)), strict=True)
    inputs, prompt = tiny.prompts(70, 9), tiny.text(40) * 4
    tiny.assert_parity(model, baseline, inputs, num_beams=2, max_new_tokens=4)
    embeddings = baseline.get_input_embeddings()(inputs["input_ids"]).detach()
    if kind != "trocr":  # whose original code needs the ids
        tiny.assert_parity(model, baseline, {"inputs_embeds": embeddings, **inputs, "input_ids": None})

    def second_turn(made):
        first = tiny.detailed(made, inputs)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 12), value=1)
        more = {"input_ids": first.sequences, "attention_mask": mask}
        return tiny.logits(made, more, past_key_values=tiny.cache_of(first))

    torch.testing.assert_close(second_turn(model), second_turn(baseline), rtol=0, atol=1e-3)
    with torch.no_grad():
        ours, theirs = (made(torch.tensor([prompt]), logits_to_keep=3).logits for made in (model, baseline))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)

    plain = kvpass.optimize(baseline, reuse="off", speculate="off", strict=True)
    for _ in range(2):
        assert torch.equal(tiny.answer(model, prompt, 30)[1], tiny.answer(plain, prompt, 30)[1])
    assert kvpass.report(model).last.reused_tokens >= 128


def test_a_constant_that_is_joined_to_each_token_is_served():
    model = kvpass.optimize(copy.deepcopy(baseline := tiny_of("roc_bert")), strict=True)
    tiny.assert_parity(model, baseline, tiny.prompts(20, 5), use_cache=False)


def test_a_loop_over_experts_is_served_unless_it_does_more_to_a_token():
    model = kvpass.optimize(copy.deepcopy(baseline := tiny_of("dbrx")), strict=True)
    tiny.assert_parity(model, baseline, tiny.prompts(20, 5))

    mlp = baseline.transformer.blocks[1].ffn.experts.mlp

    class Clamped(type(mlp)):
        def forward(self, *args):
            return super().forward(*args).clamp(max=1e3)

    mlp.__class__ = Clamped
    with pytest.raises(kvpass.KVPassError, match="not stacks of matrices"):
        kvpass.optimize(baseline, strict=True)


@pytest.mark.parametrize("kind", WITHOUT_THE_INTERFACES)
def test_such_a_model_in_16_bits_is_as_near_to_fp32_as_its_original(kind):
    narrow, ids = tiny_of(kind, torch.bfloat16), torch.tensor([tiny.text(150)])
    with torch.no_grad():
        exact, theirs = copy.deepcopy(narrow).float()(ids).logits, narrow(ids).logits
        ours = kvpass.optimize(narrow, strict=True)(ids).logits
    assert (ours - exact).norm() < (theirs - exact).norm()
