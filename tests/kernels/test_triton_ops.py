"""Each Triton kernel against its torch reference."""

import math
from itertools import pairwise

import pytest
import torch

from kvpass.errors import Unsupported
from kvpass.kernels import ops
from kvpass.kernels.ops.rowwise import ACTIVATIONS, OPERATIONS
from kvpass.kernels.step import Step

from ops import (
    OWN_FORMATS,
    PACKED_FORMATS,
    WITH_ZERO_POINTS,
    Sequences,
    close,
    plain_step,
    random_matrix,
    run,
)

pytestmark = pytest.mark.triton
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def near(actual, expected, dtype):
    """Attention rounds queries and weights to the KV's dtype, as transformers does."""
    assert (actual - expected).norm() <= {FP32: 1e-5, FP16: 2e-3, BF16: 1.5e-2}[dtype] * expected.norm()


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "dtype", "rounds"),
    [
        (1, 1, [1], FP32, False),
        (3, 70, [17, 1, 30], FP32, False),
        (70, 33, [101], BF16, False),
        (1, 640, [40, 8, 8], BF16, True),
        (17, 1031, [21], FP16, True),
        (70, 512, [65], BF16, True),
        (140, 130, [130, 3], FP16, True),
    ],
)
def test_linear_matches_its_reference(tokens, inputs, outputs, dtype, rounds):
    x, width = torch.randn(tokens, inputs), sum(outputs)
    arguments = {"weights": [(torch.randn(rows, inputs) / inputs**0.5).to(dtype) for rows in outputs]}
    if tokens > 1:
        arguments |= {
            "bias": torch.randn(width),
            "residual": torch.randn(tokens, width),
            "activation": "gelu",
        }
    actual = run("triton", "linear", width, plain_step(tokens), x=x, round_inputs=rounds, **arguments)
    close(actual, ops.Linear.compute(x=x.to(dtype).float() if rounds else x, **arguments))


def test_a_transposed_matrix_is_read_where_it_lies():
    x, weights = torch.randn(5, 48).bfloat16(), [torch.randn(48, 32).bfloat16().T]
    actual = run("triton", "linear", 32, plain_step(5), x=x, weights=weights, round_inputs=True)
    close(actual, ops.Linear.compute(x=x.float(), weights=weights))


@pytest.mark.parametrize(("tokens", "inputs", "dtype"), [(1, 530, BF16), (6, 90, FP32), (67, 64, FP16)])
def test_gated_linear_matches_its_reference(tokens, inputs, dtype):
    weights = [(torch.randn(37, inputs) / inputs**0.5).to(dtype) for _ in range(2)]
    x = torch.randn(tokens, inputs).to(dtype).float()
    arguments = {"x": x, "weights": weights, "bias": torch.randn(74), "activation": "silu"}
    actual = run("triton", "gated_linear", 37, plain_step(tokens), round_inputs=dtype != FP32, **arguments)
    close(actual, ops.GatedLinear.compute(**arguments))


@pytest.mark.parametrize("op", ["linear", "gated_linear"])
@pytest.mark.parametrize(("kind", "inputs"), [(BF16, 96), (BF16, 576), (FP32, 70), (OWN_FORMATS[0], 512)])
def test_a_tokens_product_is_the_same_bits_in_any_company(op, kind, inputs):
    is_dense = isinstance(kind, torch.dtype)
    weights = [
        torch.randn(16, inputs).to(kind) if is_dense else random_matrix(kind, 16, inputs) for _ in range(2)
    ]
    arguments = {
        "weights": weights,
        "bias": torch.randn(32),
        "activation": "silu",
        "round_inputs": kind != FP32,
    }
    x, width = torch.randn(130 if is_dense else 34, inputs), 32 if op == "linear" else 16
    whole = run("triton", op, width, plain_step(len(x)), x=x, **arguments)
    for tokens in (1, 7, 33):
        assert torch.equal(
            run("triton", op, width, plain_step(tokens), x=x[-tokens:], **arguments), whole[-tokens:]
        )


