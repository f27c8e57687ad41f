"""Each native kernel against its torch reference, in every variant that this CPU runs."""

import math
from itertools import pairwise

import kvpass.kernels.cpu._native as native
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpass.kernels import ops
from kvpass.kernels.ops.rowwise import ACTIVATIONS, OPERATIONS
from kvpass.kernels.packed import rotate
from kvpass.kernels.step import BLOCK_SIZE, Step

from ops import (
    OWN_FORMATS,
    PACKED_FORMATS,
    WITH_ZERO_POINTS,
    Sequences,
    close,
    plain_step,
    random_matrix,
    rounds_to_bf16,
    run,
)

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
SEEDS = st.integers(0, 2**31)
pytestmark = pytest.mark.parametrize("variant", native.supported_variants())


def test_python_and_native_code_agree_on_the_block_size(variant):
    assert native.BLOCK_SIZE == BLOCK_SIZE


@given(
    seed=SEEDS,
    tokens=st.sampled_from([1, 2, 3, 5, 7, 16, 17, 65, 70]),
    inputs=st.one_of(st.integers(1, 70), st.sampled_from([640, 1031, 2600])),
    outputs=st.lists(st.one_of(st.integers(1, 60), st.just(530)), min_size=1, max_size=3),
    dtype=DTYPES,
    activation=st.sampled_from(list(ACTIVATIONS)),
    extras=st.booleans(),
    threads=st.integers(1, 3),
)
def test_linear_matches_its_reference(
    variant, seed, tokens, inputs, outputs, dtype, activation, extras, threads
):
    torch.manual_seed(seed)
    weights = [(torch.randn(rows, inputs) / inputs**0.5).to(dtype) for rows in outputs]
    arguments = {"x": torch.randn(tokens, inputs), "weights": weights, "activation": activation}
    if extras:
        arguments |= {"bias": torch.randn(sum(outputs)), "residual": torch.randn(tokens, sum(outputs))}
    close(
        run(variant, "linear", sum(outputs), plain_step(tokens), threads, **arguments),
        ops.Linear.compute(**arguments),
    )


@given(
    seed=SEEDS,
    tokens=st.sampled_from([1, 6, 67]),
    inputs=st.integers(1, 90),
    outputs=st.integers(1, 120),
    dtype=DTYPES,
)
def test_gated_linear_matches_its_reference(variant, seed, tokens, inputs, outputs, dtype):
    torch.manual_seed(seed)
    weights = [(torch.randn(outputs, inputs) / inputs**0.5).to(dtype) for _ in range(2)]
    arguments = {
        "x": torch.randn(tokens, inputs),
        "weights": weights,
        "bias": torch.randn(2 * outputs),
        "activation": "silu",
    }
    close(
        run(variant, "gated_linear", outputs, plain_step(tokens), 2, **arguments),
        ops.GatedLinear.compute(**arguments),
    )


@given(seed=SEEDS, tokens=st.sampled_from([1, 9, 67]), inputs=st.sampled_from([1, 31, 32, 33, 100, 1400]))
def test_a_linear_that_may_round_its_inputs_rounds_to_nearest_or_not_at_all(variant, seed, tokens, inputs):
    torch.manual_seed(seed)
    x, weights = torch.randn(tokens, inputs), [(torch.randn(37, inputs) / inputs**0.5).bfloat16()]
    seen = x.bfloat16().float() if rounds_to_bf16(variant) else x
    close(
        run(variant, "linear", 37, plain_step(tokens), x=x, weights=weights, round_inputs=True),
        ops.Linear.compute(x=seen, weights=weights),
    )


@pytest.mark.parametrize("round_inputs", [False, True])
@pytest.mark.parametrize("inputs", [19, 960, 2563])
def test_a_tokens_linear_is_the_same_bits_in_any_company(variant, inputs, round_inputs):
    x, weights = (
        torch.randn(70, inputs),
        [torch.randn(101, inputs).bfloat16(), torch.randn(7, inputs).bfloat16()],
    )
    arguments = {"weights": weights, "activation": "silu", "round_inputs": round_inputs}
    whole = run(variant, "linear", 108, plain_step(70), x=x, **arguments)
    for tokens, threads in [(1, 1), (1, 3), (2, 2), (5, 1), (16, 4), (23, 2), (31, 1), (66, 3)]:
        part = run(variant, "linear", 108, plain_step(tokens), threads, x=x[-tokens:], **arguments)
        assert torch.equal(part, whole[-tokens:])


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_bf16_copy_of_fp32_weights_gives_the_same_bits(variant, tokens):
    x, weight = torch.randn(tokens, 1203), torch.randn(50, 1203).bfloat16()
    narrow, wide = (
        run(variant, "linear", 50, plain_step(tokens), x=x, weights=[w]) for w in (weight, weight.float())
    )
    assert torch.equal(narrow, wide)


