"""GGUF files, written by the `gguf` package and quantised by llama.cpp where that is installed."""

import os
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
import torch

import kvpass
from kvpass.weights.read_only import contents_of

import tiny
from tiny_gguf import SIZES, interleaved, llama, write

QUANTISER = shutil.which(os.environ.get("LLAMA_QUANTIZE", "llama-quantize"))


def random_blocks(name):
    """Any bytes whose scales are small numbers."""
    kind, generator = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    weights, size = gguf.GGML_QUANT_SIZES[kind]

    def encode(values):
        blocks = generator.integers(0, 256, (values.size // weights, size), dtype=np.uint8)
        first = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}.get(name, 0)
        count = 2 if name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
        scales = generator.normal(0, 1e-4, (len(blocks), count)).astype(np.float16)
        blocks[:, first : first + 2 * count] = scales.view(np.uint8)
        return blocks.reshape(len(values), -1), kind

    return encode


def assert_holds_the_files_values(path):
    model, _ = kvpass.load(path, strict=True)
    names, total = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 9), 0
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for own, parameter in model.named_parameters():
        tensor = stored.pop(names.get_name(own, try_suffixes=(".weight",)))
        values = parameter.detach().float().clone()
        values = interleaved(values, 64) if "q_proj" in own or "k_proj" in own else values
        assert np.array_equal(values.numpy(), gguf.dequantize(tensor.data, tensor.tensor_type))
        total += tensor.n_bytes
    assert not stored and sum(contents_of(p).nbytes for p in model.parameters()) < 1.06 * total
    tiny.assert_near(model, model, 0.03)


# test_blocks.py has every type.
@pytest.mark.parametrize("name", ["Q4_0", "Q2_K", "Q6_K", "IQ4_XS"])
def test_any_block_has_the_values_that_gguf_gives_it(tmp_path, name):
    assert_holds_the_files_values(
        write(tmp_path / "a.gguf", llama(num_hidden_layers=1), encode=random_blocks(name))
    )


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_XS", "Q8_0"])
def test_a_file_streams_with_the_same_bits(tmp_path, name):
    tiny.assert_streams_the_same_bits(
        write(tmp_path / "a.gguf", llama(num_hidden_layers=4), encode=random_blocks(name))
    )


@pytest.mark.skipif(
    not QUANTISER, reason="it needs llama.cpp's llama-quantize on the PATH, or in LLAMA_QUANTIZE"
)
@pytest.mark.parametrize(
    "mix",
    [
        "F16",
        "BF16",
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        "Q2_K",
        "Q3_K_M",
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "IQ4_NL",
    ],
)
def test_a_file_from_llama_cpp_keeps_its_values_and_its_size(tmp_path, mix):
    source, target = write(tmp_path / "a.gguf", llama()), tmp_path / "b.gguf"
    subprocess.run([QUANTISER, source, target, mix, "1"], check=True, capture_output=True)
    assert_holds_the_files_values(target)


GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 64}
WINDOW = {"attention.sliding_window": 8}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}
YARN = LINEAR | {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 512}


def rotary(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, "factor": 4.0, **settings}}


@pytest.mark.parametrize(
    ("kind", "model_type", "settings", "keys"),
    [
        ("llama", "llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}, {}),
        ("llama", "llama", rotary("linear"), LINEAR),
        ("qwen2", "qwen2", rotary("yarn", original_max_position_embeddings=512), YARN),
        ("qwen3", "qwen3", {"head_dim": 32}, {}),
        ("smollm3", "smollm3", {"num_hidden_layers": 4}, {"rope.freq_base": 2e6}),
        (
            "granite",
            "granite",
            {"logits_scaling": 2.0, "attention_multiplier": 0.25},
            {"logit_scale": 2.0, "attention.scale": 0.25},
        ),
        (
            "phi3",
            "phi3",
            {"sliding_window": 8, "partial_rotary_factor": 0.5},
            WINDOW | {"rope.dimension_count": 32},
        ),
        ("gemma", "gemma", {}, {}),
        (
            "gemma2",
            "gemma2",
            GEMMA,
            WINDOW | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        ),
        ("gemma3", "gemma3_text", GEMMA | {"num_hidden_layers": 6}, WINDOW | {"rope.freq_base": 1e6}),
        ("gpt2", "gpt2", {"n_inner": 320}, {}),
    ],
)
def test_each_architecture_gives_the_logits_of_the_model_that_was_converted(
    tmp_path, kind, model_type, settings, keys
):
    original = tiny.model(model_type, **SIZES | settings)
    tiny.assert_near(
        kvpass.load(write(tmp_path / "a.gguf", original, kind, keys), strict=True)[0], original, 1e-4
    )


def test_llama_3s_rotary_factors_are_applied(tmp_path):
    scaling = rotary("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
    original = llama(**scaling)
    factors = {"rope_freqs.weight": llama().model.rotary_emb.inv_freq / original.model.rotary_emb.inv_freq}
    model, _ = kvpass.load(write(tmp_path / "a.gguf", original, extra=factors), strict=True)
    tiny.assert_near(model, original, 1e-4)
    tiny.answer(model, tiny.text(50))


def test_the_tokenizer_the_template_and_the_ends_come_from_the_file(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)  # another model's, which must not be taken
    model, tokenizer = kvpass.load(write(tmp_path / "a.gguf", llama()))
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "he12é"}], return_dict=True)["input_ids"]
    assert tokenizer.convert_ids_to_tokens(ids[:4]) == ["<|im_start|>", "he", "1", "2"] and ids[-1] == 2
    assert tokenizer.decode(ids, skip_special_tokens=True) == "he12é"
    assert model.generation_config.eos_token_id == [0, 2]