@pytest.mark.parametrize("form", PACKED_FORMATS, ids=range(len(PACKED_FORMATS)))
def test_a_packed_linear_and_lookup_match_the_unpacked_matrix(form):
    rows, columns = 21, 300
    matrix = random_matrix(form, rows, columns, first_row=13)
    dense, x = matrix.unpack(torch.arange(rows)), torch.randn(2, columns)
    product = run("triton", "linear", rows, plain_step(2), x=x, weights=[matrix])
    # Weights and inputs are both rounded to bf16.
    assert (product - x @ dense.T).norm() <= 2**-7 * (x @ dense.T).norm()
    step = Step([20, 3], [0, 0], [2], [[]], [])
    found = run("triton", "embedding", columns, step, table=matrix, indices="token_ids")
    torch.testing.assert_close(found, dense[[20, 3]], rtol=0, atol=1e-5 * dense.abs().max() * form.rotated)


@pytest.mark.parametrize("op", ["linear", "gated_linear"])
def test_the_matrices_of_one_product_may_differ_in_format(op):
    forms = [OWN_FORMATS[0], WITH_ZERO_POINTS] if op == "gated_linear" else [*OWN_FORMATS[:2], OWN_FORMATS[1]]
    x, weights = torch.randn(3, 100), [random_matrix(form, 20, 100) for form in forms]
    expected = ops.Op.by_name[op].compute(
        x=x, weights=[matrix.unpack(torch.arange(20)) for matrix in weights]
    )
    actual = run("triton", op, expected.shape[1], plain_step(3), x=x, weights=weights)
    assert (actual - expected).norm() <= 2**-6 * expected.norm()


@pytest.mark.parametrize(
    ("size", "runs", "centred"), [(1, 1, False), (24, 3, True), (100, 1, False), (2100, 1, True)]
)
def test_norm_matches_its_reference(size, runs, centred):
    arguments = {"x": torch.randn(5, size * runs) * 3 + 1, "size": size, "eps": 1e-2, "centred": centred}
    if size > 1:
        arguments |= {"weight": torch.randn(size), "bias": torch.randn(size)}
    close(run("triton", "norm", size * runs, plain_step(5), **arguments), ops.Norm.compute(**arguments))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_accurate_near_and_far_and_keep_nan(activation):
    far = torch.logspace(-20, 10, 200)
    x = torch.cat([torch.linspace(-100, 100, 2001), far, -far, torch.tensor([math.nan])])[None]
    actual = run("triton", "activate", x.shape[1], plain_step(1), x=x, activation=activation)
    expected = ops.Activate.compute(x=x.double(), activation=activation).float()
    torch.testing.assert_close(
        actual, expected, rtol=1e-6, atol=5e-7 * (activation != "tanh"), equal_nan=True
    )


@pytest.mark.parametrize("operation", OPERATIONS)
def test_arithmetic_matches_its_reference_exactly(operation):
    for rows in [(4, 4), (4, 1), (1, 4)]:
        arguments = {"x": torch.randn(rows[0], 21), "y": torch.randn(rows[1], 21), "operation": operation}
        actual = run("triton", "arithmetic", 21, plain_step(4), **arguments)
        assert torch.equal(actual, ops.Arithmetic.compute(**arguments))


def test_gather_select_rows_and_embedding_match_their_references():
    arguments = {
        "sources": [torch.randn(4, 5), torch.randn(1, 2), torch.randn(4, 3)],
        "columns": [9, 0, 5, 5, 7, 4],
    }
    assert torch.equal(
        run("triton", "gather", 6, plain_step(4), **arguments), ops.Gather.compute(**arguments)
    )
    x, step = torch.randn(4, 1100), Step([2, 2, 0, 3], [1, 0, 3, 3], [4], [[]], [3, 1])
    assert torch.equal(run("triton", "select_rows", 1100, step, on_wanted=True, x=x), x[[3, 1]])
    for indices, rows in (("token_ids", step.token_ids), ("table_rows", step.positions)):
        found = run("triton", "embedding", 1100, step, table=x.bfloat16(), indices=indices)
        assert torch.equal(found, x.bfloat16().float()[rows])


