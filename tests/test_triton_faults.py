"""Planted faults in the GPU's kernels: each costs one warning, and no token."""

import copy
import warnings

import hybrids
import pytest
import torch

import kvpass
from kvpass.cli import gpu_checks
from kvpass.kernels import ops, selection

import tiny

pytest.importorskip("triton")
from kvpass.kernels.triton import cuda_graph, launcher, replay, step_layout, trial, verdicts
from kvpass.kernels.triton.launch import Launch
from kvpass.kernels.triton.table import KERNELS

pytestmark = [pytest.mark.triton, pytest.mark.trials]
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}
SMALL |= {"num_hidden_layers": 1, "device": tiny.TRITON_DEVICE}
LONG = 20  # the self-check's steps are shorter


@pytest.fixture(autouse=True)
def known_verdicts():
    with verdicts.retrying() as known:
        yield known


def only_tried(monkeypatch, *kinds):
    """The other ops' trials would take most of the interpreter's time."""
    cases_for = launcher.cases_for
    monkeypatch.setattr(launcher, "cases_for", lambda op, *a: cases_for(op, *a) if type(op) in kinds else ())


class Refused(Launch):
    def run(self, target):
        raise RuntimeError("Triton Error [CUDA]: too many resources requested for launch")


class Uncompiled(Launch):
    def variant(self, target):
        raise RuntimeError("ptxas failed")


def plant(monkeypatch, fault, least_rows, kind=ops.Linear):
    right = KERNELS[kind]

    def launches(ctx, op, out):
        if ctx.rows < least_rows:
            return right(ctx, op, out)
        if fault == "gives wrong results":
            return right(ctx, ops.changed(op, activation="gelu"), out)
        broken = {"does not compile": Uncompiled, "does not launch": Refused}[fault]
        return [broken(one.kernel, one.grid, *one.arguments, **one.settings) for one in right(ctx, op, out)]

    monkeypatch.setitem(KERNELS, kind, launches)
    only_tried(monkeypatch, kind)


