import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kvpass
from kvpass.compiler import plan_cache
from kvpass.compiler.capture import recording
from kvpass.compiler.compile import compile_model
from kvpass.weights.model_tensors import named_tensors

import tiny

INPUTS = tiny.prompts(9)


def signature_of(model):
    return recording.signature_of(recording.record(model))


def only_file():
    (path,) = plan_cache.folder().iterdir()
    return path


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "phi3", "apertus"])
def test_a_plan_reads_back_equal(captures, kind):
    model = tiny.model(kind, torch.bfloat16)
    plan = compile_model(model, "generic").plan
    assert plan_cache.load(only_file().stem, named_tensors(model))[0] == plan


def test_a_model_of_the_same_shape_uses_the_stored_plan_with_its_own_weights(captures):
    kvpass.optimize(tiny.model("gemma2", seed=1))
    tiny.assert_parity(*tiny.pair("gemma2"), INPUTS)
    assert len(captures) == 1


@pytest.mark.slow
def test_another_process_finds_the_plan(captures):
    kvpass.optimize(tiny.model("gemma2"))
    script = "import kvpass, tiny; kvpass.compiler.compile.lower = None"
    environment = os.environ | {"PYTHONHASHSEED": "123", "PYTHONPATH": str(Path(tiny.__file__).parent)}
    script += "; model = tiny.model('gemma2'); kvpass.optimize(model, strict=True)"
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=300)


@pytest.mark.parametrize(
    "change",
    [
        {"sliding_window": 1000},
        {"rms_norm_eps": 1.1e-6},
        {"tie_word_embeddings": True},
        {"dtype": torch.bfloat16},
        {"hidden_act": "gelu"},
    ],
)
def test_what_the_self_check_could_miss_changes_the_signature(change):
    assert signature_of(tiny.model("mistral", **change)) != signature_of(tiny.model("mistral"))


def _newer_version(data):
    header, body = data.split(b"\n", 1)
    return json.dumps(json.loads(header) | {"version": plan_cache.FORMAT_VERSION + 1}).encode() + b"\n" + body


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b'"window":0', b'"window":9'),
        lambda data: bytes(range(256)) * 9,
        _newer_version,
    ],
)
def test_a_damaged_file_is_a_miss_and_is_replaced(captures, damage):
    kvpass.optimize(tiny.model())
    intact = only_file().read_bytes()
    only_file().write_bytes(damage(intact))
    tiny.assert_parity(*tiny.pair(), INPUTS)
    assert len(captures) == 2 and only_file().read_bytes() == intact


@pytest.mark.parametrize("other", [{"hidden_act": "relu"}, {"num_hidden_layers": 3}, {"head_dim": 32}])
def test_a_well_formed_plan_for_another_model_is_compiled_over(captures, other):
    plan_cache.store(signature_of(tiny.model()), compile_model(tiny.model(**other), "generic").plan, {})
    tiny.assert_parity(*tiny.pair(), INPUTS)
    assert len(captures) == 2


def test_a_folder_that_cannot_be_written_costs_only_time(captures, caplog):
    plan_cache.folder().write_text("a file in the way")
    tiny.assert_parity(*tiny.pair(), INPUTS)
    assert "could not store its plan" in caplog.text


def test_old_plans_are_evicted_and_other_files_left_alone(captures, monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_PLANS", 2)
    plan = compile_model(tiny.model(), "generic").plan
    shutil.move(only_file(), plan_cache.folder() / "notes.txt")
    for age, name in enumerate("abc"):
        plan_cache.store(name * 32, plan, {})
        os.utime(plan_cache.folder() / f"{name * 32}.plan", (age, age))
    assert sorted(path.name[:5] for path in plan_cache.folder().iterdir()) == ["bbbbb", "ccccc", "notes"]
