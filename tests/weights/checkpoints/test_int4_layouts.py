"""AutoAWQ's and compressed-tensors' layouts."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import kvpass
from kvpass.weights.checkpoints import awq_layout
from kvpass.weights.packed_tensor import format_of

import tiny
from quantisers import as_awq, as_compressed, compressed

SIZES = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 1}
LEFT_OUT = "model.layers.0.self_attn.k_proj"


def write(
    folder, layout, settings, group, bits=4, symmetric=False, shuffled=False, dtype=torch.float16, layers=1
):
    """Returns the model that the checkpoint stands for."""
    model = tiny.model(tie_word_embeddings=True, **SIZES | {"num_hidden_layers": layers})
    tensors = {name: t.clone() for name, t in model.state_dict().items()}
    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear) and name != LEFT_OUT:
            rows, columns = tensors.pop(f"{name}.weight").shape
            groups_of = (torch.randperm if shuffled else torch.arange)(columns) // (group or columns)
            shape = rows, int(groups_of.max()) + 1
            codes, scales = (
                torch.randint(1 << bits, (rows, columns)),
                (torch.rand(shape) / 4 / 2**bits).to(dtype),
            )
            zeros = torch.full(shape, 1 << bits - 1) if symmetric else torch.randint(1 << bits, shape)
            module.weight.data = (codes - zeros[:, groups_of]) * scales[:, groups_of].float()
            tensors |= {f"{name}.{k}": v for k, v in layout(codes, scales, zeros, groups_of, bits).items()}
    model.config.quantization_config = settings
    model.config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return model


def assert_loads_as(folder, expected, atol=0):
    model, _ = kvpass.load(folder, dtype=torch.float32, strict=True)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.clone(), expected.get_parameter(name).data, rtol=0, atol=atol)
        assert (format_of(parameter) is not None) == ("proj" in name and LEFT_OUT not in name)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tiny.assert_near(model, expected, 0.1)


@pytest.mark.parametrize(("group", "version"), [(128, "gemm"), (32, "GEMM"), (None, "Gemm"), (16, "gemm")])
def test_an_awq_checkpoint_keeps_its_values(tmp_path, group, version):
    settings = {"quant_method": "awq", "version": version, "bits": 4, "group_size": group or -1}
    assert_loads_as(
        tmp_path, write(tmp_path, as_awq, settings | {"modules_to_not_convert": ["k_proj"]}, group)
    )


def test_an_early_awq_checkpoint_has_its_settings_in_a_file_of_their_own(tmp_path):
    expected = write(tmp_path, as_awq, None, 64)
    (tmp_path / "quant_config.json").write_text(
        json.dumps({"w_bit": 4, "q_group_size": 64, "version": "GEMM"})
    )
    assert_loads_as(tmp_path, expected)


@pytest.mark.parametrize(
    ("group", "kind"),
    [
        (128, {}),
        (32, {"symmetric": True, "dtype": torch.bfloat16}),
        (64, {"shuffled": True}),
        (96, {"dtype": torch.float32}),
        (None, {"bits": 8}),
    ],
)
def test_a_compressed_tensors_checkpoint_keeps_its_values(tmp_path, group, kind):
    settings = compressed(group, kind.get("bits", 4), kind.get("symmetric", False))
    expected = write(tmp_path, as_compressed, settings, group, **kind)
    # With fp32 scales, scale * code - scale * zero is rounded otherwise than scale * (code - zero).
    assert_loads_as(tmp_path, expected, atol=1e-7 * (kind.get("dtype") == torch.float32))


@pytest.mark.parametrize(
    ("layout", "settings", "shuffled"),
    [
        (as_awq, {"quant_method": "awq", "bits": 4, "group_size": 64}, False),
        (as_compressed, compressed(64), True),
    ],
)
def test_a_checkpoint_streams_with_the_same_bits(tmp_path, layout, settings, shuffled):
    write(tmp_path, layout, settings, 64, shuffled=shuffled, layers=4)
    tiny.assert_streams_the_same_bits(tmp_path)


def test_the_writer_packs_as_autoawq_does():
    parts = torch.randint(16, (24, 64)), torch.rand(24, 2).half(), torch.randint(16, (24, 2))
    written = awq_layout.tensors_for("m", *parts)
    assert all(torch.equal(written[f"m.{name}"], tensor) for name, tensor in as_awq(*parts, None, 4).items())


@pytest.mark.parametrize(
    ("layout", "settings", "complaint"),
    [
        (as_awq, {"quant_method": "awq", "group_size": 64}, r"qzeros is .* but should be"),
        (as_awq, None, "lacks the tensor"),
        (as_compressed, compressed(64), r"weight_scale is .* but should be"),
        (as_compressed, compressed(128, bits=3), "int3"),
        (as_compressed, compressed(128, input_activations={"num_bits": 8}), "activations"),
        (as_compressed, compressed(128) | {"format": "marlin-24"}, "marlin-24"),
    ],
)
def test_settings_that_are_wrong_or_not_supported_are_refused(tmp_path, layout, settings, complaint):
    write(tmp_path, layout, settings, 128)
    with pytest.raises(kvpass.KVPassError, match=complaint):
        kvpass.load(tmp_path)


def empty(dtype, rows):
    return torch.empty(rows, 0, dtype=dtype)


@pytest.mark.parametrize(
    ("extra", "complaint"),
    [
        ({"model.layers.0.mlp.act.scales": torch.full((384,), 2.0)}, "scales an activation"),
        (
            {
                "m.qweight": empty(torch.int32, 2**47),
                "m.qzeros": empty(torch.int32, 2**40),
                "m.scales": empty(torch.float16, 2**40),
            },
            "a matrix has the shape",
        ),
    ],
)
def test_awq_tensors_that_cannot_be_applied_are_refused(tmp_path, extra, complaint):
    write(tmp_path, as_awq, {"quant_method": "awq"}, 128)
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | extra, tmp_path / "model.safetensors")
    with pytest.raises(kvpass.KVPassError, match=complaint):
        kvpass.load(tmp_path)
