"""An op's one definition serves the passes, the stored plan and every backend."""

import re
import warnings
from pathlib import Path

import pytest
import torch
from torch.fx import Node

import kvpass
from kvpass.compiler import compile as compiler
from kvpass.kernels import ops
from kvpass.kernels.plan import Instruction, Var
from kvpass.kernels.plan_text import from_text, to_text
from kvpass.passes import pipeline
from kvpass.passes.graph import is_constant, op_of, val
from kvpass.passes.lower import lower

import tiny

GUIDE = Path(__file__).parents[2] / "docs/internals/adding-an-op.md"


@pytest.fixture
def softshrink(captures, monkeypatch):
    """Runs the guide's example, which adds an op and its pass."""
    passes = list(pipeline.DECODER_PASSES)
    monkeypatch.setattr(ops.Op, "by_name", dict(ops.Op.by_name))
    try:
        with pytest.warns(
            kvpass.FallbackWarning, match=r"no kernel .* model.layers.0.mlp.act_fn \(Softshrink\)"
        ):
            exec(
                re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1],
                added := {"__name__": __name__},
            )
        yield added["Softshrink"]
    finally:
        pipeline.DECODER_PASSES[:] = passes


def with_softshrink(backend):
    device = tiny.TRITON_DEVICE if backend == "triton" else "cpu"
    model = tiny.model(num_hidden_layers=1, num_attention_heads=2, device=device)
    model.model.layers[0].mlp.act_fn = torch.nn.Softshrink(0.01)
    return model


@pytest.mark.parametrize("backend", ["generic", "torch", pytest.param("triton", marks=pytest.mark.triton)])
def test_an_op_with_no_kernel_runs_on_its_reference_also_from_a_stored_plan(softshrink, captures, backend):
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", kvpass.FallbackWarning)
            model = kvpass.optimize(with_softshrink(backend), backend=backend)
        tiny.assert_parity(model, with_softshrink(backend), tiny.prompts(5), max_new_tokens=2)
        assert [op.limit for op in model.generate.current_engine().decoder.plan.ops(softshrink)] == [0.01]
    assert len(captures) == 2  # the guide's model, and this one


@pytest.mark.triton
@pytest.mark.trials
@pytest.mark.parametrize("finding", ["softshrink gives wrong results", "kernels' logits differ"])
def test_a_new_kernel_is_used_and_its_trial_and_the_self_check_each_find_a_wrong_one(
    softshrink, monkeypatch, finding
):
    from kvpass.kernels.triton import rowwise
    from kvpass.kernels.triton.program import TritonProgram

    def relu(ctx, op, out):
        return rowwise.activate(ctx, ops.Activate(x=op.x, activation="relu"), out)

    monkeypatch.setitem(TritonProgram.kernels, softshrink, relu)
    if "logits" in finding:
        monkeypatch.setattr("kvpass.kernels.triton.trial.passes", lambda *_: True)
        monkeypatch.setattr("kvpass.kernels.triton.verdicts.Verdicts.add", lambda *_: None)
    with pytest.raises(kvpass.KVPassError, match=finding):
        kvpass.optimize(with_softshrink("triton"), backend="triton", strict=True)


@pytest.mark.parametrize("kind", ["gpt2", "cohere", "mixtral"])
def test_the_shape_rules_give_the_widths_that_the_model_computed(captures, monkeypatch, kind):
    graphs = []
    monkeypatch.setattr(compiler, "lower", lambda graph: graphs.append(graph) or lower(graph))
    compiler.compile_model(tiny.model(kind, num_hidden_layers=1), "torch")
    nodes = [n for n in graphs[0].nodes if op_of(n) and not is_constant(n) and val(n) is not None]
    assert len(nodes) > 10
    assert [op_of(n).map(Node, val).out_width() for n in nodes] == [val(n).shape[1] for n in nodes]


def test_a_plans_text_has_the_given_arguments_in_their_order():
    """It is part of the KV's fingerprint, so users' cached blocks hang on this spelling."""
    op = ops.Linear(x=Var(0), weights=[Var(1)], bias=None, round_inputs=True)
    instruction = Instruction(ops.changed(op, activation="relu", x=Var(3)), Var(2), 8)
    assert to_text(instruction) == (
        b'{"$record":"Instruction","op":"linear","out":{"$slot":2},"args":[],"kwargs":{"x":{"$slot":3},'
        b'"weights":[{"$slot":1}],"bias":null,"round_inputs":true,"activation":"relu"},'
        b'"width":8,"on_wanted":false}'
    )
    assert from_text(to_text(instruction)) == instruction


def test_a_missing_or_unknown_argument_and_a_name_that_is_taken_are_refused():
    for given in ({"x": 0}, {"x": 0, "size": 1, "dim": 1}):
        with pytest.raises(TypeError, match="softmax takes"):
            ops.Softmax(**given)
    with pytest.raises(TypeError, match="already an op named norm"):
        type("Norm", (ops.Op,), {})
