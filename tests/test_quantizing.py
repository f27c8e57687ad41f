"""`quantize`."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

import kvpass
from kvpass import quantizing
from kvpass.compiler.compile import compile_model
from kvpass.weights.awq import search
from kvpass.weights.awq.folds import folds_of
from kvpass.weights.awq.scaling import Scaling
from kvpass.weights.matrices import matrices_of
from kvpass.weights.model_tensors import named_tensors
from kvpass.weights.packed_tensor import format_of

import tiny

SIZES = {"intermediate_size": 128, "initializer_range": 0.08}
TEXTS = ["".join(map(chr, tiny.text(200, seed))) for seed in range(3)]


@pytest.mark.parametrize(
    ("kind", "per_layer"),
    [
        ("llama", 4),
        ("qwen2", 4),
        ("gemma2", 4),
        ("phi3", 4),
        ("gpt2", 3),
        ("opt", 4),
        ("olmo2", 2),
        ("cohere", 3),
    ],
)
@torch.no_grad()
def test_scaling_alone_leaves_the_logits_unchanged(kind, per_layer):
    model = tiny.model(kind, **SIZES)
    tensors, matrices = named_tensors(model), {n: m for n, m in matrices_of(model).items() if not m.is_table}
    folds, scaling = (
        folds_of(compile_model(model, "torch").plan, tensors, matrices),
        Scaling(tensors, matrices),
    )
    for fold in folds:
        scaling.add(fold, 4 ** torch.randn(int(fold.channels.max()) + 1).clamp(-1, 1))
    scaled = copy.deepcopy(model)
    for name, vector in scaling.vectors.items():
        scaled.get_parameter(name).copy_(vector)
    for name, matrix in matrices_of(scaled).items():
        matrix.rows.copy_(scaling.matrix(name) if name in matrices else matrix.rows)
    ids = tiny.prompts(20)["input_ids"]
    assert len(folds) == 2 * per_layer
    torch.testing.assert_close(scaled(ids).logits, model(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("llama", torch.bfloat16), ("gemma2", torch.float32), ("gpt2", torch.float16)]
)
def test_the_checkpoint_is_standard_and_loads_and_the_model_is_unchanged(tmp_path, kind, dtype):
    model = kvpass.optimize(tiny.model(kind, dtype, **SIZES))
    before, texts = copy.deepcopy(model), iter([*TEXTS, " \n", [{"role": "user", "content": "Hi"}]])
    out = kvpass.quantize(model, tiny.tokenizer(), texts, str(tmp_path / "new" / "awq"))
    assert all(map(torch.equal, model.parameters(), before.parameters()))
    assert not hasattr(model.config, "quantization_config") and list(out.parent.iterdir()) == [out]
    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    assert (settings["quant_method"], settings["version"], settings["group_size"]) == ("awq", "gemm", 64)
    tensors = load_file(out / "model.safetensors")
    assert {t.dtype for name, t in tensors.items() if name.endswith(".scales")} == {torch.float16}
    assert not [name for name in tensors if name.endswith("proj.weight")]
    tiny.assert_near(kvpass.load(out, strict=True)[0], model, 0.3)


@pytest.mark.parametrize(
    ("kind", "saved"),
    [
        ("mixtral", "block_sparse_moe.experts.7.w3"),
        ("granitemoe", "block_sparse_moe.input_linear"),
        pytest.param("gpt_oss", "mlp.experts.down_proj", marks=pytest.mark.slow),
        pytest.param("llama4_text", "feed_forward.experts.down_proj", marks=pytest.mark.slow),
    ],
)
def test_experts_are_written_under_the_names_that_their_checkpoints_have(tmp_path, kind, saved):
    sizes = {"num_local_experts": 8, "num_hidden_layers": 1, "intermediate_size_mlp": 64}
    model = tiny.model(kind, **SIZES | sizes | {"initializer_range": 0.03})
    out = kvpass.quantize(model, tiny.tokenizer(), TEXTS[0], tmp_path)
    assert f"model.layers.0.{saved}.qweight" in load_file(out / "model.safetensors")
    loaded, _ = kvpass.load(out, strict=True)
    assert all(format_of(p) if p.dim() == 3 else len(p) != 8 or not format_of(p) for p in loaded.parameters())
    tiny.assert_near(loaded, model, 0.3)


def test_it_beats_rounding_to_nearest_where_some_inputs_are_large(tmp_path, monkeypatch):
    model = tiny.model(**SIZES)
    for layer in model.model.layers:
        layer.input_layernorm.weight.data[::16] *= 4
        layer.post_attention_layernorm.weight.data[::16] *= 4

    def divergence(name):
        loaded, tokenizer = kvpass.load(kvpass.quantize(model, tiny.tokenizer(), TEXTS, tmp_path / name))
        unseen = "".join(map(chr, tiny.text(300, seed=9)))
        return kvpass.verify(loaded, tokenizer, unseen, model, max_new_tokens=1).divergence

    searched = divergence("awq")
    monkeypatch.setattr(quantizing, "folds_of", lambda *_: [])
    monkeypatch.setattr(search, "_CLIPS", [1.0])
    assert searched < 0.75 * divergence("nearest")


def test_a_matrix_that_does_not_divide_is_left_out_and_listed(tmp_path):
    model = tiny.model(intermediate_size=104, initializer_range=0.08)
    out = kvpass.quantize(model, tiny.tokenizer(), TEXTS[0], tmp_path)
    left_out = json.loads((out / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    assert left_out == [f"model.layers.{layer}.mlp.down_proj" for layer in range(2)]
    tiny.assert_near(kvpass.load(out, strict=True)[0], model, 0.3)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"texts": ["", "\n"]}, "no text"),
        ({"texts": None}, "texts must be"),
        ({"texts": [3]}, "must be a text"),
        ({"group_size": 128}, "Use 32"),
        ({"group_size": 7}, "Valid values"),
        ({"max_tokens": 0}, "positive"),
        ({"out": None}, "not a path"),
        ({"model": lambda: tiny.model(vocab_size=50)}, "own tokenizer"),
        ({"model": lambda: tiny.model(is_causal=False)}, "cannot quantise"),
        ({"model": lambda: tiny.pair(options={"weights": "int8"})[0]}, "packed already"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(tmp_path, changes, complaint):
    arguments = {
        "model": tiny.model,
        "tokenizer": tiny.tokenizer(),
        "texts": TEXTS,
        "out": tmp_path / "awq",
    } | changes
    with pytest.raises(kvpass.KVPassError, match=complaint):
        kvpass.quantize(**arguments | {"model": arguments["model"]()})
    assert not list(tmp_path.iterdir())


def test_a_folder_with_files_in_it_is_never_written_to(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for out in (tmp_path, tmp_path / "notes", tmp_path / "notes" / "below"):
        with pytest.raises(kvpass.KVPassError, match=r"there already|cannot be written"):
            kvpass.quantize(tiny.model(), tiny.tokenizer(), TEXTS, out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_empty_folder_stays_as_private_as_it_was(tmp_path):
    (out := tmp_path / "out").mkdir(mode=0o700)
    before = out.stat()
    kvpass.quantize(tiny.model(**SIZES), tiny.tokenizer(), TEXTS[0], out)
    assert (out.stat().st_mode, out.stat().st_ino) == (before.st_mode, before.st_ino)
    assert not list(out.glob(".*")) and kvpass.report(kvpass.load(out)[0]).fallbacks == []
