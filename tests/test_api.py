"""The public functions, and promise 4: the model stays a transformers model."""

import copy
import dataclasses
import gc
import io
import json
import weakref

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import kvpass

import tiny

INPUTS = tiny.prompts(9)


def test_optimize_returns_the_same_object_and_touches_nothing_else():
    model = tiny.model()
    sibling = AutoModelForCausalLM.from_config(model.config)
    config, weights, generator = (
        model.config.to_dict(),
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
    )
    assert kvpass.optimize(model) is model and type(model) is transformers.LlamaForCausalLM
    assert torch.equal(torch.get_rng_state(), generator)
    assert model.config.to_dict() == config and model.config._attn_implementation == "sdpa"
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert sibling.generate.__func__ is transformers.GenerationMixin.generate


def test_optimize_twice_is_harmless_and_restore_undoes_it_all():
    baseline = tiny.model()
    model = copy.deepcopy(baseline)
    attributes = set(vars(model))
    kvpass.optimize(kvpass.optimize(model), backend="generic")
    tiny.assert_parity(model, baseline, INPUTS)
    assert kvpass.report(model).backend == "generic"
    assert kvpass.restore(kvpass.restore(model)) is model
    assert set(vars(model)) == attributes
    assert torch.equal(tiny.logits(model, INPUTS), tiny.logits(baseline, INPUTS))
    with pytest.raises(kvpass.KVPassError, match="not optimized"):
        kvpass.report(model)


def test_a_generate_of_the_users_own_is_kept_and_put_back():
    model = tiny.model()
    model.generate = own = lambda **kwargs: "mine"
    with pytest.warns(kvpass.FallbackWarning, match="already been replaced"):
        kvpass.optimize(model)
    assert model.generate(**INPUTS) == "mine"
    assert kvpass.restore(model).generate is own


def test_forward_and_training_are_untouched():
    for model in (models := tiny.pair()):
        model(**INPUTS, labels=INPUTS["input_ids"]).loss.backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(*(m.parameters() for m in models), strict=True))


def test_a_saved_model_loads_as_a_plain_one(tmp_path):
    optimized, _ = tiny.pair("gpt2")
    optimized.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "generate" not in vars(loaded)
    tiny.assert_parity(optimized, loaded, INPUTS)


def _through_torch_save(model):
    torch.save(model, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _through_torch_save])
def test_a_copy_is_optimized_and_independent(duplicate):
    optimized, baseline = tiny.pair(options={"backend": "generic"})
    twin = duplicate(optimized)
    assert kvpass.report(twin).backend == "generic"
    optimized.lm_head.weight.data.zero_()
    tiny.assert_parity(twin, baseline, INPUTS)


def test_a_dropped_model_is_freed():
    optimized, _ = tiny.pair()
    optimized.generate(**INPUTS, max_new_tokens=2)
    references = [weakref.ref(optimized), weakref.ref(optimized.generate.current_engine())]
    del optimized
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("route", ["wrapper", "compile", "forward"])
def test_a_model_that_has_been_through_torch_compile_is_accepted(route):
    baseline, graphs = tiny.model(), []
    model = copy.deepcopy(baseline)
    if route == "wrapper":
        model = torch.compile(model, backend=graphs.append)
    elif route == "compile":
        model.compile(backend=graphs.append)
    else:
        model.forward = torch.compile(model.forward, backend=graphs.append)
    assert kvpass.optimize(model) is model
    tiny.assert_parity(model, baseline, INPUTS)
    assert not graphs


