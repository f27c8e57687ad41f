"""The products for which a bf16 model may round its inputs. Some variants have their own kernels."""

import ctypes
import math
import mmap

import kvpass.kernels.cpu._native as native
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvpass
from kvpass.kernels import ops
from kvpass.kernels.step import Step

import tiny
from ops import Sequences, close, plain_step, rounds_to_bf16, run

on_variants = pytest.mark.parametrize("variant", native.supported_variants())


def fenced(matrix, gap=0):
    """A copy that ends where the memory does, with `gap` NaNs before each row."""
    rows, columns = matrix.shape
    nbytes = rows * (gap + columns) * matrix.itemsize
    usable = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), dtype=torch.uint8)
    fence = ctypes.c_void_p(memory.data_ptr() + usable), ctypes.c_size_t(mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(*fence, 0) == 0
    wide = memory[usable - nbytes : usable].view(matrix.dtype).view(rows, -1).fill_(math.nan)
    return wide[:, gap:].copy_(matrix)


def as_seen(x, variant):
    return x.bfloat16().float() if rounds_to_bf16(variant) else x


def linear(variant, x, weights, threads=1, op="linear"):
    width = len(weights[0]) if op == "gated_linear" else sum(map(len, weights))
    return run(variant, op, width, plain_step(len(x)), threads, x=x, weights=weights, round_inputs=True)


@on_variants
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**31),
    tokens=st.sampled_from([1, 2, 15, 16, 17, 33, 49, 64, 65, 97, 113]),
    inputs=st.sampled_from([1, 31, 32, 33, 64, 95, 545]),
    outputs=st.lists(st.sampled_from([1, 15, 16, 17, 33, 48, 70]), min_size=1, max_size=2),
    gap=st.sampled_from([0, 1, 40]),
    threads=st.integers(1, 3),
)
def test_a_linear_of_any_shape_reads_only_its_own_values(
    variant, seed, tokens, inputs, outputs, gap, threads
):
    torch.manual_seed(seed)
    x, weights = (
        torch.randn(tokens, inputs),
        [(torch.randn(n, inputs) / inputs**0.5).bfloat16() for n in outputs],
    )
    actual = linear(variant, fenced(x, gap), [fenced(weight, gap) for weight in weights], threads)
    close(actual, ops.Linear.compute(x=as_seen(x, variant), weights=weights))


@on_variants
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "op"),
    [(290, 40, 70, "gated_linear"), (70, 8, 1300, "linear"), (66, 1100, 35, "linear")],
    ids=["batches", "tasks", "slabs"],
)
def test_a_linear_that_is_cut_up_gives_a_token_the_same_bits_in_any_step(
    variant, tokens, inputs, outputs, op
):
    x = torch.randn(tokens, inputs)
    weights = [(torch.randn(outputs, inputs) / inputs**0.5).bfloat16() for _ in range(1 + (op != "linear"))]
    whole = linear(variant, x, weights, op=op)
    close(whole, ops.Op.by_name[op].compute(x=as_seen(x, variant), weights=weights))
    for count, threads in [(1, 1), (3, 2), (16, 1), (40, 3), (65, 2)]:
        assert torch.equal(linear(variant, x[-count:], weights, threads, op), whole[-count:])


@on_variants
def test_rows_that_lie_a_large_power_of_two_apart_are_all_multiplied(variant):
    x, weight = torch.randn(3, 40), torch.randn(70, 8192).bfloat16()[:, :40]
    close(linear(variant, x, [weight]), ops.Linear.compute(x=as_seen(x, variant), weights=[weight]))


@on_variants
@pytest.mark.parametrize("tokens", [5, 70])
def test_a_nan_spoils_only_its_own_token_or_row(variant, tokens):
    x, weight = torch.randn(tokens, 45), torch.randn(37, 45).bfloat16()
    x[[1, -1], 44] = weight[[2, -1], 0] = math.nan
    assert torch.equal(
        linear(variant, x, [weight]).isnan(), ops.Linear.compute(x=x, weights=[weight]).isnan()
    )


@on_variants
def test_experts_with_few_tokens_and_with_many_match_their_reference(variant):
    stack, x = (torch.randn(5, 38, 70) / 8).bfloat16(), torch.randn(240, 70)
    chosen = torch.arange(5.0).repeat_interleave(torch.tensor([17, 1, 65, 17, 140]))[
        torch.randperm(240), None
    ]
    given = {"chosen": chosen, "experts": 5, "gated": True}
    weights = [fenced(stack.flatten(0, 1))]
    actual = run(
        variant, "expert_linear", 19, plain_step(240), 2, x=x, weights=weights, round_inputs=True, **given
    )
    close(actual, ops.ExpertLinear.compute(x=as_seen(x, variant), weights=[stack], **given))


@on_variants
@pytest.mark.parametrize(
    ("heads", "sizes", "window", "bits"),
    [((2, 1), (32, 64), 0, 0), ((1, 3), (96, 32), 150, 0), ((1, 19), (32, 32), 0, 4)],
)
def test_a_query_has_the_same_bits_beside_other_sequences_and_branches(variant, heads, sizes, window, bits):
    sequences = Sequences([275, 70], *heads, *sizes, torch.bfloat16, rotary=False)
    pool = sequences.empty_pool(bits)

    def store(step, kv):
        run(variant, "store_kv", 0, step, **kv, keys=pool["keys"], values=pool["values"])

    def attend(step, q, threads):
        return run(variant, "attend", sequences.width, step, threads, q=q, **pool, **scoring)

    scoring = {"scale": sizes[0] ** -0.5, "window": window, "round_inputs": True}
    step, _, kv, _ = sequences.part([range(275), range(70)])
    store(step, kv)
    if bits:
        run(variant, "seal_kv", 0, step, **pool)
    step, q, kv, _ = sequences.part([range(258, 275), range(69, 70)])
    together = attend(step, q, 1)
    expected = ops.Attend.compute(q=q, **pool, step=step, **scoring)
    assert (together - expected).norm() < 2**-8 * expected.norm()

    # The text's first three tokens, each of the later two after a rejected sibling.
    rows, tables = [0, 9, 1, 10, 2], (sequences.tables[:1], [], sequences.sealed_tables[:1])
    tree = Step([0] * 5, [258, 259, 259, 260, 260], [5], *tables, [-1, 0, 0, 2, 2])
    store(tree, {name: part[rows] for name, part in kv.items()})
    assert torch.equal(attend(tree, q[rows], 3)[::2], together[:3])


@pytest.mark.parametrize("backend", tiny.NATIVE_BACKENDS)
def test_a_model_with_wide_heads_gives_the_same_bits_in_any_batch_and_on_a_hit(backend):
    warm, cold = tiny.warm_and_cold(dtype=torch.bfloat16, options={"backend": backend}, head_dim=32)
    text = tiny.text(150)
    expected = tiny.answer(cold, text)[1]
    torch.set_num_threads(3)
    batch = tiny.batch([tiny.text(9, seed=1), text])
    assert torch.equal(tiny.logits(cold, batch, max_new_tokens=3, prefill_chunk_size=37)[1], expected)
    tiny.answer(warm, text[:131])
    assert torch.equal(tiny.answer(warm, text)[1], expected) and tiny.reuse_of(warm).tokens >= 131
    assert kvpass.report(warm).backend == backend
