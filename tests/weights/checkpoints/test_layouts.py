"""FP8, FP4 and GPTQ checkpoints, and experts in every layout."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import kvpass
from kvpass.kernels.cpu.variants import native_backends
from kvpass.kernels.ops import ExpertLinear
from kvpass.loading import checkpoint_at, unoptimized
from kvpass.weights.checkpoints.assembly import origin_of
from kvpass.weights.packed_tensor import format_of

import tiny
from ops import plain_step, run
from quantisers import (
    F8,
    as_autogptq,
    as_awq,
    as_compressed,
    as_gptq_v2,
    as_gptqmodel,
    compressed,
    float4,
    float8,
    floats,
    fp8,
    gptq,
    integers,
)

SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 1}
MIXTRAL = {"kind": "mixtral", "num_local_experts": 3}
GRANITE = {"kind": "granitemoe", "num_local_experts": 3}
GPT_OSS = {"kind": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
LLAMA_4 = {"kind": "llama4_text", "num_local_experts": 2, "intermediate_size_mlp": 64, "layer_types": None}
MATRICES = r"(_proj|\.w\d|put_linear|c_fc|c_attn)(\.weight)?$"


def by_expert(quantise, shape):
    if len(shape) == 2:
        return quantise(shape)
    parts, values = zip(*(quantise(shape[1:]) for _ in range(shape[0])), strict=True)
    return {end: torch.stack([own[end] for own in parts]) for end in parts[0]}, torch.stack(values)


def write(folder, quantise, settings, model=None, pattern=MATRICES):
    """Returns the model that the checkpoint stands for."""
    made = tiny.model(**SIZES | (model or {}), initializer_range=0.05)
    made.config.quantization_config = settings
    tiny.saved(made, folder)
    del made.config.quantization_config
    plain = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors = dict(plain)
    for name in filter(re.compile(pattern).search, plain):
        parts, plain[name] = by_expert(quantise, tensors.pop(name).shape)
        stem = name.removesuffix(".weight")
        ends = {end: end if stem != name else end.removeprefix(".weight") for end in parts}
        tensors = {stem + ends[end]: part.contiguous() for end, part in parts.items()} | tensors
    save_file(tensors, folder / "model.safetensors")
    return type(made).from_pretrained(None, config=made.config, state_dict=plain)


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_holds(folder, expected):
    model = unoptimized(checkpoint_at(folder, dtype=torch.float32))
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter.clone(), expected.get_parameter(name)), name
        assert format_of(parameter) or not re.search(MATRICES, name)


GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}
CASES = {
    "gptq": (integers(as_autogptq, 32), gptq(32)),
    "gptq by channel": (integers(as_autogptq, None, 8, True), gptq(None, 8, sym=True)),
    "gptq 3 bits": (integers(as_autogptq, 64, 3, shuffled=True), gptq(64, 3, desc_act=True)),
    "gptqmodel 2 bits": (integers(as_gptqmodel, 16, 2), gptq(16, 2, **GPTQMODEL)),
    "gptq v2": (integers(as_gptq_v2, 128, shuffled=True), gptq(128, checkpoint_format="gptq_v2")),
    "awq": (integers(as_awq, 32), {"quant_method": "awq", "group_size": 32}),
    "compressed": (integers(as_compressed, 32, shuffled=True), compressed(32)),
    "fp8 blocks": (float8((128, 128)), fp8(weight_block_size=[128, 128])),
    "fp8 ue8m0": (float8((32, 64), powers=torch.float8_e8m0fnu), fp8(weight_block_size=[32, 64])),
    "fp8 tensors": (float8((0, 0), "_scale"), fp8(activation_scheme="static")),
    "fbgemm": (float8((1, 0), "_scale"), {"quant_method": "fbgemm_fp8"}),
    "compressed fp8": (
        float8((64, 32), "_scale"),
        floats("float-quantized", 8, "block", block_structure=[64, 32]),
    ),
    "mxfp8": (float8((1, 32), "_scale", torch.uint8), floats("mxfp8-quantized", 8, "group", group_size=32)),
    "mxfp4": (float4(32), floats("mxfp4-pack-quantized", 4, "group", group_size=32)),
    "nvfp4": (float4(16), floats("nvfp4-pack-quantized", 4, "tensor_group", group_size=16)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "model", [MIXTRAL, pytest.param(GRANITE, marks=pytest.mark.slow)], ids=["apart", "stacked"]
)
def test_a_mixture_keeps_its_values(tmp_path, case, model):
    assert_holds(tmp_path, write(tmp_path, *CASES[case], model))


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.slow] * (case != "gptq v2")) for case in CASES],
)
def test_a_mixture_gives_the_logits_of_its_values_and_streams(tmp_path, case):
    expected = write(tmp_path, *CASES[case], MIXTRAL | {"num_local_experts": 2, "num_hidden_layers": 3})
    tiny.assert_near(kvpass.load(tmp_path, strict=True)[0], expected, 1e-5 if "fp8" in case else 0.05)
    tiny.assert_streams_the_same_bits(tmp_path)


@pytest.mark.parametrize("backend", [*tiny.NATIVE_BACKENDS, pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.parametrize("gated", [pytest.param(False, marks=pytest.mark.slow), True])
def test_each_expert_takes_its_inputs_in_its_own_order(tmp_path, backend, gated):
    write(tmp_path, *CASES["gptq v2"], MIXTRAL | {"hidden_size": 160, "intermediate_size": 96})
    stack = unoptimized(checkpoint_at(tmp_path)).model.layers[0].mlp.experts.gate_up_proj
    assert format_of(stack).orders == 6
    given = {
        "x": torch.randn(2, 160),
        "chosen": torch.tensor([[2.0, 0], [1, 2]]),
        "experts": 3,
        "gated": gated,
    }
    expected = ExpertLinear.compute(weights=[stack.clone()], **given)
    variant = native_backends().get(backend, backend)
    found = run(
        variant, "expert_linear", expected.shape[1], plain_step(2), 2, weights=[stack.stored], **given
    )
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_gptq_has_settings_in_a_file_of_its_own_with_overrides_and_a_quantised_head(tmp_path):
    def quantise(shape):
        return integers(as_gptqmodel, *(64, 8) if shape[0] == 160 else (32, 4))(shape)

    expected = write(tmp_path, quantise, None, {"vocab_size": 160}, f"{MATRICES}|lm_head")
    settings = gptq(
        32, lm_head=True, dynamic={r"+:.*(gate|up|head).*": {"bits": 8, "group_size": 64}, "-:x": {}}
    )
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings | GPTQMODEL))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_holds(tmp_path, expected)


def test_packed_weights_are_not_found_again_once_the_settings_read_them_otherwise(tmp_path, monkeypatch):
    monkeypatch.setattr("kvpass.weights.checkpoints.assembly.hides_writes", lambda path: False)
    write(tmp_path, *CASES["gptq"])
    before = origin_of(checkpoint_at(tmp_path), keep_packed=True).identity
    (tmp_path / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    assert before != origin_of(checkpoint_at(tmp_path), keep_packed=True).identity


@pytest.mark.parametrize("model", [GPT_OSS, {"kind": "gpt2"}], ids=["stack", "matrix"])
def test_fp8_lies_as_a_transposed_parameter_does(tmp_path, model):
    assert_holds(tmp_path, write(tmp_path, float8((32, 32)), fp8(weight_block_size=[32, 32]), model))


def test_experts_that_a_quantiser_has_cut_out_of_their_stack_go_back_into_it(tmp_path):
    expected = write(tmp_path, float8((0, 0), "_scale"), fp8(), LLAMA_4)

    def cut(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            module, _, stack = name.rpartition(".")
            parts, scales = stack.split("_")[:-1], tensors.pop(f"{name}_scale")
            for index, matrix in enumerate(tensors.pop(name)):
                for part, rows in zip(parts, matrix.T.chunk(len(parts)), strict=True):
                    own = f"{module}.{index}.{part}_proj.weight"
                    tensors |= {own: rows.contiguous(), f"{own}_scale": scales[index].clone()}

    edit(tmp_path, cut)
    assert_holds(tmp_path, expected)


def write_gpt_oss(folder, lowest, highest):
    expected = write(folder, None, {"quant_method": "mxfp4"}, GPT_OSS, pattern="^$")

    def quantise(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
            scales = torch.randint(lowest, highest + 1, blocks.shape[:3]).byte()
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            expected.get_parameter(name).data = convert_moe_packed_tensors(
                blocks, scales, dtype=torch.float32
            )

    edit(folder, quantise)
    return expected


def test_mxfp4_has_transformers_values_far_beyond_the_range_of_fp16(tmp_path):
    expected, model = write_gpt_oss(tmp_path, 2, 252), unoptimized(checkpoint_at(tmp_path))
    for name, stack in model.model.layers[0].mlp.experts.named_parameters(
        prefix="model.layers.0.mlp.experts"
    ):
        assert torch.equal(stack.clone(), expected.get_parameter(name)) and (
            format_of(stack) or "bias" in name
        )


@pytest.mark.slow
@pytest.mark.parametrize("case", ["fp8 blocks", "gptq v2"])
def test_latent_attention_and_shared_experts_give_the_logits_of_their_values(tmp_path, case):
    sizes = {
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    }
    experts = {
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    }
    model = {"kind": "deepseek_v3", "first_k_dense_replace": 0, "num_key_value_heads": 4} | sizes | experts
    expected = write(tmp_path, *CASES[case], model)
    tiny.assert_near(kvpass.load(tmp_path, strict=True)[0], expected, 0.05)


def test_gpt_oss_gives_the_logits_of_its_values(tmp_path):
    expected = write_gpt_oss(tmp_path, 118, 122)
    tiny.assert_near(kvpass.load(tmp_path, strict=True)[0], expected, 0.1)


EXPERT = "model.layers.0.block_sparse_moe.experts.1.w2"


def without(*ends):
    return lambda tensors: [tensors.pop(EXPERT + end) for end in ends]


def changing(end, change):
    return lambda tensors: tensors.update({EXPERT + end: change(tensors[EXPERT + end]).contiguous()})


@pytest.mark.parametrize(
    ("case", "damage", "complaint"),
    [
        ("fp8 blocks", without(".weight_scale_inv"), r"w2\.weight_scale_inv is missing"),
        ("fp8 blocks", without(".weight", ".weight_scale_inv"), "experts 0 to 2"),
        ("fp8 blocks", changing(".weight_scale_inv", lambda s: s.repeat(2, 2)), r"should be float \[1, 2\]"),
        ("fp8 blocks", changing(".weight_scale_inv", lambda s: s / 0), "not finite"),
        ("fp8 blocks", changing(".weight", lambda w: (w.view(torch.uint8) | 127).view(F8)), "not finite"),
        ("fp8 blocks", changing(".weight", lambda w: w.to(torch.float8_e5m2)), r"w2\.weight' as F8_E5M2"),
        ("fp8 blocks", changing(".weight", lambda w: w.float()), r"w2\.weight_scale_inv' .* belongs to no"),
        ("fp8 blocks", changing(".weight", lambda w: w[:64]), r"w2\.weight' has the shape \[64, 160\]"),
        ("mxfp4", changing(".weight_scale", lambda s: s | 255), "not finite"),
        ("nvfp4", changing(".weight_global_scale", lambda s: s * 0), "not finite"),
        ("gptq", changing(".g_idx", lambda g: g + 7), r"w2\.g_idx does not put 32"),
        ("gptq", changing(".qweight", lambda w: w[1:]), r"w2\.qweight is .* should be"),
        ("gptq", without(".qzeros"), r"w2\.qzeros is missing"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(tmp_path, case, damage, complaint):
    write(tmp_path, *CASES[case], MIXTRAL)
    edit(tmp_path, damage)
    with pytest.raises(kvpass.KVPassError, match=complaint):
        kvpass.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (gptq(128, checkpoint_format="marlin"), "format is marlin"),
        (gptq(128, dynamic={".*": {"bits": 5}}), "5 bits"),
        (gptq(128, rotation="hadamard"), "rotation"),
        (fp8(fmt="e5m2"), "e5m2"),
        (fp8(weight_block_size=[128, 0]), "blocks are"),
        (floats("float-quantized", 8, "attn_head"), "attn_head"),
    ],
)
def test_settings_that_are_not_supported_are_refused_before_any_weight_is_read(tmp_path, settings, complaint):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": settings})
    )
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(kvpass.KVPassError, match=f"config.json is not supported.*{complaint}"):
        kvpass.load(tmp_path)
