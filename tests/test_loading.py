"""`load`, on folders of safetensors."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

import kvpass
from kvpass.system import home
from kvpass.weights import conversion, packed_store
from kvpass.weights.checkpoints.source import Source
from kvpass.weights.file_stamp import hides_writes

import tiny

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


@pytest.fixture
def folder(tmp_path):
    return tiny.saved(tiny.model(), tmp_path / "a model")


@pytest.fixture
def packings(monkeypatch, tmp_path):
    """An empty store, and a list that grows whenever a matrix is rounded."""
    monkeypatch.setenv("KVPASS_HOME", str(tmp_path / "home"))
    seen, original = [], conversion.round_into
    monkeypatch.setattr(conversion, "round_into", lambda *args: seen.append(args[-1]) or original(*args))
    return seen


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits_of(model):
    return tiny.logits(model, tiny.prompts(9))


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize(
    ("kind", "dtype", "shard"),
    [("llama", torch.bfloat16, "20KB"), ("gpt2", torch.float32, "1GB"), ("gpt_neox", torch.float16, "1GB")],
)
def test_load_gives_what_optimize_gives(tmp_path, kind, dtype, shard, weights):
    original = tiny.model(kind, dtype)
    original.generation_config.max_new_tokens = 3
    state = torch.get_rng_state()
    model, tokenizer = kvpass.load(
        tiny.saved(original, tmp_path, max_shard_size=shard), weights=weights, strict=True
    )
    assert torch.equal(torch.get_rng_state(), state) and model.dtype == dtype and not model.training
    assert torch.equal(logits_of(model), logits_of(kvpass.optimize(original, weights=weights)))
    assert model.generate(**tokenizer("Hello", return_tensors="pt")).shape == (1, 8)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_another_dtype_can_be_asked_for(folder, weights):
    model, _ = kvpass.load(str(folder), dtype="bfloat16", weights=weights)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    tiny.assert_near(model, tiny.model(), 0.15)


def test_an_edit_to_a_loaded_model_never_reaches_its_file(folder):
    before = (folder / "model.safetensors").read_bytes()
    model, _ = kvpass.load(folder)
    model.lm_head.weight.data.zero_()
    assert not logits_of(model).any() and (folder / "model.safetensors").read_bytes() == before


def test_tensors_that_are_not_aligned_are_read(folder):
    expected, path = logits_of(kvpass.load(folder)[0]), folder / "model.safetensors"
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    other = tiny.saved(tiny.model(), folder / "other") / path.name
    other.write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])
    assert torch.equal(logits_of(kvpass.load(other.parent)[0]), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it_reads_the_same(tmp_path, encoding):
    folder = tiny.saved(tiny.model(), tmp_path, max_shard_size="50KB")
    expected = logits_of(kvpass.load(folder)[0])
    for name in ("config.json", "generation_config.json", "model.safetensors.index.json"):
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    assert torch.equal(logits_of(kvpass.load(folder)[0]), expected)


def test_packed_weights_are_not_stored_while_a_mapping_could_edit_the_checkpoint_unseen(folder, packings):
    path = folder / "model.safetensors"
    if hides_writes(path) is None:
        pytest.skip("this system does not tell of writers")
    mapped = torch.from_file(str(path), shared=True, size=path.stat().st_size, dtype=torch.uint8)
    mapped[-4] ^= 1
    kvpass.load(folder, weights="int8")
    assert packings and not list(home.folder("weights").glob("*.packed"))


def test_packed_weights_are_not_stored_within_the_second_that_a_file_system_rounds_to(
    folder, packings, monkeypatch
):
    path, stat = folder / "model.safetensors", os.stat
    rounded = os.stat_result(stat(path), {"st_ctime_ns": 5 * 10**9})
    monkeypatch.setattr(os, "stat", lambda name, **more: rounded if name == path else stat(name, **more))
    monkeypatch.setattr(time, "time_ns", lambda: 5 * 10**9 + 10**8)
    kvpass.load(folder, weights="int8")
    assert packings and not list(home.folder("weights").glob("*.packed"))


def test_packed_weights_are_mapped_again_until_the_checkpoint_changes(folder, packings):
    expected = logits_of(kvpass.load(folder, weights="int4")[0])
    count = len(packings)
    assert torch.equal(logits_of(kvpass.load(folder, weights="int4")[0]), expected) and len(packings) == count
    kvpass.load(folder, speculate="self")
    assert len(packings) == count
    tiny.model(seed=1).save_pretrained(folder)
    assert not torch.equal(logits_of(kvpass.load(folder, weights="int4")[0]), expected)


@pytest.mark.parametrize(
    "damage",
    [
        lambda d: d[:-300],
        lambda d: b"",
        lambda d: d[:999] + bytes([d[999] ^ 1]) + d[1000:],
        lambda d: d.replace(b'"version": 1', b'"version": 9'),
    ],
)
def test_a_damaged_or_newer_store_is_a_miss(folder, packings, damage):
    expected = logits_of(kvpass.load(folder, weights="int8")[0])
    (path,), count = home.folder("weights").iterdir(), len(packings)
    path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        assert torch.equal(logits_of(kvpass.load(folder, weights="int8")[0]), expected)
        assert len(packings) == 2 * count


def test_the_store_is_capped_and_can_be_done_without(folder, packings, monkeypatch):
    kvpass.load(folder, weights="int8", keep_packed=False)
    assert not home.folder("weights").exists()
    kvpass.load(folder, weights="int8")
    (first,) = home.folder("weights").iterdir()
    monkeypatch.setattr(packed_store, "MAX_BYTES", first.stat().st_size)
    kvpass.load(folder, weights="int4")
    assert not first.exists() and len(list(home.folder("weights").iterdir())) == 1
    monkeypatch.setenv("KVPASS_HOME", str(folder / "config.json"))
    assert logits_of(kvpass.load(folder, weights="int4")[0]).isfinite().all()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_packing_never_holds_the_whole_checkpoint(tmp_path):
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
        "initializer_range": 0.02,
    }
    large, small = (
        tiny.saved(tiny.model(**sizes), tmp_path / "large"),
        tiny.saved(tiny.model(), tmp_path / "small"),
    )
    script = (
        "import re, sys, kvpass, torch; torch.set_num_threads(1)\n"
        "for folder in sys.argv[1:]:\n"
        "    model, _ = kvpass.load(folder, weights='int4', strict=True)\n"
        "    print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    before, after = map(int, subprocess.check_output([sys.executable, "-c", script, small, large]).split())
    assert 1024 * (after - before) < (large / "model.safetensors").stat().st_size / 3


def without_tensor(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors")


def rewriting(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def configuring(**changes):
    return lambda folder: edit_config(folder, **changes)


def quantised_by(method, **settings):
    return configuring(quantization_config={"quant_method": method, **settings})


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (rewriting("model.safetensors", lambda d: d[:-9]), r"model\.safetensors is cut short.*Download"),
        (rewriting("model.safetensors", lambda d: b"\xff" * 7 + d[7:]), r"model\.safetensors is cut short"),
        (rewriting("model.safetensors", lambda d: b""), r"model\.safetensors is empty"),
        (
            rewriting("model.safetensors", lambda d: LFS_POINTER),
            r"model\.safetensors is a Git LFS.*git lfs pull",
        ),
        (rewriting("model.safetensors", lambda d: b"<!DOCTYPE html><p>Sign in"), "web page"),
        (rewriting("tokenizer.json", lambda d: LFS_POINTER), r"tokenizer\.json is a Git LFS"),
        (rewriting("tokenizer.json", lambda d: d[:50]), "tokenizer of .* cannot be read"),
        (rewriting("config.json", lambda d: d[:50]), r"config\.json is not a JSON object"),
        (lambda f: (f / "config.json").unlink(), r"no file config\.json"),
        (lambda f: [path.unlink() for path in f.glob("tokenizer*")], r"no tokenizer\.json"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "no pickled weights"),
        (without_tensor, r"lacks the tensor 'model\.layers\.1\.mlp\.up_proj\.weight'"),
        (configuring(vocab_size=10**12), r"shape \[131, 64\], but the config makes it \[1000000000000, 64\]"),
        (configuring(num_hidden_layers=10**9), "claims 1,000,000,000 layers"),
        (configuring(num_hidden_layers=3), r"lacks the tensor 'model\.layers\.2"),
        (configuring(num_hidden_layers=1), r"has the tensor 'model\.layers\.1"),
        (configuring(hidden_size="wide"), r"config\.json"),
        (configuring(model_type="t5"), "not a causal language model"),
        (configuring(model_type="unheard_of"), "'unheard_of', which transformers does not know"),
        (quantised_by("hqq"), "method is hqq"),
        (quantised_by("awq", version="GEMV"), "only GEMM"),
        (quantised_by("awq", bits=3), "3 bits"),
    ],
)
def test_a_bad_folder_is_refused_with_the_file_and_the_cause(folder, damage, complaint):
    damage(folder)
    with pytest.raises(kvpass.KVPassError, match=complaint) as raised:
        kvpass.load(folder)
    assert "a model" in str(raised.value)


def test_a_missing_shard_is_named_and_one_outside_the_folder_is_refused(tmp_path):
    folder = tiny.saved(tiny.model(), tmp_path, max_shard_size="50KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(kvpass.KVPassError, match=f"no file {shard.name}"):
        kvpass.load(folder)
    rewriting("model.safetensors.index.json", lambda d: d.replace(b'"model-', b'"../model-'))(folder)
    with pytest.raises(kvpass.KVPassError, match="lies outside"):
        kvpass.load(folder)


@pytest.mark.parametrize(
    ("source", "settings", "complaint"),
    [
        ("/no/such/folder", {}, "no file or folder"),
        ("missing.gguf", {}, "no file or folder"),
        ("", {}, "needs a hub id"),
        (torch.nn.Linear(1, 1), {}, r"call kvpass\.optimize"),
        (".", {"dtype": torch.int8}, "Valid values"),
        (".", {"weights": "int3"}, "'int8', 'int4'"),
        (".", {"trust_remote_code": "no"}, "False, True"),
    ],
)
def test_bad_arguments_are_refused(source, settings, complaint):
    with pytest.raises(kvpass.KVPassError, match=complaint):
        kvpass.load(source, **settings)


def test_remote_code_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    mark = tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(mark)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    edit_config(folder, auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"})
    assert type(kvpass.load(folder)[0]).__name__ == "LlamaForCausalLM"
    edit_config(folder, model_type="own")
    with pytest.raises(kvpass.KVPassError, match="trust_remote_code=True"):
        kvpass.load(folder)
    assert not mark.exists()
    assert type(kvpass.load(folder, trust_remote_code=True)[0]).__name__ == "OwnModel" and mark.exists()


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Offline, with two revisions of a sharded model downloaded."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (references := tmp_path / "models--owner--name" / "refs").mkdir(parents=True)
    for seed, revision in enumerate(("main", "early")):
        (references / revision).write_text(commit := str(seed) * 40)
        model = tiny.model(seed=seed, initializer_range=0.1)
        tiny.saved(model, references.parent / "snapshots" / commit, max_shard_size="50KB")


def test_a_downloaded_model_loads_offline_and_is_verified_against_its_own_revision(hub_cache):
    model, tokenizer = kvpass.load("owner/name", revision="early", weights="int8")
    tiny.assert_near(model, tiny.model(seed=1, initializer_range=0.1), 0.05)
    assert kvpass.verify(model, tokenizer, "Hello", max_new_tokens=2).ok


def test_a_hub_that_does_not_answer_is_not_taken_to_lack_the_file(hub_cache, monkeypatch):
    def unreachable(*_, **__):
        raise LocalEntryNotFoundError("no connection")

    monkeypatch.setattr("kvpass.weights.checkpoints.source.hf_hub_download", unreachable)
    monkeypatch.setattr("kvpass.weights.checkpoints.source.is_offline_mode", lambda: False)
    with pytest.raises(kvpass.KVPassError, match="could not be fetched"):
        Source("owner/name", is_local=False).find("absent.json")
