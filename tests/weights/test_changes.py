"""However a model changes after `optimize`, the next call gives the new baseline's answer."""

import copy

import pytest
import torch
from torch import nn

import kvpass

import tiny

INPUTS = tiny.prompts(9)


def _load(assign):
    return lambda model: model.load_state_dict(
        tiny.model(model.config.model_type, seed=1).state_dict(), assign=assign
    )


def _each_parameter(edit):
    def change(model):
        for parameter in model.parameters():
            edit(parameter)

    return change


def _fused_optimizer_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
    model(**INPUTS, labels=INPUTS["input_ids"]).loss.backward()
    optimizer.step()


def _replace_head(model):
    model.lm_head = nn.Linear(64, tiny.VOCABULARY)


def _edit_one_norm_weight(model):
    next(p for p in model.parameters() if p.dim() == 1).data[3] += 5


def _set_data(parameter):
    parameter.data = parameter.data * 1.5


def _scale_in_numpy(parameter):
    array = parameter.detach().numpy()
    array *= 1.5


def _set_eps(model):
    for module in model.modules():
        module.eps = module.variance_epsilon = 0.5


CHANGES = {
    "load_state_dict": _load(assign=False),
    "assign": _load(assign=True),
    "edit .data": _each_parameter(lambda parameter: parameter.data.mul_(1.5)),
    "set .data": _each_parameter(_set_data),
    "numpy": _each_parameter(_scale_in_numpy),
    "fused AdamW": _fused_optimizer_step,
    "one norm weight": _edit_one_norm_weight,
    "round trip through bf16": lambda model: model.bfloat16().float(),
    "new head": _replace_head,
    "resize": lambda model: model.resize_token_embeddings(100 + tiny.VOCABULARY, mean_resizing=False),
    "an attribute": _set_eps,
}


# GPT-2's matrices are copied, and Gemma's norm weights are folded.
@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(kind, change):
    optimized, baseline = tiny.pair(kind, initializer_range=0.1)
    before = tiny.logits(optimized, INPUTS)
    for model in (optimized, baseline):
        torch.manual_seed(5)
        CHANGES[change](model)
    tiny.assert_parity(optimized, baseline, INPUTS)
    assert not torch.equal(tiny.logits(optimized, INPUTS), before)


def test_a_changed_buffer_or_config_is_noticed():
    optimized, baseline = tiny.pair("mistral", sliding_window=8)
    for change in (
        lambda m: m.model.rotary_emb.inv_freq.data.mul_(2),
        lambda m: setattr(m.config, "sliding_window", 3),
    ):
        change(optimized)
        change(baseline)
        tiny.assert_parity(optimized, baseline, INPUTS)


def test_a_change_of_dtype_is_noticed():
    optimized, baseline = tiny.pair()
    wide = kvpass.report(optimized).kv_bytes_per_token
    fresh = kvpass.optimize(baseline.bfloat16())
    assert torch.equal(tiny.logits(optimized.bfloat16(), INPUTS), tiny.logits(fresh, INPUTS))
    assert kvpass.report(optimized).kv_bytes_per_token == wide // 2


def test_frequencies_that_a_cast_has_rounded_share_no_kv_with_those_that_loading_keeps(tmp_path):
    loaded = tiny.model(dtype=torch.bfloat16)
    cast = copy.deepcopy(loaded).bfloat16()
    for model in (loaded, cast):
        tiny.detailed(kvpass.optimize(model, cache_dir=tmp_path), tiny.prompts(200))
        kvpass.cache(model).flush()
        assert kvpass.report(model).last.reused_tokens == 0
    assert not torch.equal(*(tiny.logits(model, tiny.prompts(200)) for model in (loaded, cast)))


def test_new_values_need_no_new_capture(captures):
    optimized, _ = tiny.pair()
    CHANGES["edit .data"](optimized)
    optimized.generate(**INPUTS, max_new_tokens=2)
    assert len(captures) == 1


def test_a_model_made_in_inference_mode_is_served_and_watched():
    with torch.inference_mode():
        baseline = tiny.model("gemma2")
        optimized = kvpass.optimize(copy.deepcopy(baseline))
    tiny.assert_parity(optimized, baseline, INPUTS)
    with torch.inference_mode():
        for model in (optimized, baseline):
            model.model.norm.weight.mul_(2)
    tiny.assert_parity(optimized, baseline, INPUTS)


def test_a_large_matrix_that_was_copied_is_watched():
    baseline = tiny.model(intermediate_size=1024).bfloat16().float()
    optimized = kvpass.optimize(copy.deepcopy(baseline))
    for model in (optimized, baseline):
        model.model.layers[0].mlp.up_proj.weight.data[:, 32:] += 0.01
    tiny.assert_parity(optimized, baseline, INPUTS)


@pytest.mark.parametrize("row", [0, 77, 999])
def test_an_edit_of_any_one_row_of_a_copied_matrix_is_noticed(row):
    optimized = kvpass.optimize(tiny.model(vocab_size=1000).bfloat16().float())
    optimized.lm_head.weight.data[row] = 0
    assert tiny.logits(optimized, INPUTS)[0, 0, row] == 0


def test_ordinary_housekeeping_does_not_recompile(captures, tmp_path):
    optimized, _ = tiny.pair(vocab_size=1000, pad_token_id=999)
    engine = optimized.generate.current_engine()
    for length in (5, 300, 300, 400):
        optimized.config.pad_token_id = int("999")
        optimized.generation_config = copy.deepcopy(optimized.generation_config)
        optimized.generate(**tiny.prompts(length), max_new_tokens=2, cache_implementation="static")
        optimized(**INPUTS)
    assert optimized.generate.current_engine() is engine
    optimized.save_pretrained(tmp_path / "saved")
    optimized.config.use_cache = False
    optimized.generate(**INPUTS, max_new_tokens=2)
    assert len(captures) == 1
