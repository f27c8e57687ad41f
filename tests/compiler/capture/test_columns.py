"""Models that number tokens by the cache's length, so that pads count."""

import copy

import pytest
import torch
from transformers.models.llama import modeling_llama

import kvpass
from kvpass.upstream.transformers_private import CACHE_ARGUMENT

import tiny


def bart():
    sizes = {"decoder_layers": 2, "encoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 96}
    return tiny.model("bart", **sizes, init_std=0.3, forced_eos_token_id=None)


def test_pads_take_positions_and_a_padded_rows_kv_serves_only_rows_with_as_many():
    model = kvpass.optimize(copy.deepcopy(baseline := bart()), strict=True)
    for longest in (90, 70, 75, 90):
        tiny.assert_parity(model, baseline, tiny.batch([tiny.text(70), tiny.text(longest, seed=longest)]))
    assert kvpass.report(model).last.reused_tokens >= 128


def test_holes_fall_back():
    model = kvpass.optimize(copy.deepcopy(baseline := bart()))
    inputs = tiny.prompts(20)
    inputs["attention_mask"][0, 5:9] = 0
    with pytest.warns(kvpass.FallbackWarning, match="counts the pads"):
        tiny.assert_parity(model, baseline, inputs, accelerated=False)


def scaled_by(factors):
    class Scaled(modeling_llama.LlamaAttention):
        def forward(self, hidden_states, **rest):
            past = (
                0 if rest.get(CACHE_ARGUMENT) is None else rest[CACHE_ARGUMENT].get_seq_length(self.layer_idx)
            )
            return super().forward(hidden_states * factors(hidden_states.shape[1], past)[:, None], **rest)

    model = tiny.model()
    model.model.layers[1].self_attn.__class__ = Scaled
    return model


def test_a_factor_that_changes_only_far_into_a_text_is_not_taken_for_a_constant():
    baseline = scaled_by(lambda tokens, past: 1.0 + (torch.arange(tokens) + past) // 200)
    model = kvpass.optimize(copy.deepcopy(baseline))
    tiny.assert_parity(model, baseline, tiny.prompts(195))
    tiny.assert_parity(model, baseline, tiny.prompts(150, 9))
    with pytest.warns(kvpass.FallbackWarning, match="counts the pads"):
        tiny.assert_parity(model, baseline, tiny.prompts(195, 9), accelerated=False)


def test_a_count_that_python_stops_is_refused():
    model = scaled_by(lambda tokens, past: 1 + (torch.arange(tokens) + min(past, 500)) / 1000)
    with pytest.raises(kvpass.KVPassError, match="by their place in the input"):
        kvpass.optimize(model, strict=True)


def test_a_range_that_is_as_long_as_the_recording_by_chance_stays_a_constant():
    baseline = scaled_by(lambda tokens, past: torch.arange(7.0).mean()[None])
    tiny.assert_parity(kvpass.optimize(copy.deepcopy(baseline), strict=True), baseline, tiny.prompts(20, 9))


def test_a_model_with_a_cache_of_its_own_kind_is_told_so():
    with pytest.raises(kvpass.KVPassError, match="usual cache"):
        kvpass.optimize(tiny.model("minimax"), strict=True)
