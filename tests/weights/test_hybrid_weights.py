"""`load`, `weights=` and `quantize` on recurrent layers and on experts."""

import json
import re

import hybrids
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import kvpass
from kvpass.weights.joined_rows import JoinedRows
from kvpass.weights.packed_tensor import PackedTensor, format_of

import tiny
from quantisers import float8, fp8

# So many heads that the gates are not too small to pack.
_DELTA = {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "linear_value_head_dim": 16}
QWEN = hybrids.SETTINGS["qwen3_5_text"] | _DELTA
MODELS = {
    "qwen3_5_text": QWEN,
    "qwen3_next": QWEN | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granitemoehybrid": hybrids.SETTINGS["granitemoehybrid"] | {"num_local_experts": 16},
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe", "attention"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 64,
    },
    "lfm2": hybrids.SETTINGS["lfm2"],
    "mamba": {"state_size": 4, "time_step_rank": 8},
    "gpt_oss": {"num_local_experts": 16},
}
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "qwen3_next")) for kind in MODELS]
EXACT = r"conv1d|conv\.conv|in_proj_(a|b|ba)\.|\.(x|dt)_proj|A_log|router|\.gate\.|shared_expert_gate"


def saved(kind, folder):
    model = tiny.model(kind, **MODELS[kind], initializer_range=0.03)
    return model, tiny.saved(model, folder / "plain")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["weights", pytest.param("quantize", marks=pytest.mark.slow)])
def test_convolutions_and_gates_stay_exact_and_experts_do_not(tmp_path, kind, way):
    model, folder = saved(kind, tmp_path)
    if way == "quantize":
        folder = kvpass.quantize(model, tiny.tokenizer(), "".join(map(chr, tiny.text(60))), tmp_path / "awq")
    loaded, _ = kvpass.load(folder, weights="int8" if way == "weights" else None, strict=True)
    for name, parameter in loaded.named_parameters():
        if re.search(EXACT, name):
            assert torch.equal(parameter, model.get_parameter(name)), name
        elif parameter.dim() == 3 or "out_proj.weight" in name:
            assert format_of(parameter), name
    tiny.assert_near(loaded, model, 0.05 if way == "weights" else 0.3)


def test_a_missing_vision_tower_and_a_layer_that_predicts_ahead_are_passed_over(tmp_path):
    model, folder = saved("qwen3_5_text", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {"mtp.layers.0.mlp.up_proj.weight": torch.ones(96, 64), "mtp.norm.weight": torch.ones(64)}
    written = {}
    for name, tensor in tensors.items():
        parts = {".weight": tensor}
        if re.search(r"(up|out)_proj|_qkv", name):
            parts, values = float8((128, 128))(tensor.shape)
            model.state_dict().get(name, tensor).copy_(values)
        name = re.sub(r"^model\.", "model.language_model.", name)
        written |= {re.sub(r"\.weight$", end, name): part.clone() for end, part in parts.items()}
    save_file(written, folder / "model.safetensors")
    config = AutoConfig.for_model("qwen3_5", text_config=model.config.to_dict()).to_dict()
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": fp8()}))
    tiny.assert_near(kvpass.load(folder, strict=True)[0], model, 1e-4)


def test_experts_are_not_stacked_before_they_are_packed(tmp_path, monkeypatch):
    folder = tiny.saved(tiny.model("mixtral", num_local_experts=4), tmp_path)
    monkeypatch.delattr(JoinedRows, "load")
    monkeypatch.setattr("transformers.core_model_loading.MergeModulelist.convert", None)
    monkeypatch.setattr("kvpass.hf.optimized.OptimizedGenerate.current_engine", lambda self: True)
    model, _ = kvpass.load(folder, weights="int4", speculate="off")
    assert format_of(model.model.layers[0].mlp.experts.down_proj)


def test_the_pages_of_experts_are_given_back_while_their_stack_is_read():
    released, stack = [], torch.randn(64, 4, 8)
    rows = JoinedRows(stack.unbind(), lambda: released.append(True))
    assert torch.equal(rows[torch.arange(0, 256, 4)], stack[:, 0]) and len(released) == 3


@pytest.mark.filterwarnings("ignore::kvpass.FallbackWarning")
def test_a_mixture_that_falls_back_has_its_own_experts_and_saves_them_as_they_were(tmp_path):
    model = tiny.model("mixtral", num_local_experts=4, is_causal=False)
    loaded, _ = kvpass.load(tiny.saved(model, tmp_path / "a"), weights="int4")
    assert not any(isinstance(parameter, PackedTensor) for parameter in loaded.parameters())
    loaded.save_pretrained(tmp_path / "b")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in "ab")
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