@pytest.mark.parametrize(
    ("lengths", "heads", "sizes", "dtype", "rotary", "window", "softcap"),
    [
        ([1, 17, 65], (2, 3), (10, 10), FP32, True, 0, 0.0),
        ([300], (1, 1), (24, 16), BF16, True, 0, 2.0),
        ([2, 130], (1, 2), (64, 64), FP16, False, 5, 0.0),
        ([70], (1, 1), (80, 136), BF16, True, 64, 0.0),
        ([9], (1, 71), (2, 2), FP16, True, 1, 0.0),
    ],
)
def test_paged_attention_matches_its_reference(lengths, heads, sizes, dtype, rotary, window, softcap):
    sequences = Sequences(lengths, *heads, *sizes, dtype, rotary)
    scoring = {"scale": sizes[0] ** -0.5, "window": window, "softcap": softcap}
    ranges = [range(length) for length in lengths]
    pool, expected_pool = sequences.empty_pool(), sequences.empty_pool()
    actual = sequences.natively("triton", ranges, pool, **scoring)

    step, q, kv, rotation = sequences.part(ranges)
    ops.StoreKV.compute(**kv, **expected_pool, step=step, **rotation)
    torch.testing.assert_close(pool, expected_pool, rtol=0, atol=0, equal_nan=True)
    near(actual, ops.Attend.compute(q=q, **expected_pool, step=step, **rotation, **scoring), dtype)


@pytest.mark.parametrize(
    ("sizes", "dtype", "bits"),
    [
        ((27, 7), torch.float32, 3),
        ((11, 16), torch.bfloat16, 2),
        ((11, 7), FP32, 4),
        ((33, 24), FP32, 4),
        ((64, 64), BF16, 4),
        ((24, 80), FP16, 8),
    ],
)
def test_sealing_and_attention_over_sealed_blocks_match_their_references(sizes, dtype, bits):
    sequences = Sequences([193, 3], 2, 1, *sizes, dtype, rotary=True)
    pool, scoring = sequences.empty_pool(bits), {"scale": sizes[0] ** -0.5}
    step, _, kv, rotation = sequences.part([range(190), range(1)])
    ops.StoreKV.compute(**kv, keys=pool["keys"], values=pool["values"], step=step, **rotation)
    ops.SealKV.compute(**pool, step=step)
    expected = pool["sealed"].clone()

    ranges = [range(190, 193), range(1, 3)]
    actual = sequences.natively("triton", ranges, pool, **scoring)
    step, q, _, rotation = sequences.part(ranges)
    near(actual, ops.Attend.compute(q=q, **pool, step=step, **rotation, **scoring), dtype)
    ops.SealKV.compute(**pool | {"sealed": expected}, step=step)
    # Where two steps round a channel equally well, either may be chosen.
    assert (pool["sealed"] != expected).float().mean() < 0.002


def test_any_bytes_can_be_read_as_a_sealed_block_and_any_floats_sealed():
    sequences = Sequences([130], 1, 1, 24, 24, BF16, rotary=False)
    sequences.inputs[0]["k"][70:73, 5] = torch.tensor([math.nan, math.inf, -3e38])
    pool = sequences.empty_pool(4)
    results = sequences.natively("triton", [range(130)], pool, scale=0.2)
    assert results[:70].isfinite().all() and results[128:].isnan().all()
    pool["sealed"].fill_(255)
    assert sequences.natively("triton", [range(129, 130)], pool, scale=0.2).isnan().all()