def test_a_quantised_file_can_be_verified_narrowed_and_saved(tmp_path):
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    path = write(tmp_path / "a.gguf", llama(), encode=lambda values: (gguf.quantize(values, q8_0), q8_0))
    (model, tokenizer), (narrowed, _) = kvpass.load(path), kvpass.load(path, weights="int4")
    verdicts = [kvpass.verify(each, tokenizer, "Hello there", max_new_tokens=4) for each in (model, narrowed)]
    assert all(verdicts) and verdicts[0].divergence < verdicts[1].divergence
    tiny.assert_near(kvpass.load(tiny.saved(model, tmp_path / "saved"))[0], model, 1e-4)


def test_one_of_several_files_must_be_chosen_and_a_split_file_is_one(tmp_path):
    original = llama()
    write(tmp_path / "parts.gguf", original, split_max_tensors=12)
    tiny.assert_near(kvpass.load(tmp_path)[0], original, 1e-4)
    write(tmp_path / "whole.gguf", original)
    with pytest.raises(kvpass.KVPassError, match=r"gguf_file=: parts-00001-of-00002\.gguf, whole\.gguf"):
        kvpass.load(tmp_path)
    tiny.assert_near(kvpass.load(tmp_path, gguf_file="whole.gguf")[0], original, 1e-4)
    (tmp_path / "parts-00002-of-00002.gguf").unlink()
    with pytest.raises(kvpass.KVPassError, match=r"no file parts-00002-of-00002\.gguf"):
        kvpass.load(tmp_path / "parts-00001-of-00002.gguf")


def with_nan_scales(values):
    data, kind = random_blocks("Q4_0")(values)
    data[0, :2] = 255
    return data, kind


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"kind": "rwkv9"}, "architecture 'rwkv9'"),
        ({"encode": random_blocks("Q8_K")}, "as Q8_K.*Q4_K_M"),
        ({"encode": with_nan_scales}, "scales that are not finite"),
        ({"extra": {"blk.0.spare.weight": torch.ones(4)}}, r"blk\.0\.spare\.weight"),
        ({"extra": {"rope_freqs.weight": torch.ones(3)}}, "rotary factors"),
        ({"keys": {"block_count": 2**32 - 1}}, "claims 4,294,967,295 layers"),
        ({"keys": {"block_count": 3}}, "lacks the tensor"),
        ({"keys": {"feed_forward_length": 2**31}}, "the config makes it"),
        ({"keys": {"attention.head_count": 0}}, "head_count is 0"),
        ({"keys": {"expert_count": 8}}, "expert_count is 8"),
        ({"keys": {"rope.dimension_count": 16}}, "rotates only 16"),
        ({"keys": YARN | {"rope.scaling.yarn_log_multiplier": 0.1}}, "yarn_log_multiplier"),
    ],
)
def test_a_file_that_is_not_supported_or_disagrees_with_itself_is_refused(tmp_path, settings, complaint):
    with pytest.raises(kvpass.KVPassError, match=rf"a\.gguf.*{complaint}"):
        kvpass.load(write(tmp_path / "a.gguf", llama(), **settings))


def test_a_file_that_is_cut_short_or_has_a_wild_header_is_refused(tmp_path):
    data = write(tmp_path / "whole.gguf", llama(), encode=random_blocks("Q4_0")).read_bytes()
    shape = data.index(b"token_embd.weight") + len(b"token_embd.weight") + 4
    places = [4, 8, 16, 24, data.index(b"tokenizer.ggml.tokens") + 29, shape, shape + 8, shape + 20]
    damaged = [data[:length] for length in (0, 3, 20, 500, 3000, len(data) // 2, len(data) - 64)]
    damaged += [data[:at] + struct.pack("<Q", 2**60) + data[at + 8 :] for at in places]
    damaged += [b"version https://git-lfs.github.com/spec/v1\n", b"PK" + data[2:]]
    for index, contents in enumerate(damaged):
        (path := tmp_path / f"{index}.gguf").write_bytes(contents)
        with pytest.raises(kvpass.KVPassError, match=path.name):
            kvpass.load(path)


@pytest.mark.parametrize(
    ("kind", "model_type", "dtype"),
    [("llama", "llama", torch.float16), ("gemma3", "gemma3_text", torch.bfloat16)],
)
def test_an_f16_file_is_an_fp16_model_unless_that_would_overflow(tmp_path, kind, model_type, dtype):
    original = tiny.model(model_type, torch.bfloat16, **SIZES).float()
    path = write(tmp_path / "a.gguf", original, kind, encode=lambda values: (values.astype(np.float16), None))
    assert kvpass.load(path, strict=True)[0].dtype == dtype
