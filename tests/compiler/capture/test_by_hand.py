"""Attention that bypasses AttentionInterface, and all that only a long text would show of it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers.models.bloom import modeling_bloom
from transformers.models.llama import modeling_llama

import kvpass
from kvpass.compiler.capture.recording import attention_layers, record
from kvpass.errors import Unsupported
from kvpass.upstream.transformers_private import CACHE_ARGUMENT

import tiny

STRICT = {"strict": True}
SIX_HEADS = {"hidden_size": 96, "num_attention_heads": 6}


def neo(window, **overrides):
    return tiny.model("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=window, **overrides)


def longest_of(model):
    return attention_layers(record(model))[0].longest


def served(baseline):
    return kvpass.optimize(copy.deepcopy(baseline), strict=True)


@pytest.mark.parametrize(("kind", "heads"), [("bloom", 6), ("mpt", 7)])
def test_alibi_gives_the_originals_logits_in_a_padded_batch(kind, heads):
    pair = tiny.pair(kind, options=STRICT, hidden_size=16 * heads, num_attention_heads=heads, use_cache=True)
    tiny.assert_parity(*pair, tiny.prompts(200, 70, 1))


def test_the_slopes_of_a_16_bit_model_are_not_rounded():
    narrow, wide = (
        record(tiny.model("bloom", dtype, **SIX_HEADS)) for dtype in (torch.bfloat16, torch.float32)
    )
    assert len({str(attention_layers(tape)[1].slopes.kwargs) for tape in (narrow, wide)}) == 1
    assert attention_layers(narrow)[0].kv_dtype == torch.bfloat16


def test_a_long_window_is_read_from_a_buffer_and_follows_its_changes():
    baseline = neo(300, max_position_embeddings=400)
    model = served(baseline)
    tiny.assert_parity(model, baseline, tiny.prompts(295, 320))
    for made in (model, baseline):
        made.transformer.h[1].attn.attention.bias.triu_(-99)
    tiny.assert_parity(model, baseline, tiny.prompts(120))


def test_a_chunk_is_not_taken_for_a_window():
    model, places = neo(8, max_position_embeddings=1024), torch.arange(1024)
    model.transformer.h[0].attn.attention.bias &= places[:, None] // 512 == places // 512
    assert longest_of(model) <= 512


def test_a_bias_is_served_only_as_far_as_it_is_linear(monkeypatch):
    build = modeling_bloom.build_alibi_tensor
    monkeypatch.setattr(
        modeling_bloom, "build_alibi_tensor", lambda *args, **named: build(*args, **named).clamp(max=90)
    )
    model, baseline = tiny.pair("bloom", max_position_embeddings=300)
    tiny.assert_parity(model, baseline, tiny.prompts(100))
    with pytest.warns(kvpass.FallbackWarning, match="may pass 300 tokens"):
        tiny.assert_parity(model, baseline, tiny.prompts(400), accelerated=False)


def test_a_bias_that_is_rounded_coarsely_is_not_taken_for_linear(monkeypatch):
    build = modeling_bloom.build_alibi_tensor
    monkeypatch.setattr(
        modeling_bloom, "build_alibi_tensor", lambda *args, **named: build(*args, **named).bfloat16()
    )
    with pytest.raises(Unsupported, match="rounds to"):
        record(tiny.model("bloom"))


def test_past_a_table_that_the_model_would_extend_a_call_falls_back():
    model, baseline = tiny.pair("xglm", max_position_embeddings=100, ffn_dim=96, init_std=0.3)
    tiny.assert_parity(model, baseline, tiny.prompts(89, 5))
    with pytest.warns(kvpass.FallbackWarning, match="may pass 100 tokens"):
        tiny.assert_parity(model, baseline, tiny.prompts(95), accelerated=False)


def test_holes_fall_back_as_alibi_may_count_them():
    model, baseline = tiny.pair("mpt", use_cache=True)
    inputs = tiny.prompts(20)
    inputs["attention_mask"][0, 5:9] = 0
    with pytest.warns(kvpass.FallbackWarning, match="holes"):
        tiny.assert_parity(model, baseline, inputs, accelerated=False)


class OwnAttention(modeling_llama.LlamaAttention):
    def attend(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    def forward(self, hidden_states, position_embeddings, attention_mask, **rest):
        heads = (project(hidden_states) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k, v = (x.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for x in heads)
        q, k = modeling_llama.apply_rotary_pos_emb(q, k, *position_embeddings)
        if (cache := rest.get(CACHE_ARGUMENT)) is not None:
            k, v = cache.update(k, v, self.layer_idx)
        return self.o_proj(self.attend(q, k, v, attention_mask).transpose(1, 2).flatten(2)), None


def attending(attend=OwnAttention.attend):
    model, kind = tiny.model(max_position_embeddings=256), type("Own", (OwnAttention,), {"attend": attend})
    model.set_attn_implementation("eager")
    for layer in model.model.layers:
        layer.self_attn.__class__ = kind
    return model


def test_sdpa_with_grouped_heads_keeps_each_key_once():
    model = served(baseline := attending())
    tiny.assert_parity(model, baseline, tiny.prompts(70, 9))
    assert kvpass.report(model).kv_bytes_per_token == tiny.BLOCK_BYTES // 64


def unmasked_pads(_, q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def floored(_, q, k, v, mask):
    scores = torch.maximum(q @ modeling_llama.repeat_kv(k, 2).mT, torch.tensor(-50.0)) + mask
    return scores.softmax(-1) @ modeling_llama.repeat_kv(v, 2)


def unmasked(_, q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


@pytest.mark.parametrize(
    ("attend", "cause"), [(unmasked_pads, "padding"), (floored, "not causal"), (unmasked, "not causal")]
)
def test_attention_that_does_more_or_less_is_refused(attend, cause):
    with pytest.raises(Unsupported, match=cause):
        record(attending(attend))


def scaled_by_length(kind):
    def attend(_, q, k, v, mask):
        factor = kind(max(1.0, k.shape[2] / 1000))
        return F.scaled_dot_product_attention(q * factor, k, v, mask, enable_gqa=True)

    return attend


def trimmed(_, q, k, v, mask):
    k, v, mask = (k[:, :, -1000:], v[:, :, -1000:], mask[..., -1000:]) if k.shape[2] > 1000 else (k, v, mask)
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize("attend", [*map(scaled_by_length, (float, int, torch.tensor)), trimmed])
def test_what_python_does_only_for_a_long_text_is_found(attend):
    assert longest_of(attending(attend)) == 256
