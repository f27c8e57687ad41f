"""However a model is changed, between calls or between processes, it gives the plain model's logits."""

import copy
import functools
import gc
import os
import random
import subprocess
import sys
import types
import weakref
from pathlib import Path
from typing import TypeVar

import pytest
import torch

import kvpass
from kvpass.compiler import compile as compiler

import edits
import tiny

SHORT = {"max_new_tokens": 2}


def pair(kind="llama", **options):
    baseline = edits.model(kind)
    optimized = kvpass.optimize(copy.deepcopy(baseline), **options)
    optimized.generate(**edits.INPUTS, **SHORT)
    return optimized, baseline


def assert_follows(optimized, baseline, edit, accelerated=True):
    """Returns whether the edit has moved the logits by more than the comparison allows."""
    before = tiny.logits(baseline, edits.INPUTS, **SHORT)
    edit()
    tiny.assert_parity(optimized, baseline, edits.INPUTS, accelerated, **SHORT)
    return (tiny.logits(baseline, edits.INPUTS, **SHORT) - before).abs().max() > 3e-3


@pytest.mark.parametrize("repeats", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_route_is_followed(monkeypatch, repeats):
    optimized, baseline = pair(strict=True)
    for name in edits.ALL:
        with monkeypatch.context() as patch:
            for seed in (1, 2) if repeats or name == "a closure" else (1,):
                edit = functools.partial(edits.apply, name, seed, patch, optimized, baseline)
                assert assert_follows(optimized, baseline, edit), name


def test_random_edits_between_calls(watching, monkeypatch):
    rng, kind = random.Random(watching), "mixtral" if watching == "MarkedPages" else "llama"
    optimized, baseline = pair(kind, strict=True)
    names = [*rng.sample(list(edits.ALL), 4), *edits.VALUES]
    rng.shuffle(names)
    moved = 0
    for seed, name in enumerate(names):
        edit = functools.partial(edits.apply, name, seed, monkeypatch, optimized, baseline)
        moved += assert_follows(optimized, baseline, edit)
    assert moved > len(names) / 2


def answer_with_random_edits(folder, seeds):
    """Returns how many tokens came from the folder, for each."""
    reused = []
    for seed in seeds:
        rng, optimized, baseline = random.Random(seed), edits.model(), edits.model()
        with pytest.MonkeyPatch.context() as patch:
            for names in (edits.VALUES, edits.SETTINGS, edits.CODE):
                if seed and rng.random() < 0.5:
                    edits.apply(rng.choice(list(names)), seed, patch, optimized, baseline)
            kvpass.optimize(optimized, cache_dir=folder, strict=True)
            tiny.assert_parity(optimized, baseline, edits.INPUTS, **SHORT)
            reused.append(kvpass.report(optimized).last.reused_tokens)
            kvpass.cache(optimized).flush()
    return reused


@pytest.mark.slow
def test_random_edits_between_processes_that_share_plans_and_kv(tmp_path):
    answer_with_random_edits(tmp_path, range(6))
    script = f"""from test_never_stale import answer_with_random_edits as answer
answer({str(tmp_path)!r}, range(6, 12))
assert min(answer({str(tmp_path)!r}, range(6))) >= 64"""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(f).parent) for f in (__file__, tiny.__file__))
    }
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=300)


@pytest.mark.parametrize("is_patched_first", [True, False])
def test_a_stored_plan_is_not_taken_across_a_patch_that_hides_as_the_original(captures, is_patched_first):
    for is_patched in (is_patched_first, not is_patched_first):
        with pytest.MonkeyPatch.context() as patch:
            if is_patched:
                edits.apply("later positions stretched", 0, patch, edits.model())
            tiny.assert_parity(*pair(strict=True), edits.INPUTS)
    assert len(captures) == 2


def test_scoring_and_the_models_own_draft_follow_too(cheap_nodes, monkeypatch):
    optimized, baseline = pair(speculate="self", strict=True)
    for name in ("one value through .data", "a plain object", "a class swapped"):
        edits.apply(name, 1, monkeypatch, optimized, baseline)
        with torch.no_grad():
            ours, theirs = (made(edits.INPUTS["input_ids"]).logits for made in (optimized, baseline))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
        tiny.assert_parity(optimized, baseline, edits.INPUTS)


def test_a_change_that_leaves_the_ops_alone_keeps_the_kv(monkeypatch):
    optimized, _ = pair()
    kind = type(optimized.model.norm)
    original = kind.forward
    for change in (
        lambda: setattr(optimized.model.layers[0], "note", "mine"),
        lambda: setattr(optimized.config, "name_or_path", "elsewhere"),
        lambda: monkeypatch.setattr(kind, "forward", lambda self, x: original(self, x)),
        lambda: optimized.requires_grad_(False),
    ):
        change()
        optimized.generate(**edits.INPUTS, **SHORT)
        assert kvpass.report(optimized).last.reused_tokens >= 64


def test_what_the_forward_pass_never_reads_is_neither_searched_nor_kept(monkeypatch):
    model, owner = tiny.model(), tiny.model()
    model.records, model.owner = [{"text": str(i)} for i in range(5000)], weakref.ref(owner)
    model.model.spare = types.SimpleNamespace(lazy=torch.nn.LazyLinear(3))
    kvpass.optimize(model, strict=True)
    monkeypatch.setattr(compiler, "record", None)
    monkeypatch.setenv("UNRELATED", "1")
    model.records[7]["text"] = "changed"
    del owner
    gc.collect()
    model.generate(**edits.INPUTS, **SHORT)
    assert kvpass.report(model).last.accelerated and model.owner() is None


def test_what_a_hook_collects_is_not_kept():
    model, collected = kvpass.optimize(tiny.model()), []
    model.lm_head.register_forward_hook(lambda module, inputs, output: collected.append(output))
    with pytest.warns(kvpass.FallbackWarning, match="forward hook"):
        for _ in range(2):
            model.generate(**edits.INPUTS, **SHORT)
    first = weakref.ref(collected[0])
    collected.clear()
    assert first() is None


def test_a_buffer_of_a_subclass_is_watched_and_a_sparse_one_falls_back():
    class Tagged(torch.Tensor):
        pass

    class Gated(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.gate.to_dense().as_subclass(torch.Tensor)

    optimized, baseline = tiny.pair()
    for made in (optimized, baseline):
        made.lm_head.__class__ = Gated
        made.lm_head.register_buffer("gate", torch.ones(tiny.VOCABULARY).as_subclass(Tagged))
    for _ in range(2):
        tiny.assert_parity(optimized, baseline, edits.INPUTS, **SHORT)
        optimized.lm_head.gate.mul_(2), baseline.lm_head.gate.mul_(2)
    optimized.lm_head.gate = baseline.lm_head.gate = torch.ones(tiny.VOCABULARY).to_sparse()
    with pytest.warns(kvpass.FallbackWarning):
        tiny.assert_parity(optimized, baseline, edits.INPUTS, accelerated=False, **SHORT)


def test_an_attribute_that_hides_its_dict_is_guarded_like_any_other():
    model = tiny.model()
    model.kind = TypeVar("kind")  # from Python 3.12 on, it has a dict and no `__dict__`
    tiny.assert_parity(kvpass.optimize(model, strict=True), tiny.model(), tiny.prompts(5))
