"""Faults are planted in plans and kernels, and the self-check has to find each."""

import dataclasses
import json

import pytest
import torch

import kvpass
from kvpass.compiler import compile as compiler
from kvpass.compiler.self_check.check import SelfCheck
from kvpass.kernels import ops
from kvpass.kernels.interpreter import op_named
from kvpass.kernels.plan import Instruction, Var
from kvpass.runtime.bound_plan import with_vars
from kvpass.runtime.decoder import Decoder
from kvpass.system import home

import tiny

FORMS = {
    "fp32": (torch.float32, None),
    "bf16": (torch.bfloat16, None),
    "int8": (torch.bfloat16, "int8"),
    "int4": (torch.float16, "int4"),
}
# With weights as small as real ones, and a window in its second layer.
SETTINGS = {"initializer_range": 0.05, "num_hidden_layers": 3, "max_window_layers": 1}
SETTINGS |= {"use_sliding_window": True, "sliding_window": 4096}


def changed(op, nth=0, **changes):
    """Each change is a new value for an argument, or a function of all the old ones."""

    def plant(plan):
        target = [i for i in plan.instructions() if i.op.name == op][nth]
        new = {
            name: change(vars(target.op)) if callable(change) else change for name, change in changes.items()
        }
        faulty = dataclasses.replace(target, op=ops.changed(target.op, **new))
        return dataclasses.replace(
            plan, segments=[[faulty if i is target else i for i in s] for s in plan.segments]
        )

    return plant


def without_a_layer(plan):
    skipping = plan.segments[1][-1].out
    return changed("norm", 4, x=skipping)(changed("select_rows", 1, x=skipping)(plan))


def with_positions_clamped(most):
    def plant(plan):
        first, *rest = plan.position_table.program
        clamp = Instruction(op_named("aten.clamp.default", [plan.positions, 0, most], {}), Var(10_000))
        program = [clamp, with_vars(first, {plan.positions: clamp.out}), *rest]
        return dataclasses.replace(
            plan, position_table=dataclasses.replace(plan.position_table, program=program)
        )

    return plant


FAULTS = {
    "a dropped bias": changed("linear", 3, bias=None),
    "a dropped residual": changed("linear", 1, residual=None),
    "a dropped norm weight": changed("norm", 5, weight=None),
    "a scale 2% off": changed("attend", 1, scale=lambda old: old["scale"] * 1.02),
    "a window one too long": changed("attend", 1, window=4097),
    "a window where there is none": changed("attend", 0, window=2048),
    "a soft cap": changed("attend", 0, softcap=5.0),
    "an epsilon ten times too large": changed("norm", 0, eps=1e-5),
    "a centred norm": changed("norm", 3, centred=True),
    "swapped rotary halves": changed(
        "attend", 2, first=lambda old: old["second"], second=lambda old: old["first"]
    ),
    "keys that are not rotated": changed("store_kv", 2, cos=None, sin=None),
    "swapped gate and up": changed("gated_linear", 2, weights=lambda old: old["weights"][::-1]),
    "a similar activation": changed("gated_linear", 1, activation="quick_gelu"),
    "a layer left out": without_a_layer,
    "positions that stop at a block's edge": with_positions_clamped(63),
    "positions that stop at 32,768": with_positions_clamped(32_768),
}


@pytest.mark.parametrize("form", [pytest.param(f, marks=[pytest.mark.slow] * (f == "int8")) for f in FORMS])
def test_every_planted_fault_is_caught(captures, monkeypatch, form):
    dtype, weights = FORMS[form]
    model = kvpass.optimize(tiny.model("qwen2", dtype, **SETTINGS), weights=weights, strict=True)
    plan = model.generate.current_engine().decoder.plan
    monkeypatch.setattr(compiler.plan_cache, "load", lambda *_: None)
    for name, plant in FAULTS.items():
        monkeypatch.setattr(compiler, "_make_plan", lambda _, plant=plant: (plant(plan), []))
        with pytest.raises(kvpass.errors.Unsupported, match=r"compiled model's .* in the self-check"):
            compiler.compile_model(model, "generic")
            pytest.fail(f"{name} passed")


def test_wrong_kernels_are_caught_though_the_plan_has_passed_before(captures, monkeypatch):
    kvpass.optimize(tiny.model(), strict=True)
    run = Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda *arguments: run(*arguments) * 1.01)
    with pytest.raises(kvpass.KVPassError, match="kernels' logits differ"):
        kvpass.optimize(tiny.model(), strict=True)


def test_a_model_that_fails_the_self_check_is_recorded_once(captures, monkeypatch):
    recordings, record = [], compiler.record
    monkeypatch.setattr(compiler, "record", lambda model: recordings.append(1) or record(model))
    monkeypatch.setattr("kvpass.compiler.self_check.check._PLAN_TOLERANCE", -1)
    with pytest.warns(kvpass.FallbackWarning, match="self-check"):
        kvpass.optimize(tiny.model())
    assert len(recordings) == 1


@pytest.fixture
def plan_checks(captures, monkeypatch):
    """A list that grows whenever a plan is compared with the original."""
    seen, check = [], SelfCheck._check_plan
    monkeypatch.setattr(SelfCheck, "_check_plan", lambda *arguments: seen.append(1) or check(*arguments))
    return seen


def test_a_plan_is_checked_once_for_all_weights_but_those_that_could_hide_a_fault(plan_checks):
    blank = tiny.model("qwen2")
    blank.model.layers[0].self_attn.q_proj.bias.data.zero_()
    for model, checks in ((blank, 1), (tiny.model("qwen2"), 2), (tiny.model("qwen2", seed=1), 2)):
        kvpass.optimize(model, strict=True)
        assert len(plan_checks) == checks


@pytest.mark.parametrize("damage", [lambda _: "", lambda text: json.dumps(json.loads(text) | {"version": 2})])
def test_a_damaged_verdict_is_checked_again(plan_checks, damage):
    kvpass.optimize(tiny.model(), strict=True)
    for path in home.folder("checks").iterdir():
        path.write_text(damage(path.read_text()))
    kvpass.optimize(tiny.model(), strict=True)
    assert len(plan_checks) == 2


def test_one_huge_value_in_the_first_token_is_no_fault():
    """Trained models have such values, and 16 bits turn that token's logits into noise."""
    model = tiny.model(dtype=torch.bfloat16, initializer_range=0.05)
    model.model.layers[0].mlp.down_proj.weight.data[7] *= 3000
    assert not kvpass.report(kvpass.optimize(model, strict=True)).fallbacks
