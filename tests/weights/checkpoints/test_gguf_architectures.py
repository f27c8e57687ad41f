"""GGUF files of mixtures of experts and of hybrids, with the keys that llama.cpp's converter writes."""

import itertools

import gguf
import numpy as np
import pytest
import torch

import kvpass
from kvpass.loading import checkpoint_at, unoptimized
from kvpass.weights.packed_tensor import format_of

import tiny
from tiny_gguf import TOKENS, converted, write

STEP = 2**-5
SIZES = {"vocab_size": len(TOKENS), "initializer_range": 0.1}
KV_HEADS, LAYERS = "attention.head_count_kv", ["linear_attention", "full_attention"]


def both(*pairs):
    """Each is a config's fields and the keys that say the same."""
    return tuple({k: v for each in side for k, v in each.items()} for side in zip(*pairs, strict=True))


def experts(field, count=4, **fields):
    keys = {"expert_count": count, "expert_used_count": 2}
    keys |= {"expert_feed_forward_length": fields.get("moe_intermediate_size")}
    return {field: count, "num_experts_per_tok": 2, **fields}, keys


def ssm(inner, rank, groups=2):
    sizes = {"conv_kernel": 4, "state_size": 16, "inner_size": inner, "time_step_rank": rank}
    return {f"ssm.{key}": size for key, size in (sizes | {"group_count": groups}).items()}


def theta(base):
    return {}, {"rope.freq_base": base}


