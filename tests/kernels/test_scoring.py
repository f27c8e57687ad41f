"""Sinks, slopes, chunks, horizons and latents, on every kernel."""

import math
from itertools import pairwise

import kvpass.kernels.cpu._native as native
import pytest
import torch

from kvpass.kernels import ops
from kvpass.kernels.step import Step

from ops import Sequences, run

VARIANTS = [*native.supported_variants(), pytest.param("triton", marks=pytest.mark.triton)]
SLOPES, SINKS = torch.tensor([[0.5, 0.0, 0.01, 0.002]]), torch.tensor([[3.0, -math.inf, -2.0, 200.0]])
SCORINGS = {
    "whole": {"slopes": SLOPES, "sinks": SINKS},
    "chunks": {"sinks": SINKS, "window": 87, "chunked": True, "softcap": 2.0},
}


def stored(sequences, length, bits=0):
    pool = sequences.empty_pool(bits)
    step, _, kv, rotation = sequences.part([range(length)])
    ops.StoreKV.compute(**kv, keys=pool["keys"], values=pool["values"], step=step, **rotation)
    if bits:
        ops.SealKV.compute(**pool, step=step)
    return pool


@pytest.mark.parametrize(
    ("kind", "dtype", "bits"),
    [
        pytest.param("whole", torch.float32, 4, marks=pytest.mark.slow),
        ("whole", torch.bfloat16, 0),
        ("chunks", torch.float32, 0),
    ],
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_they_match_the_reference_and_are_the_same_bits_in_any_step(variant, kind, dtype, bits):
    sequences = Sequences([264], 2, 2, 32, 32, dtype, rotary=False)
    pool, rounds = stored(sequences, 264, bits), dtype != torch.float32
    scoring = {"scale": 0.2, "round_inputs": rounds, **SCORINGS[kind], **pool}

    def attention(start, end, threads=1):
        step, q, _, _ = sequences.part([range(start, end)])
        return run(variant, "attend", sequences.width, step, threads, q=q, **scoring)

    step, q, _, _ = sequences.part([range(254, 264)])
    whole, expected = attention(254, 264), ops.Attend.compute(q=q, step=step, **scoring)
    assert (whole - expected).norm() < (0.01 if rounds else 1e-5) * expected.norm()
    for start, end in pairwise([260, 261, 263]):
        assert torch.equal(attention(start, end, threads=3), whole[start - 254 : end - 254])


@pytest.mark.parametrize(("window", "bits"), [(0, 0), (20, 0), pytest.param(0, 8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_queries_read_up_to_their_horizons(variant, window, bits):
    sequences = Sequences([264], 2, 2, 32, 32, torch.float32, rotary=False)
    scoring = {"scale": 0.2, "window": window, **stored(sequences, 264, bits)}

    def attention(start, threads):
        step, q, _, _ = sequences.part([range(start, 264)])
        step.horizons = [{263: 255}.get(at, 260 if 252 <= at < 261 else at) for at in step.positions]
        return step, q, run(variant, "attend", sequences.width, step, threads, q=q, **scoring)

    step, q, whole = attention(250, threads=1)
    torch.testing.assert_close(whole, ops.Attend.compute(q=q, step=step, **scoring), rtol=1e-4, atol=1e-5)
    assert torch.equal(attention(257, threads=3)[2], whole[7:])
    step.horizons = []
    assert (whole - ops.Attend.compute(q=q, step=step, **scoring)).abs().amax(1).gt(1e-3).sum() == 9


@pytest.mark.parametrize(
    ("heads", "sizes", "dtype", "bits"),
    [
        (3, (6, 27), torch.float32, 3),
        (26, (32, 64), torch.bfloat16, 0),
        pytest.param(5, (8, 17), torch.float16, 0, marks=pytest.mark.slow),
        pytest.param(2, (32, 32), torch.bfloat16, 4, marks=pytest.mark.slow),
        pytest.param(2, (64, 512), torch.bfloat16, 8, marks=pytest.mark.slow),
        pytest.param(2, (300, 300), torch.float32, 2, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_latent_is_both_key_and_value(variant, heads, sizes, dtype, bits):
    heads = min(heads, 3) if variant == "triton" else heads  # only the CPU divides so many
    sequences = Sequences([264], 1, heads, *sizes, dtype, rotary=True)
    pool, rounds = stored(sequences, 264, bits), dtype != torch.float32
    value_q = torch.randn(264, sequences.width)

    def arguments(start):
        step, q, _, rotation = sequences.part([range(start, 264)])
        scoring = {"scale": sum(sizes) ** -0.5, "round_inputs": rounds, "value_q": value_q[start:]}
        return step, {"q": q, **scoring, **pool, **rotation}

    step, given = arguments(261)
    whole = run(variant, "attend", sequences.width, step, **given)
    expected = ops.Attend.compute(step=step, **given)
    assert (whole - expected).norm() < (0.01 if rounds else 1e-5) * expected.norm()
    step, given = arguments(263)
    assert torch.equal(run(variant, "attend", sequences.width, step, 3, **given), whole[2:])


@pytest.mark.parametrize("kind", SCORINGS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_draft_token_is_scored_by_its_position_and_not_its_slot(variant, kind):
    root, parents, depths = 85, [-1, 0, 0, 1, 2], [0, 1, 1, 2, 2]  # a chunk ends in the tree
    sequences = Sequences([root + 5], 1, 4, 16, 16, torch.bfloat16, rotary=False)
    pool, [inputs] = stored(sequences, root), sequences.inputs

    def attention(nodes, parents):
        positions = [root + depths[node] for node in nodes]
        step = Step([0] * len(nodes), positions, [len(nodes)], sequences.tables, [], [], parents)
        q, k, v = (inputs[name][root:][nodes] for name in "qkv")
        ops.StoreKV.compute(k=k, v=v, step=step, **pool)
        return run(variant, "attend", 64, step, q=q, **pool, scale=0.3, **SCORINGS[kind])

    assert torch.equal(attention([0, 1, 2, 3, 4], parents)[[0, 2, 4]], attention([0, 2, 4], []))


@pytest.mark.parametrize(
    "fault", [{"sinks": SINKS[:, :3]}, {"slopes": SLOPES[:, :3]}, {"chunked": True}, {"value_q": SINKS}]
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_too_few_of_them_are_refused(variant, fault):
    sequences = Sequences([1], 2, 2, 8, 8, torch.float32, rotary=False)
    step, q, _, _ = sequences.part([range(1)])
    with pytest.raises(ValueError, match=r"operand|window"):
        run(variant, "attend", 32, step, q=q, scale=1.0, **sequences.empty_pool(), **fault)
