import copy
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import kvpass
from kvpass.kernels import reference
from kvpass.kernels.cpu.program import CpuProgram
from kvpass.kernels.single_ops import SingleOps

import tiny


@pytest.fixture(autouse=True)
def native_ops(monkeypatch):
    """Counts the ops that reach the executor."""
    torch.compiler.reset()
    counts, add = Counter(), CpuProgram.add
    monkeypatch.setattr(
        CpuProgram, "add", lambda self, op, *rest: counts.update([op]) or add(self, op, *rest)
    )
    return counts


@pytest.mark.parametrize("backend", tiny.BACKENDS)
@torch.no_grad()
def test_a_llamas_attention_and_linears_are_swapped_with_parity(native_ops, backend):
    model, ids = tiny.model(), tiny.prompts(20, 20)["input_ids"]
    compiled = torch.compile(model, backend="kvpass", options={"backend": backend, "strict": True})
    torch.testing.assert_close(compiled(ids).logits, model(ids).logits, rtol=0, atol=1e-3)
    expected = {"linear": 7, "gated_linear": 2, "norm": 5, "store_kv": 2, "attend": 2}
    assert native_ops == ({} if backend == "torch" else expected)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_generate_with_a_compiled_forward_gives_the_baselines_tokens(native_ops, kind):
    baseline, inputs = tiny.model(kind), tiny.prompts(70, 4)
    model = copy.deepcopy(baseline)
    model.forward = torch.compile(model.forward, backend="kvpass")
    torch.testing.assert_close(tiny.logits(model, inputs), tiny.logits(baseline, inputs), rtol=0, atol=1e-3)
    assert native_ops["attend"] == 2 * 12


@torch.no_grad()
def test_a_bf16_model_keeps_its_dtypes_and_accuracy(native_ops):
    model, ids = tiny.model(dtype=torch.bfloat16), tiny.prompts(60, 60)["input_ids"]
    ours, exact = torch.compile(model, backend="kvpass")(ids).logits, copy.deepcopy(model).float()(ids).logits
    assert ours.dtype == torch.bfloat16 and native_ops["attend"] == 2
    assert (ours - exact).abs().mean() <= (model(ids).logits - exact).abs().mean()


@torch.no_grad()
def test_two_models_that_share_a_graph_each_use_their_own_weights():
    ids = tiny.prompts(5)["input_ids"]
    for model in (tiny.model(seed=1), tiny.model(seed=2)):
        torch.testing.assert_close(
            torch.compile(model, backend="kvpass")(ids).logits, model(ids).logits, rtol=0, atol=1e-3
        )


def test_a_graph_that_needs_gradients_runs_unchanged(native_ops):
    layer, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    with pytest.warns(kvpass.FallbackWarning, match="gradients"):
        torch.compile(layer, backend="kvpass")(x).sum().backward()
    assert torch.equal(layer.weight.grad, torch.full((4, 4), 2.0)) and not native_ops


def test_a_wrong_option_is_named():
    with pytest.raises(Exception, match="no option named 'fast'"):
        torch.compile(F.relu, backend="kvpass", options={"fast": True})(torch.ones(2))


def test_the_backend_is_found_without_an_import():
    script = (
        "import torch; assert torch.compile(lambda x: x + 1, backend='kvpass')(torch.ones(1)).item() == 2"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@pytest.mark.parametrize("backend", tiny.NATIVE_BACKENDS)
@pytest.mark.parametrize(("tokens", "length"), [(1, 70), (5, 5), (9, 4), (20, 300)])
@pytest.mark.parametrize("masking", ["none", "causal", "bool", "float"])
def test_masked_attention_matches_its_reference(backend, tokens, length, masking):
    q, k, v = torch.randn(2, 4, tokens, 10), torch.randn(2, 2, length, 10), torch.randn(2, 2, length, 10)
    mask = {"bool": torch.rand(2, 1, tokens, length) < 0.6, "float": torch.randn(tokens, length)}.get(masking)
    arguments = q, k, v, mask, masking == "causal", None
    torch.testing.assert_close(
        SingleOps(backend).masked_attention(*arguments), reference.masked_attention(*arguments)
    )