MOE = {"moe_intermediate_size": 32}
SHARED = {"expert_shared_feed_forward_length": 64}
QWEN = both(experts("num_experts", shared_expert_intermediate_size=64, **MOE), ({}, SHARED))
GRANITE = {"logits_scaling": 2.0, "attention_multiplier": 0.5}, {"logit_scale": 2.0, "attention.scale": 0.5}
SCALED = (
    {"routed_scaling_factor": 2.5, "n_shared_experts": 1},
    {"expert_weights_scale": 2.5, "expert_shared_count": 1},
)
SIGMOID = {}, {"expert_gating_func": 2, "expert_weights_norm": True}
GROUPS = {"n_group": 4, "topk_group": 2}, {"expert_group_count": 4, "expert_group_used_count": 2}
DENSE_FIRST = {"first_k_dense_replace": 1}, {"leading_dense_block_count": 1}
LATENT = both(
    ({"kv_lora_rank": 64, "q_lora_rank": None, "num_key_value_heads": 4}, {KV_HEADS: 1}),
    ({"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24}, {"rope.dimension_count": 16}),
    ({}, {"attention.kv_lora_rank": 64, "attention.key_length": 80, "attention.value_length": 64}),
    ({}, {"attention.key_length_mla": 48, "attention.value_length_mla": 24}),
    SCALED,
    DENSE_FIRST,
)
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
YARN_KEYS = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 64,
}
DEEPSEEK = both(
    LATENT,
    GROUPS,
    experts("n_routed_experts", 8, **MOE),
    ({"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}, YARN_KEYS),
    ({}, {"rope.scaling.yarn_log_multiplier": 0.0707}),
)
DELTA = (
    {"layer_types": LAYERS, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    ssm(96, 6) | {"rope.dimension_count": 4, "full_attention_interval": 2},
)
AXES = {}, {"rope.dimension_sections": [11, 11, 10, 0], "attention.recurrent_layers": [True, False]}
LFM = both(
    ({"layer_types": ["conv", "full_attention"]}, {KV_HEADS: [0, 2], "shortconv.l_cache": 3}), theta(1e6)
)
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_n_groups": 2, "mamba_chunk_size": 8}, ssm(128, 4)
NO_ROPE = {}, {"rope.scaling.finetuned": False, "rope.dimension_count": 16}
GRANITE_H = both(
    GRANITE,
    MAMBA_2,
    NO_ROPE,
    ({"layer_types": LAYERS, "shared_intermediate_size": 64}, SHARED | {KV_HEADS: [0, 2]}),
)
NEMOTRON = both(
    NO_ROPE,
    ({"mamba_num_heads": 6, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}, ssm(96, 6)),
    (
        {"num_hidden_layers": 3, "chunk_size": 8},
        {"block_count": 3, KV_HEADS: [0, 0, 2], "feed_forward_length": [0, 96, 0]},
    ),
)
NO_ATTENTION = {"state_size": 16}, {"attention.head_count": 0, "feed_forward_length": 0, KV_HEADS: None}
NO_ATTENTION[1].update({"attention.key_length": None, "attention.value_length": None})
MAMBA = both(NO_ATTENTION, ({"time_step_rank": 32, "intermediate_size": 128}, ssm(128, 32, None)))
GEMMA = both(
    ({"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}, {}),
    (
        {"sliding_window": 8},
        {"attention.sliding_window": 8, "attention.sliding_window_pattern": [True, False] * 2},
    ),
    ({"global_head_dim": 32}, {"attention.key_length": 32, "attention.value_length": 32}),
    ({}, {"attention.key_length_swa": 16, "rope.dimension_count_swa": 16, "rope.freq_base": 1e6}),
)
# A model type, and then the architecture and what describes the model.
CASES = {
    "mixtral": ("llama", experts("num_local_experts"), theta(1e6)),
    "qwen2_moe": ("qwen2moe", QWEN),
    "qwen3_moe": ("qwen3moe", experts("num_experts", norm_topk_prob=True, **MOE)),
    "olmoe": ("olmoe", experts("num_experts")),
    "granitemoe": ("granitemoe", GRANITE, experts("num_local_experts", tie_word_embeddings=True)),
    "granitemoeshared": (
        "granitemoe",
        GRANITE,
        experts("num_local_experts", shared_intermediate_size=64),
        ({}, SHARED),
    ),
    "gpt_oss": (
        "gpt-oss",
        experts("num_local_experts"),
        ({"sliding_window": 8}, {"attention.sliding_window": 8, "expert_feed_forward_length": 96}),
        ({"rope_parameters": YARN | {"truncate": False}}, YARN_KEYS),
    ),
    "deepseek_v2": ("deepseek2", DEEPSEEK, ({"topk_method": "group_limited_greedy"}, {})),
    "deepseek_v3": (
        "deepseek2",
        DEEPSEEK,
        SIGMOID,
        ({"q_lora_rank": 32, "num_hidden_layers": 4}, {"attention.q_lora_rank": 32}),
    ),
    "glm4_moe": (
        "glm4moe",
        SCALED,
        SIGMOID,
        DENSE_FIRST,
        experts("n_routed_experts", **MOE),
        ({"use_qk_norm": True, "attention_bias": True}, {"rope.dimension_count": 8}),
    ),
    "llama4_text": (
        "llama4",
        experts("num_local_experts"),
        ({"intermediate_size_mlp": 64}, {"feed_forward_length": 64, "expert_feed_forward_length": 96}),
        ({"interleave_moe_layer_step": 2, "num_hidden_layers": 4}, {"interleave_moe_layer_step": 2}),
        theta(5e5),
    ),
    "gemma4_text": (
        "gemma4",
        GEMMA,
        ({"num_kv_shared_layers": 2}, {"attention.shared_kv_layers": 2}),
        ({"use_double_wide_mlp": True}, {"feed_forward_length": [96, 96, 192, 192]}),
        ({"hidden_size_per_layer_input": 32}, {"embedding_length_per_layer_input": 32}),
        ({"vocab_size_per_layer_input": len(TOKENS)}, {}),
    ),
    "gemma4_text with experts": (
        "gemma4",
        GEMMA,
        experts("num_experts", top_k_experts=2, enable_moe_block=True, hidden_size_per_layer_input=0, **MOE),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 1}, {KV_HEADS: [2, 1, 2, 1]}),
    ),
    "qwen3_next": ("qwen3next", QWEN, DELTA),
    "qwen3_5_text": ("qwen35", DELTA, AXES),
    "qwen3_5_moe_text": ("qwen35moe", QWEN, DELTA, AXES, ({}, {"feed_forward_length": None})),
    "lfm2": ("lfm2", LFM, ({"block_multiple_of": 32}, {"feed_forward_length": 64})),
    "lfm2_moe": (
        "lfm2moe",
        LFM,
        experts("num_experts", num_dense_layers=1, tie_word_embeddings=False, **MOE),
        ({}, {"leading_dense_block_count": 1, "expert_gating_func": 2}),
    ),
    "granitemoehybrid": ("granitehybrid", GRANITE_H, experts("num_local_experts")),
    "granitemoehybrid without experts": ("granitehybrid", GRANITE_H, experts("num_local_experts", 0)),
    "bamba": (
        "granitehybrid",
        MAMBA_2,
        ({"attn_layer_indices": [1]}, {KV_HEADS: [0, 2], "rope.dimension_count": 8}),
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON, ({"hybrid_override_pattern": "M-*"}, {})),
    "nemotron_h with experts": (
        "nemotron_h_moe",
        NEMOTRON,
        SCALED,
        SIGMOID,
        experts("n_routed_experts", moe_shared_expert_intermediate_size=64, **MOE),
        ({"hybrid_override_pattern": "ME*", "moe_latent_size": 96}, SHARED | {"moe_latent_size": 96}),
    ),
    "falcon_h1": (
        "falcon-h1",
        MAMBA_2,
        ({"mamba_d_ssm": 96, "mamba_rms_norm": True, "mamba_norm_before_gate": False}, ssm(96, 4)),
    ),
    "kimi_linear": (
        "kimi-linear",
        LATENT,
        experts("num_local_experts", **MOE),
        ({"layer_types": LAYERS}, {KV_HEADS: [0, 1], "expert_gating_func": 2}),
        ({"linear_head_dim": 32, "linear_num_heads": 4}, {"kda.head_dim": 32, "ssm.conv_kernel": 4}),
    ),
    "jamba": (
        "jamba",
        experts("num_experts"),
        ({"attn_layer_period": 3, "attn_layer_offset": 1, "num_hidden_layers": 4}, {KV_HEADS: [0, 2, 0, 0]}),
        ({"mamba_dt_rank": 32}, ssm(128, 32, None)),
    ),
    "mamba": ("mamba", MAMBA),
    "falcon_mamba": ("mamba", MAMBA, ({}, {"ssm.dt_b_c_rms": True})),
    "mamba2": (
        "mamba2",
        NO_ATTENTION,
        ({"num_heads": 8, "n_groups": 2, "chunk_size": 8}, ssm(128, 8)),
    ),
    "bloom": ("bloom", ({"num_key_value_heads": 4}, {"context_length": 16})),
}


def original_of(case, dtype=torch.float32):
    """Its matrices lie on a grid that every block type holds exactly."""
    model = tiny.model(case.split()[0], dtype, **SIZES | both(*CASES[case][1:])[0]).float()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if (tensor.dim() > 1 and "A_log" not in name) or name.endswith(("correction_bias", "expert_bias")):
            tensor.copy_(torch.randint(-4, 5, tensor.shape, generator=generator) * STEP)
    return model


def in_blocks(*types):
    """Matrices take turns at the types."""
    turns = itertools.cycle(gguf.GGMLQuantizationType[name] for name in types)

    def encode(values):
        codes, kind = (values / STEP).astype(np.int8).reshape(-1, 32), next(turns)
        if kind.name == "Q4_0":
            codes = (codes[:, :16] + 8) | (codes[:, 16:] + 8) << 4
        scales = np.full((len(codes), 1), STEP, np.float16).view(np.int8)
        return np.hstack([scales, codes]).view(np.uint8).reshape(*values.shape[:-1], -1), kind

    return encode


def file_of(folder, case, original, keys=None, extra=None, **settings):
    kind, *described = CASES[case]
    if kind == "gemma4":
        extra = {"rope_freqs.weight": torch.tensor([1.0] * 4 + [1e30] * 12)} | (extra or {})
    return write(folder / "a.gguf", original, kind, both(*described)[1] | (keys or {}), extra, **settings)


def assert_is_the_original(path, original):
    model, ids = unoptimized(checkpoint_at(path, dtype="float32")), torch.tensor([tiny.text(40)])
    assert type(model) is type(original)
    torch.testing.assert_close(model(ids).logits, original(ids).logits, atol=1e-4, rtol=0)
    return model


@pytest.mark.parametrize("case", CASES)
def test_a_quantised_file_is_the_model_that_was_converted_and_stays_packed(tmp_path, case):
    original = original_of(case)
    model = assert_is_the_original(
        file_of(tmp_path, case, original, encode=in_blocks("Q8_0", "Q4_0")), original
    )
    floats = [name for name, p in model.named_parameters() if p.numel() > 2048 and not format_of(p)]
    assert all("kv_b_proj" in name for name in floats)


@pytest.mark.parametrize(
    "case",
    [
        case
        if case in ("gpt_oss", "llama4_text", "qwen3_5_moe_text")
        else pytest.param(case, marks=pytest.mark.slow)
        for case in CASES
    ],
)
def test_a_file_of_floats_is_the_model_that_was_converted(tmp_path, case):
    assert_is_the_original(file_of(tmp_path, case, original := original_of(case)), original)


@pytest.mark.parametrize(
    "case",
    [case if case == "granitemoe" else pytest.param(case, marks=pytest.mark.slow) for case in CASES],
)
def test_a_quantised_file_is_accelerated(tmp_path, case):
    path = file_of(tmp_path, case, original := original_of(case), encode=in_blocks("Q8_0"))
    # Native kernels round inputs to bytes, and this random model turns that into other choices of expert.
    options, share = ({"backend": "torch"}, 1e-4) if case == "gemma4_text with experts" else ({}, 0.1)
    tiny.assert_near(kvpass.load(path, strict=True, **options)[0], original, share)


def test_experts_in_mxfp4_are_the_originals(tmp_path):
    def encode(values):
        kind = gguf.GGMLQuantizationType.MXFP4
        return (gguf.quantize(values, kind), kind) if values.ndim == 3 else (values.astype(np.float16), None)

    original = original_of("gpt_oss")
    assert_is_the_original(file_of(tmp_path, "gpt_oss", original, encode=encode), original)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_experts_in_floats_are_run_or_packed(tmp_path, weights):
    path = file_of(tmp_path, "mixtral", original := original_of("mixtral"))
    tiny.assert_near(kvpass.load(path, weights=weights, strict=True)[0], original, 0.1 if weights else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["deepseek_v3", "qwen3_5_moe_text", "gpt_oss"])
def test_a_quantised_file_streams_with_the_same_bits_and_can_be_saved(tmp_path, case):
    path = file_of(tmp_path, case, original := original_of(case, torch.bfloat16), encode=in_blocks("Q4_0"))
    tiny.assert_streams_the_same_bits(path)
    model, _ = kvpass.load(path, strict=True)
    tiny.assert_near(model, original, 0.1)
    tiny.assert_near(kvpass.load(tiny.saved(model, tmp_path / "saved"))[0], original, 0.1)


def test_llama_4s_rotary_factors_are_applied(tmp_path):
    original, factors = original_of("llama4_text"), torch.tensor([1.0] * 3 + [16.0] * 5)
    path = file_of(tmp_path, "llama4_text", original, extra={"rope_freqs.weight": factors})
    original.model.rotary_emb.inv_freq /= factors
    assert_is_the_original(path, original)


def fused(tensors, name, *parts, axis=0):
    """What to add to a file and leave out of it, for it to have these as one."""
    return {name: torch.cat([tensors[part] for part in parts], axis)} | dict.fromkeys(parts)


def test_a_file_may_have_as_one_tensor_what_the_model_has_as_several(tmp_path):
    tensors, extra = converted(original := original_of("qwen3_5_moe_text"), "qwen35moe"), {}
    for layer, axis, stems in [
        (0, 0, "attn_qkv_gate attn_qkv attn_gate"),
        (0, 0, "ssm_beta_alpha ssm_beta ssm_alpha"),
        (0, 1, "ffn_gate_up_exps ffn_gate_exps ffn_up_exps"),
        (1, 0, "attn_qkv attn_q attn_k attn_v"),
    ]:
        extra |= fused(tensors, *(f"blk.{layer}.{stem}.weight" for stem in stems.split()), axis=axis)
    path = file_of(tmp_path, "qwen3_5_moe_text", original, extra=extra, encode=in_blocks("Q4_0"))
    assert_is_the_original(path, original)


def test_an_older_file_has_its_latents_matrix_whole_and_a_heads_sizes_in_the_plain_keys(tmp_path):
    original, extra = original_of("deepseek_v2"), {}
    for layer, block in enumerate(original.model.layers):
        extra |= {f"blk.{layer}.attn_{part}_b.weight": None for part in "kv"}
        extra[f"blk.{layer}.attn_kv_b.weight"] = block.self_attn.kv_b_proj.weight
    keys = {"attention.key_length_mla": None, "attention.value_length_mla": None}
    keys |= {"attention.key_length": 48, "attention.value_length": 24, KV_HEADS: 4}
    assert_is_the_original(file_of(tmp_path, "deepseek_v2", original, keys, extra), original)


def test_layers_that_predict_further_tokens_are_skipped(tmp_path):
    keys = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False]}
    extra = {"blk.2.nextn.enorm.weight": torch.ones(64), "blk.2.attn_norm.weight": torch.ones(64)}
    original = original_of("qwen3_5_text")
    assert_is_the_original(file_of(tmp_path, "qwen3_5_text", original, keys, extra), original)


def test_a_quantised_file_of_a_bf16_model_is_a_bf16_model_with_the_same_small_tensors(tmp_path):
    original = original_of("granitemoehybrid", torch.bfloat16)
    model = unoptimized(
        checkpoint_at(file_of(tmp_path, "granitemoehybrid", original, encode=in_blocks("Q8_0")))
    )
    assert model.dtype == torch.bfloat16
    assert all(torch.equal(p.float(), original.get_parameter(name)) for name, p in model.named_parameters())


@pytest.mark.parametrize(
    ("case", "keys", "extra", "complaint"),
    [
        ("mixtral", {"expert_used_count": 5}, {}, "chooses 5 of 4 experts"),
        ("mixtral", {"expert_used_count": None}, {}, "expert_used_count is missing"),
        ("mixtral", {"expert_count": 2**30}, {}, "the config makes it"),
        ("mixtral", {"expert_gating_func": 2}, {}, "expert_gating_func is 2"),
        ("mixtral", {"expert_weights_scale": 2.0}, {}, "expert_weights_scale is 2"),
        ("mixtral", {}, {"blk.0.ffn_up_exps.weight": None}, r"blk\.0\.ffn_gate_exps\.weight"),
        ("mixtral", {}, {"blk.0.ffn_down_exps.weight": torch.ones(4, 96, 64)}, r"shape \[4, 96, 64\]"),
        ("mixtral", {}, {"blk.0.ffn_down_exps.scale": torch.ones(4)}, r"ffn_down_exps\.scale"),
        ("deepseek_v2", {"expert_weights_norm": True}, {}, "expert_weights_norm is True"),
        ("deepseek_v3", {"expert_group_count": 3}, {}, "of 3 groups"),
        ("llama4_text", {"attention.sliding_window": 0}, {}, "sliding_window is 0"),
        ("qwen3_5_text", {"nextn_predict_layers": 2}, {}, "nextn_predict_layers is 2"),
        ("qwen3_5_text", {"ssm.invented_next_year": 1}, {}, "ssm.invented_next_year is 1"),
        ("jamba", {KV_HEADS: [2, 2, 0, 2]}, {}, r"the tensor 'blk\."),
        ("mamba2", {}, {"blk.0.ssm_a": torch.ones(8, 1)}, "ssm_a has numbers that are not negative"),
    ],
)
def test_a_file_that_disagrees_with_its_model_is_refused_by_name(tmp_path, case, keys, extra, complaint):
    with pytest.raises(kvpass.KVPassError, match=rf"a\.gguf.*{complaint}"):
        kvpass.load(file_of(tmp_path, case, original_of(case), keys, extra))