def warnings_of(baseline, new=2, **options):
    """From `optimize` and two calls, which must give the baseline's tokens."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", kvpass.FallbackWarning)
        model = kvpass.optimize(copy.deepcopy(baseline), backend="triton", speculate="off", **options)
        is_served = kvpass.report(model).backend == "triton"
        for seed in range(2):
            tiny.assert_parity(model, baseline, tiny.prompts(LONG, seed=seed), is_served, max_new_tokens=new)
    return model, [str(w.message) for w in caught if w.category is kvpass.FallbackWarning]


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


FAULTS = ["gives wrong results", "does not compile", "does not launch"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_optimize_meets_leaves_the_original_code(monkeypatch, fault):
    plant(monkeypatch, fault, least_rows=0)
    model, [warning] = warnings_of(tiny.model(**SMALL))
    assert f"the kernel for linear {fault}" in warning and "original code" in warning
    assert kvpass.report(model).backend == "transformers"


@pytest.mark.parametrize("fault", [FAULTS[0], *map(slow, FAULTS[1:])])
def test_a_fault_within_a_call_leaves_that_op_to_torch_and_no_kv_on_disk(monkeypatch, tmp_path, fault):
    plant(monkeypatch, fault, least_rows=LONG)
    model, [warning] = warnings_of(tiny.model(**SMALL), cache_dir=tmp_path)
    assert f"the kernel for linear {fault}" in warning and "that op runs on torch" in warning
    assert [fault in fallback for fallback in kvpass.report(model).fallbacks] == [True]
    kvpass.cache(model).flush()
    assert not kvpass.cache(model).stats().disk_bytes


def test_with_strict_a_fault_raises_every_time_and_other_calls_work(monkeypatch):
    plant(monkeypatch, "gives wrong results", least_rows=LONG)
    model, baseline = tiny.pair(options={"backend": "triton", "strict": True}, **SMALL)
    for _ in range(2):
        with pytest.raises(kvpass.KVPassError, match=r"strict=True: the kernel for linear gives wrong"):
            tiny.answer(model, tiny.text(LONG))
    tiny.assert_parity(model, baseline, tiny.prompts(4), max_new_tokens=2)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: tiny.model("mixtral", num_local_experts=4, **SMALL), {"kv": "int8"}),
        (lambda: hybrids.model("mamba", num_hidden_layers=1, device=tiny.TRITON_DEVICE), {}),
    ],
    ids=["experts", "states"],
)
def test_torch_takes_over_from_any_launch_in_the_middle_of_a_step(monkeypatch, make, options):
    only_tried(monkeypatch)
    model, baseline = kvpass.optimize(make(), backend="triton", **options), make()
    run, left = Launch.run, iter(range(4))
    monkeypatch.setattr(Launch, "run", lambda *a: (run if next(left, None) is not None else Refused.run)(*a))
    with pytest.warns(kvpass.FallbackWarning, match="does not launch") as caught:
        tiny.assert_parity(model, baseline, tiny.prompts(LONG), max_new_tokens=3)
    assert len(caught) == 1


@pytest.mark.slow
def test_torch_reads_packed_weights_in_a_kernels_place(monkeypatch):
    plant(monkeypatch, "does not launch", least_rows=LONG)
    model = kvpass.optimize(tiny.model(**SMALL), backend="triton", weights="int8")
    with pytest.warns(kvpass.FallbackWarning, match="linear does not launch"):
        tiny.assert_near(model, kvpass.restore(copy.deepcopy(model)), 0.05)


def _no_branches(monkeypatch):
    monkeypatch.setattr(step_layout, "_by_branch", lambda tile, *_: [tile])


def _other_sealed_blocks(monkeypatch):
    right = KERNELS[ops.Attend]
    monkeypatch.setitem(
        KERNELS, ops.Attend, lambda ctx, op, out: right(ctx, ops.changed(op, sealed=op.sealed.flip(0)), out)
    )


def _no_sealing(monkeypatch):
    right = KERNELS[ops.SealKV]
    monkeypatch.setitem(
        KERNELS, ops.SealKV, lambda ctx, op, out: right(ctx, ops.changed(op, sealed=op.sealed.clone()), out)
    )


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [(_no_branches, ops.Attend), slow(_other_sealed_blocks, ops.Attend), slow(_no_sealing, ops.SealKV)],
)
def test_a_trial_finds_a_fault_on_a_path_that_no_step_has_taken_yet(monkeypatch, spoil, kind):
    spoil(monkeypatch)
    only_tried(monkeypatch, kind)
    with pytest.raises(kvpass.KVPassError, match=f"the kernel for {kind.name} gives wrong results"):
        model = kvpass.optimize(
            tiny.model(**SMALL), backend="triton", kv="int4", cache_memory="1MiB", strict=True
        )
        tiny.answer(model, tiny.text(128), new=1)


@pytest.mark.parametrize("fault", [slow(None), FAULTS[0], slow(FAULTS[2]), slow("can be recorded")])
def test_a_graph_is_used_only_if_it_gives_the_bits_of_single_launches(monkeypatch, known_verdicts, fault):
    only_tried(monkeypatch)
    graphs, is_planted, init = [], False, replay.Replay.__init__

    class Graph:
        def __init__(self, launch_all):
            if is_planted and fault == "can be recorded":
                raise cuda_graph.DriverError("cuStreamEndCapture failed")
            self.launch_all, self.is_wrong = launch_all, is_planted and fault
            graphs.append(self)

        def launch(self):
            if self.is_wrong == "does not launch":
                raise cuda_graph.DriverError("cuGraphLaunch failed")
            for _ in range(1 + bool(self.is_wrong)):  # a state then takes each token twice
                self.launch_all()

    monkeypatch.setattr(replay, "CudaGraph", Graph)
    monkeypatch.setattr(
        replay.Replay, "__init__", lambda self, *a: init(self, *a) or setattr(self, "_attempts", 1)
    )
    baseline = hybrids.model("mamba", num_hidden_layers=1, device=tiny.TRITON_DEVICE)
    model = kvpass.optimize(copy.deepcopy(baseline), backend="triton", speculate="off")
    is_planted = True
    known_verdicts.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", kvpass.FallbackWarning)
        _, logits = tiny.answer(model, tiny.text(9), new=1, prefill_chunk_size=3)
    torch.testing.assert_close(logits, tiny.answer(baseline, tiny.text(9), new=1)[1], rtol=0, atol=1e-3)
    assert graphs and [fault in str(w.message) for w in caught if "kvpass" in str(w.message)] == [
        True
    ] * bool(fault)


def test_a_verdict_is_stored_for_its_subject_alone_and_a_damaged_file_is_none(tmp_path, monkeypatch):
    monkeypatch.setenv("KVPASS_HOME", str(tmp_path))
    verdicts.Verdicts("a GPU").add(("linear", 1), verdicts.PASSED)
    asked = ("a GPU", 1), ("a GPU", 2), ("another", 1)
    assert [verdicts.Verdicts(gpu).of(("linear", n)) for gpu, n in asked] == [verdicts.PASSED, None, None]
    [file] = (tmp_path / "trials").iterdir()
    file.write_bytes(b"pass")
    assert verdicts.Verdicts("a GPU").of(("linear", 1)) is None


def test_a_kernel_that_took_the_device_with_it_is_never_launched_again(monkeypatch):
    def crash(*_):
        patch.setattr(launcher.Launcher, "wait", lambda _: Refused.run(None, None))
        raise RuntimeError("an illegal memory access was encountered")

    with monkeypatch.context() as patch, pytest.raises(kvpass.KVPassError, match="Start the program again"):
        patch.setattr(trial, "passes", crash)
        kvpass.optimize(tiny.model(**SMALL), backend="triton")
    _, [warning] = warnings_of(tiny.model(**SMALL))
    assert "the kernel for embedding has crashed" in warning


def test_a_gpu_without_kernels_keeps_the_original_code_unless_torch_is_asked_for():
    with pytest.raises(kvpass.KVPassError, match="no kernels for the device mps"):
        selection.backend_for_a_model("auto", torch.device("mps"))
    assert selection.backend_for_a_model("torch", torch.device("mps")) == "torch"


@pytest.mark.parametrize("fault", [slow(None), FAULTS[0]])
def test_doctor_tries_the_kernels_and_names_one_that_fails(monkeypatch, fault):
    plant(monkeypatch, "gives wrong results", least_rows=LONG if fault else 1000)
    monkeypatch.setattr(gpu_checks, "_PROMPT", LONG)
    monkeypatch.setattr(gpu_checks, "_REPLY", 1)
    monkeypatch.setattr(gpu_checks, "CONFIG", tiny.COMMON | {"model_type": "llama", "num_hidden_layers": 1})
    monkeypatch.setattr(gpu_checks, "SAMPLES", {"fp32": gpu_checks.SAMPLES["fp32"]})
    [finding] = gpu_checks.of_samples(tiny.TRITON_DEVICE)
    assert finding.status == ("failed" if fault else "ok")
    assert (f"linear {fault}" if fault else "agree with their references") in finding.detail