def test_the_report_prints_and_is_json_ready():
    optimized, _ = tiny.pair(dtype=torch.bfloat16, options={"speculate": "off"})
    assert kvpass.report(optimized).last is None and "none yet" in str(kvpass.report(optimized))
    optimized.generate(**INPUTS, max_new_tokens=5)
    report = kvpass.report(optimized)
    data = json.loads(json.dumps(report.to_dict()))
    assert data["last"].pop("ttft_s") > 0 and data["last"].pop("tokens_per_s") > 0
    assert data["last"].pop("tokens_per_step") == 1
    counts = (
        "tokens",
        "disk_tokens",
        "stop_token",
        "approximate_tokens",
        "recomputed_tokens",
        "restored_tokens",
    )
    assert data["last"].pop("reuse") == [dict.fromkeys(counts, 0) | {"stop": "new"}]
    assert (
        data["last"].pop("approximate_tokens") == data.pop("streamed_bytes") == data.pop("state_bytes") == 0
    )
    assert data == {
        "backend": tiny.BACKENDS[0],
        "fallbacks": [],
        "draft_bytes": 0,
        "weight_bytes": 2 * optimized.num_parameters(),
        "kv_bytes_per_token": 2 * 2 * 2 * 16 * 2,
        "last": {"accelerated": True, "prompt_tokens": 9, "reused_tokens": 0, "new_tokens": 5, "steps": 4},
    }
    assert tiny.BACKENDS[0] in str(report) and "5 new in 4 steps (1.00 tokens a step)" in str(report)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"bakend": "avx2"}, "no option named 'bakend'.*backend, strict"),
        ({"backend": "cuda"}, f"values: {str(['auto', *tiny.BACKENDS])[1:-1]} on this CPU"),
        ({"strict": 1}, "False, True"),
        ({"kv": "int5"}, "kv='int5'.*None"),
        *(
            ({"cache_memory": size}, "not a size")
            for size in ("lots", "2 parsecs", 0, -5, True, float("nan"), [])
        ),
    ],
)
def test_a_wrong_option_is_refused_with_the_valid_ones_and_changes_nothing(options, complaint):
    optimized, baseline = tiny.pair(options={"backend": "generic"})
    for attempt in (lambda: kvpass.Options(**options), lambda: kvpass.optimize(optimized, **options)):
        with pytest.raises(kvpass.KVPassError, match=complaint):
            attempt()
    tiny.assert_parity(optimized, baseline, INPUTS)
    assert kvpass.report(optimized).backend == "generic"


def test_options_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        kvpass.Options().strict = True


def test_a_backend_that_this_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr("kvpass.kernels.selection.native_backends", lambda: {"generic": "generic"})
    with pytest.raises(kvpass.KVPassError, match=r"cannot run on this CPU.*'auto', 'generic', 'torch'"):
        kvpass.optimize(tiny.model(), backend="avx512")


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: "gpt2",
        lambda: torch.nn.Linear(2, 2),
        lambda: AutoModel.from_config(tiny.model().config),
        lambda: AutoModelForSeq2SeqLM.from_config(
            AutoConfig.for_model("t5", d_model=8, d_ff=8, num_layers=1)
        ),
    ],
)
def test_what_is_no_causal_lm_is_refused(make):
    with pytest.raises(kvpass.KVPassError, match=r"causal language model.*AutoModelForCausalLM"):
        kvpass.optimize(make())


def test_a_progress_line_shows_only_while_compiling(captures, capsys):
    transformers.logging.enable_progress_bar()
    try:
        model = kvpass.optimize(tiny.model())
        assert "kvpass: compiling" in capsys.readouterr().err
        kvpass.optimize(model)
        assert capsys.readouterr().err == ""
    finally:
        transformers.logging.disable_progress_bar()


@pytest.mark.parametrize("backend", ["generic", "torch"])
def test_the_debug_switch_prints_each_passs_graph_and_each_ops_time(monkeypatch, capsys, backend):
    from kvpass.passes.pipeline import DECODER_PASSES

    monkeypatch.setenv("KVPASS_DEBUG", "1")
    kvpass.optimize(tiny.model(), backend=backend).generate(**INPUTS, max_new_tokens=3)
    printed = capsys.readouterr().err
    assert all(f"after {kind.__name__}" in printed for kind in DECODER_PASSES)
    rows = [line.split() for line in printed.split("decode ops")[1].splitlines()]
    assert ["gated_linear", "->", "96", "4"] in [row[:4] for row in rows]


@pytest.mark.parametrize("options", [{}, {"reuse": "chunks"}, {"speculate": "self"}], ids=str)
def test_results_and_a_restored_models_cache_are_freed_without_a_garbage_collection(options):
    optimized, _ = tiny.pair(options=options)
    gc.disable()
    try:
        with torch.no_grad():
            kept = [weakref.ref(optimized(INPUTS["input_ids"]).logits)]
        kept.append(weakref.ref(tiny.detailed(optimized, INPUTS).logits[0]))
        optimized.generate_batch([[3, 4]], max_new_tokens=2)
        kept.append(weakref.ref(optimized.generate.current_engine().decoder.kv))
        kvpass.restore(optimized)
        assert [reference() for reference in kept] == [None] * 3
    finally:
        gc.enable()