@given(
    seed=SEEDS,
    size=st.integers(1, 100),
    groups=st.integers(1, 3),
    centred=st.booleans(),
    affine=st.booleans(),
)
def test_norm_matches_its_reference(variant, seed, size, groups, centred, affine):
    torch.manual_seed(seed)
    arguments = {"x": torch.randn(5, size * groups) * 3 + 1, "size": size, "eps": 1e-2, "centred": centred}
    if affine:
        arguments |= {"weight": torch.randn(size), "bias": torch.randn(size)}
    close(run(variant, "norm", size * groups, plain_step(5), 2, **arguments), ops.Norm.compute(**arguments))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_accurate_near_and_far_and_keep_nan(variant, activation):
    far = torch.logspace(-20, 15, 200)
    x = torch.cat([torch.linspace(-100, 100, 20001), far, -far, torch.tensor([math.nan])])[None]
    actual = run(variant, "activate", x.shape[1], plain_step(1), x=x, activation=activation)
    expected = ops.Activate.compute(x=x.double(), activation=activation).float()
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=5e-7, equal_nan=True)


def test_tanh_keeps_its_relative_accuracy_near_zero_as_soft_capping_needs(variant):
    x = torch.logspace(-12, 0, 500)[None]
    torch.testing.assert_close(
        run(variant, "activate", 500, plain_step(1), x=x, activation="tanh"), x.tanh(), rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("rows", [(4, 4), (4, 1), (1, 4)])
def test_arithmetic_matches_its_reference_exactly(variant, operation, rows):
    arguments = {"x": torch.randn(rows[0], 21), "y": torch.randn(rows[1], 21), "operation": operation}
    assert torch.equal(
        run(variant, "arithmetic", 21, plain_step(4), **arguments), ops.Arithmetic.compute(**arguments)
    )


def test_gather_and_select_rows_match_their_references(variant):
    arguments = {
        "sources": [torch.randn(4, 5), torch.randn(1, 2), torch.randn(4, 3)],
        "columns": [9, 0, 5, 5, 7, 4],
    }
    assert torch.equal(run(variant, "gather", 6, plain_step(4), **arguments), ops.Gather.compute(**arguments))
    x, step = torch.randn(4, 19), plain_step(4, wanted=[3, 1])
    assert torch.equal(
        run(variant, "select_rows", 19, step, on_wanted=True, x=x), ops.SelectRows.compute(x=x, step=step)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_widened_exactly(variant, dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(2, -1)
    step = Step([1, 0], [0, 0], [2], [[]], [])
    actual = run(variant, "embedding", table.shape[1], step, table=table, indices="token_ids")
    torch.testing.assert_close(actual, table.flip(0).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stored_values_are_rounded_as_torch_rounds(variant, dtype):
    special = torch.tensor(
        [0.0, 65504, 65519.9, 65520, 1e9, math.inf, math.nan, 2**-24, 2**-25, 1 + 2**-8, 1 + 2**-11]
    )
    spread = torch.randn(2000) * torch.logspace(-9, 5, 2000)
    v = torch.cat([special, -special, spread])[None]
    keys, values = (
        torch.zeros(1, 1, 1, BLOCK_SIZE, dtype=dtype),
        torch.zeros(1, 1, BLOCK_SIZE, v.shape[1], dtype=dtype),
    )
    run(
        variant,
        "store_kv",
        0,
        Step([0], [0], [1], [[0]], []),
        k=torch.zeros(1, 1),
        v=v,
        keys=keys,
        values=values,
    )
    torch.testing.assert_close(values[0, 0, :1], v.to(dtype), rtol=0, atol=0, equal_nan=True)


@given(
    seed=SEEDS,
    lengths=st.lists(st.sampled_from([1, 2, 17, 63, 64, 65, 257, 300]), min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (2, 3), (1, 7), (3, 2)]),
    sizes=st.sampled_from([(2, 2), (10, 10), (24, 16), (64, 64), (80, 136)]),
    dtype=DTYPES,
    rotary=st.booleans(),
    window=st.sampled_from([0, 1, 5, 64, 256]),
    softcap=st.sampled_from([0.0, 2.0]),
    threads=st.integers(1, 3),
)
def test_paged_attention_matches_its_reference(
    variant, seed, lengths, heads, sizes, dtype, rotary, window, softcap, threads
):
    torch.manual_seed(seed)
    sequences = Sequences(lengths, *heads, *sizes, dtype, rotary)
    scoring = {"scale": sizes[0] ** -0.5, "window": window, "softcap": softcap}
    ranges = [range(length) for length in lengths]
    pool, expected_pool = sequences.empty_pool(), sequences.empty_pool()
    actual = sequences.natively(variant, ranges, pool, threads, **scoring)

    step, q, kv, rotation = sequences.part(ranges)
    ops.StoreKV.compute(**kv, **expected_pool, step=step, **rotation)
    torch.testing.assert_close(pool, expected_pool, rtol=0, atol=0, equal_nan=True)
    close(actual, ops.Attend.compute(q=q, **expected_pool, step=step, **rotation, **scoring))


@given(
    seed=SEEDS,
    lengths=st.lists(st.sampled_from([1, 128, 129, 191, 300]), min_size=1, max_size=2),
    heads=st.sampled_from([(1, 1), (2, 3), (1, 7)]),
    sizes=st.sampled_from([(1, 1), (11, 7), (24, 16), (64, 64), (80, 136), (301, 2)]),
    dtype=DTYPES,
    bits=st.sampled_from([2, 3, 4, 8]),
    window=st.sampled_from([0, 5, 70, 256]),
    threads=st.integers(1, 3),
)
def test_sealing_and_attention_over_sealed_blocks_match_their_references(
    variant, seed, lengths, heads, sizes, dtype, bits, window, threads
):
    torch.manual_seed(seed)
    sequences = Sequences(lengths, *heads, *sizes, dtype, rotary=True)
    scoring = {"scale": sizes[0] ** -0.5, "window": window}
    ranges, pool = [range(length) for length in lengths], sequences.empty_pool(bits)
    actual = sequences.natively(variant, ranges, pool, threads, **scoring)
    step, q, _, rotation = sequences.part(ranges)
    close(actual, ops.Attend.compute(q=q, **pool, step=step, **rotation, **scoring))

    expected = sequences.empty_pool(bits)["sealed"]
    ops.SealKV.compute(**pool | {"sealed": expected}, step=step)
    # Where two steps round a channel equally well, either may be chosen.
    assert (pool["sealed"] != expected).float().mean() < 0.002


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_any_bytes_can_be_read_as_a_sealed_block_and_any_floats_sealed(variant, bits):
    sequences = Sequences([200], 1, 2, 24, 24, torch.float32, rotary=False)
    sequences.inputs[0]["k"][70:73, 5] = torch.tensor([math.nan, math.inf, -3e38])
    pool = sequences.empty_pool(bits)
    assert sequences.natively(variant, [range(200)], pool, scale=0.2)[:70].isfinite().all()
    pool["sealed"].fill_(255)
    assert sequences.natively(variant, [range(199, 200)], pool, scale=0.2).isnan().all()


@pytest.mark.parametrize("bits", [0, 3, 4, 8])
@pytest.mark.parametrize("window", [0, 100, 300])
def test_a_querys_attention_is_the_same_bits_however_it_is_chunked_or_threaded(variant, window, bits):
    sequences = Sequences([600], 2, 3, 24, 24, torch.bfloat16, rotary=True)
    scoring = {"scale": 0.2, "window": window}
    whole = sequences.natively(variant, [range(600)], sequences.empty_pool(bits), **scoring)
    pool = sequences.empty_pool(bits)
    cuts = [0, 1, 3, 255, 256, 257, 270, 511, 513, 598, 599, 600]
    for threads, (start, end) in enumerate(pairwise(cuts)):
        part = sequences.natively(variant, [range(start, end)], pool, 1 + threads % 4, **scoring)
        assert torch.equal(part, whole[start:end])


@pytest.mark.parametrize(
    ("sizes", "window", "bits"), [((64, 96), 0, 0), ((32, 32), 100, 0), ((128, 64), 0, 8)]
)
def test_attention_that_may_round_is_near_and_the_same_bits_in_any_step(variant, sizes, window, bits):
    sequences = Sequences([330], 1, 2, *sizes, torch.bfloat16, rotary=False)
    scoring = {"scale": sizes[0] ** -0.5, "window": window, "round_inputs": True}
    whole = sequences.natively(variant, [range(330)], pool := sequences.empty_pool(bits), **scoring)
    step, q, _, _ = sequences.part([range(330)])
    expected = ops.Attend.compute(q=q, **pool, step=step, **scoring)
    assert (whole - expected).norm() < 2**-8 * expected.norm()
    pool = sequences.empty_pool(bits)
    for threads, (start, end) in enumerate(pairwise([0, 1, 40, 255, 257, 329, 330])):
        part = sequences.natively(variant, [range(start, end)], pool, 1 + threads % 3, **scoring)
        assert torch.equal(part, whole[start:end])


def test_a_bias_masks_keys_and_a_query_with_none_left_yields_zeros(variant):
    sequences = Sequences([300], 1, 2, 8, 8, torch.float32, rotary=False)
    bias = torch.randn(300, 300).masked_fill(torch.rand(300, 300) < 0.3, -math.inf)
    bias[5], bias[299, :256] = -math.inf, -math.inf
    pool = sequences.empty_pool()
    actual = sequences.natively(variant, [range(300)], pool, scale=0.3, bias=bias)
    step, q, _, _ = sequences.part([range(300)])
    close(actual, ops.Attend.compute(q=q, **pool, step=step, scale=0.3, bias=bias))
    assert not actual[5].any()


def inputs_that_round_exactly(matrix, tokens):
    """Whole multiples of a power of two, with the largest code in each span as the kernel sees it."""
    form, columns = matrix.format, matrix.shape[1]
    x = torch.randint(-127, 128, (tokens, columns)).float()
    x[:, ::16] = 127
    x *= 2.0 ** torch.randint(-3, 3, (tokens, -(-columns // 64))).repeat_interleave(64, 1)[:, :columns]
    if form.rotated:
        return rotate(x) / 64 / matrix.input_factors
    return x[:, matrix.order[:columns].argsort()] if form.reordered else x


@pytest.mark.parametrize("form", PACKED_FORMATS, ids=range(len(PACKED_FORMATS)))
def test_a_packed_linear_and_lookup_match_the_unpacked_matrix(variant, form):
    for tokens, rows, columns, first_row in [
        (1, 150, 576, 0),
        (7, 5, 64, 13),
        (23, 70, 320, 16),
        (3, 17, 37, 0),
    ]:
        columns = form.padded(columns) if form.rotated else columns
        matrix = random_matrix(form, rows, columns, first_row)
        dense, x = matrix.unpack(torch.arange(rows)), inputs_that_round_exactly(matrix, tokens)
        product = run(variant, "linear", rows, plain_step(tokens), 2, x=x, weights=[matrix])
        assert ((product - x.double() @ dense.double().T).abs() <= 1e-5 * x.abs() @ dense.abs().T).all()

        ids = [*torch.randint(rows, (tokens,)).tolist(), *range(rows)]
        step = Step(ids, [0] * len(ids), [len(ids)], [[]], [])
        found = run(variant, "embedding", columns, step, 2, table=matrix, indices="token_ids")
        torch.testing.assert_close(found, dense[ids], rtol=0, atol=1e-5 * dense.abs().max() * form.rotated)


@settings(max_examples=12)
@given(
    seed=SEEDS,
    forms=st.lists(st.sampled_from(PACKED_FORMATS), min_size=2, max_size=2),
    columns=st.sampled_from([20, 100, 300]),
    gated=st.booleans(),
)
def test_a_packed_linear_gives_a_token_the_same_bits_in_any_step(variant, seed, forms, columns, gated):
    torch.manual_seed(seed)
    arguments = {"weights": [random_matrix(form, 75, columns) for form in forms], "bias": torch.randn(150)}
    op, width, x = *(("gated_linear", 75) if gated else ("linear", 150)), torch.randn(140, columns)
    whole = run(variant, op, width, plain_step(140), 3, x=x, **arguments)
    for start, end in [(0, 1), (1, 7), (7, 24), (100, 140)]:
        assert torch.equal(
            run(variant, op, width, plain_step(end - start), x=x[start:end], **arguments), whole[start:end]
        )
    arguments["weights"] = [matrix.unpack(torch.arange(75)) for matrix in arguments["weights"]]
    expected = ops.Op.by_name[op].compute(x=x, **arguments)
    assert (whole - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_an_input_that_is_not_finite_spoils_its_own_token_and_no_other(variant, bad):
    x = torch.randn(3, 64)
    x[1, 5], x[2] = bad, 0
    for form in (OWN_FORMATS[0], WITH_ZERO_POINTS):
        y = run(variant, "linear", 16, plain_step(3), x=x, weights=[random_matrix(form, 16, 64)])
        assert y[0].isfinite().all() and not y[1].isfinite().any() and not y[2].any()


@pytest.mark.parametrize("form", OWN_FORMATS, ids=lambda form: form.bits)
def test_the_search_for_scales_beats_scaling_by_the_largest_weight(variant, form):
    weights, matrix = torch.randn(33, 192), random_matrix(form, 33, 192, first_row=16)
    matrix.input_factors.fill_(1)
    run(variant, "round_weights", 3, plain_step(33), 2, x=weights, matrix=matrix)
    levels = torch.tensor(form.levels or range(1 << form.bits)) - form.zero
    groups = (rotate(weights) / 64).view(33, 3, 64)
    error = (matrix.unpack(torch.arange(33)) - weights).square().sum() / 64
    plain = groups.abs().amax(-1, keepdim=True) / levels[-1]
    assert error < 0.95 * (groups[..., None] - plain[..., None] * levels).square().amin(-1).sum()