@pytest.mark.parametrize(("window", "bits"), [(0, 0), (300, 0), (0, 4)])
def test_a_querys_attention_is_the_same_bits_however_it_is_chunked(window, bits):
    sequences = Sequences([580], 1, 1, 24, 24, BF16, rotary=True)
    scoring, pool = {"scale": 0.2, "window": window}, sequences.empty_pool(bits)
    whole = sequences.natively("triton", [range(580)], pool, **scoring)
    for start, end in [*pairwise([254, 255, 257]), (511, 513), (579, 580)]:
        assert torch.equal(
            sequences.natively("triton", [range(start, end)], pool, **scoring), whole[start:end]
        )


@pytest.mark.parametrize("root", [10, 270])
def test_a_draft_token_gets_the_bits_that_it_would_get_in_its_text(root):
    sequences = Sequences([root + 5], 1, 2, 16, 16, BF16, rotary=False)
    pool, [inputs], parents, depths = (
        sequences.empty_pool(),
        sequences.inputs,
        [-1, 0, 0, 1, 2],
        [0, 1, 1, 2, 2],
    )
    step, _, kv, _ = sequences.part([range(root)])
    ops.StoreKV.compute(**kv, **pool, step=step)

    def attention(nodes, positions, parents):
        step = Step(
            [0] * len(nodes), [root + p for p in positions], [len(nodes)], sequences.tables, [], [], parents
        )
        q, k, v = (inputs[name][root:][nodes] for name in "qkv")
        run("triton", "store_kv", 0, step, k=k, v=v, **pool)
        return run("triton", "attend", 32, step, q=q, **pool, scale=0.3)

    tree = attention(list(range(5)), depths, parents)
    for path in ([0, 1, 3], [0, 2, 4]):
        assert torch.equal(attention(path, [0, 1, 2], []), tree[path])


def test_a_bias_masks_keys_and_a_query_with_none_left_yields_zeros():
    sequences = Sequences([70], 1, 1, 8, 8, FP32, rotary=False)
    bias = torch.randn(70, 70).masked_fill(torch.rand(70, 70) < 0.3, -math.inf)
    bias[5], bias[69, :64] = -math.inf, -math.inf
    pool = sequences.empty_pool()
    actual = sequences.natively("triton", [range(70)], pool, scale=0.3, bias=bias)
    step, q, _, _ = sequences.part([range(70)])
    close(actual, ops.Attend.compute(q=q, **pool, step=step, scale=0.3, bias=bias))
    assert not actual[5].any()


def test_no_index_or_shape_that_would_leave_a_tensor_reaches_a_kernel():
    x, pool = torch.randn(2, 8), Sequences([64], 1, 1, 8, 8, FP32, rotary=False).empty_pool()
    faults = [
        ("embedding", 8, Step([2], [0], [1], [[]], []), {"table": x, "indices": "token_ids"}),
        ("embedding", 8, Step([0], [-1], [1], [[]], []), {"table": x, "indices": "table_rows"}),
        ("select_rows", 8, plain_step(2, wanted=[2]), {"x": x, "on_wanted": True}),
        ("activate", 8, plain_step(3), {"x": x, "activation": "relu"}),
        ("linear", 2, plain_step(2), {"x": x, "weights": [torch.randn(2, 9)]}),
        ("gather", 1, plain_step(2), {"sources": [x], "columns": [8]}),
        ("store_kv", 0, Step([0], [0], [1], [[1]], []), {"k": x, "v": x, **pool}),
        ("attend", 8, Step([0], [64], [1], [[0]], []), {"q": x, "scale": 1.0, **pool}),
        ("attend", 8, Step([0], [8], [1], [[0]], []), {"q": x, "scale": 1.0, "bias": x, **pool}),
    ]
    for op, width, step, arguments in faults:
        with pytest.raises(ValueError, match=r"outside|is not"):
            run("triton", op, width, step, **arguments)


def test_heads_that_are_too_wide_are_refused_by_name():
    sequences = Sequences([1], 1, 1, 513, 8, FP32, rotary=False)
    with pytest.raises(Unsupported, match="513 wide"):
        sequences.natively("triton", [range(1)], sequences.empty_pool(), scale=1.0)
