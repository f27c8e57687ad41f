"""Tiny models end to end on the Triton kernels."""

import copy
import sys

import pytest
import torch

import kvpass
from kvpass.compiler.compile import compile_model
from kvpass.kernels.step import Step
from kvpass.runtime.cache.storage import BlockTable
from kvpass.runtime.scoring import score

import tiny

pytestmark = pytest.mark.triton
DEVICE, TRITON = tiny.TRITON_DEVICE, {"backend": "triton", "strict": True}
# The interpreter takes as long for each head and layer as for a whole tile.
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64, "device": DEVICE}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("gemma2", {"sliding_window": 5, "attn_implementation": "eager"}),
        pytest.param("gpt2", {"n_inner": 64}, marks=pytest.mark.slow),
        pytest.param("qwen3", {}, marks=pytest.mark.slow),
    ],
)
def test_an_fp32_model_gives_the_baselines_tokens(kind, settings):
    optimized, baseline = tiny.pair(kind, options=TRITON, **SMALL, **settings)
    tiny.assert_parity(optimized, baseline, tiny.prompts(9, 4), max_new_tokens=3)
    assert kvpass.report(optimized).backend == "triton"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_16_bit_model_is_at_least_as_close_to_fp32_as_transformers(dtype):
    optimized, baseline = tiny.pair(dtype=dtype, options=TRITON, **SMALL)
    ids = torch.tensor([tiny.text(60)], device=DEVICE)
    exact = copy.deepcopy(baseline).float()(ids).logits[0]
    ours = score(optimized.generate.current_engine(), tiny.text(60))
    assert (ours - exact).abs().mean() <= (baseline(ids).logits[0] - exact).abs().mean()


@pytest.mark.parametrize("kv", [pytest.param(None, marks=pytest.mark.slow), "int4"])
def test_a_cache_hit_gives_the_bits_of_a_miss(kv):
    model, twin = tiny.pair(options=TRITON | {"kv": kv}, **SMALL)
    _, cold = tiny.answer(model, tiny.text(135), new=2)
    _, warm = tiny.answer(model, tiny.text(135), new=2)
    assert tiny.reuse_of(model).tokens == 134 and torch.equal(warm, cold)
    _, expected = tiny.answer(kvpass.optimize(twin, backend="torch", kv=kv), tiny.text(135), new=2)
    torch.testing.assert_close(cold, expected, rtol=0, atol=1e-3)


@pytest.mark.usefixtures("cheap_nodes")
def test_speculation_saves_steps_and_changes_no_bit():
    model, _ = tiny.pair(dtype=torch.bfloat16, options=TRITON, **SMALL)
    text, first = tiny.answer(model, tiny.text(6), new=8)
    again, second = tiny.answer(model, tiny.text(6), new=8)
    assert kvpass.report(model).last.steps < 4
    assert again == text and torch.equal(second, first)


def test_packed_weights_are_read_by_the_kernels():
    model = kvpass.optimize(tiny.model(num_hidden_layers=1, **SMALL), weights="int4", **TRITON)
    tiny.assert_near(model, kvpass.restore(copy.deepcopy(model)), 0.05)


def test_an_op_that_has_no_kernel_runs_on_torch_between_the_others():
    with pytest.warns(kvpass.FallbackWarning, match="no kernel for"):
        optimized, baseline = tiny.pair(options={"backend": "triton"}, hidden_act="laplace", **SMALL)
    tiny.assert_parity(optimized, baseline, tiny.prompts(5), max_new_tokens=2)


@torch.inference_mode()
def test_steps_of_one_bucket_replay_the_same_launches_and_their_padding_touches_nothing():
    decoder = compile_model(tiny.model(num_hidden_layers=1, **SMALL), "triton")
    decoder.kv.reserve(0, False, 3, 1 << 20)
    tokens, program = tiny.text(14), decoder.backend._program

    def run(start, end, block):
        count = end - start
        return decoder(
            Step(tokens[start:end], [*range(start, end)], [count], [[block]], [*range(count)], [[0]])
        ).clone()

    whole = run(0, 14, block=1)
    [known] = program._ranges.values()
    replays = dict(known.replays)
    for var in decoder.backend._layout.buffers:
        program._bound[var].fill_(torch.nan)
    pool = decoder.kv._pools[0].arenas[False].rows
    pool[2] = 255
    before = pool[:3].clone()

    assert torch.equal(torch.cat([run(0, 5, block=2), run(5, 12, block=2)]), whole[:12])
    assert known.replays == replays and program._ranges == {(0, program.length): known}
    assert torch.equal(pool[:2], before[:2])
    assert decoder.kv.read(0, [BlockTable([2], [0])], 64)[1][:, 12:].isnan().all()


def test_without_triton_the_backend_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(kvpass.KVPassError, match="pip install triton"):
        kvpass.optimize(tiny.model(), backend="triton")
