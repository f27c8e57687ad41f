"""Formulas and gathers against their references, on the CPU's variants and on Triton."""

import math

import kvpass.kernels.cpu._native as native
import pytest
import torch

from kvpass.kernels import ops

from ops import plain_step, run

pytestmark = pytest.mark.parametrize(
    "variant", [*native.supported_variants(), pytest.param("triton", marks=pytest.mark.triton)]
)

SMALLEST = 2.0**-126  # the CPU's kernels take a denormal for zero
EDGES = torch.tensor([0, 2e-38, 1e-9, 0.5, 1, 2, 2.5, 3, 88.7, 88.8, 103, 2**23 - 0.5, 3e38, math.inf])
EDGES = torch.cat([EDGES, -EDGES, torch.tensor([math.nan])])


def applied(variant, function, *inputs):
    """The kernel's results, and those in float64."""
    width = len(inputs[0])
    terms = [["read", i, 0, width, 0, 1] for i in range(len(inputs))] + [[function, *range(len(inputs))]]
    actual = run(
        variant,
        "pointwise",
        width,
        plain_step(1),
        sources=[x[None] for x in inputs],
        terms=terms,
        outputs=width,
    )
    return actual, ops.Pointwise.compute(
        sources=[x[None].double() for x in inputs], terms=terms, outputs=width
    ).float()


def assert_within_ulps(actual, expected, ulps):
    torch.testing.assert_close(actual, expected, rtol=ulps * 2.0**-23, atol=SMALLEST, equal_nan=True)


def test_functions_of_one_value_are_good_to_two_ulps_over_all_floats(variant):
    anywhere = torch.randint(-(2**31), 2**31, (1000,)).int().view(torch.float32)
    x = torch.cat(
        [
            EDGES,
            anywhere[anywhere.abs() >= SMALLEST],
            torch.linspace(-110, 110, 999),
            torch.linspace(-2, 2, 999),
        ]
    )
    for function, ulps in {
        "abs": 0,
        "floor": 0,
        "sqrt": 0,
        "exp": 2,
        "expm1": 2,
        "log": 2,
        "log1p": 2,
    }.items():
        assert_within_ulps(*applied(variant, function, x), ulps)


def test_functions_of_two_values_treat_infinities_and_nan_as_torch_does(variant):
    x, y = torch.cartesian_prod(EDGES, EDGES).T.contiguous()
    for function in ("add", "sub", "mul", "div", "minimum", "maximum", "lt", "le", "eq", "ne"):
        assert_within_ulps(*applied(variant, function, x, y), 0)
    assert_within_ulps(*applied(variant, "pow", x, y), 1)
    assert_within_ulps(*applied(variant, "where", x, y, -y), 0)


@pytest.mark.parametrize(("runs", "size"), [(1, 1), (3, 5), (4, 67), (2, 160)])
def test_a_formula_reads_halves_pairs_heads_and_one_row_for_all(variant, runs, size):
    width = runs * size
    sources = [torch.randn(5, 2 * width), torch.randn(5, runs), torch.randn(1, size)]
    reads = [
        (0, 1, width, 0, min(2, width)),
        (0, size, size, size * min(2, runs - 1), 1),
        (1, 0, size, min(1, runs - 1), 0),
    ]
    terms = [["read", *read] for read in [*reads, (2, 0, size, 0, min(1, size - 1))]]
    terms += [["number", -1.5], ["mul", 0, 1], ["sub", 5, 2], ["div", 6, 3], ["maximum", 7, 4], ["relu", 8]]
    given = {"sources": sources, "terms": terms, "outputs": width}
    actual = run(variant, "pointwise", width, plain_step(5), 2, **given)
    assert torch.equal(actual, ops.Pointwise.compute(**given))


def test_a_gather_copies_runs_of_any_spacing(variant):
    columns = [*range(40), *range(1, 81, 2), *[90] * 33, *range(99, 50, -1), *range(0, 100, 3), 7, 2, 2, 95]
    given = {"sources": [torch.randn(3, 80), torch.randn(1, 20)], "columns": columns}
    actual = run(variant, "gather", len(columns), plain_step(3), **given)
    assert torch.equal(actual, ops.Gather.compute(**given))


@pytest.mark.parametrize(
    "terms",
    [
        [],
        [["number", 0.0]] * 65,
        [["exp", 0]],
        [["number", 0.0], ["add", 0, -1]],
        [["read", 1, 0, 4, 0, 1]],
        [["read", 0, 3, 4, 0, 1]],
        [["read", 0, 0, 2, 5, 1]],
        [["read", 0, 3, 4, 0, -1]],
        [["read", 0, 0, 3, 0, 1]],
        [["read", 0, 0, 0, 0, 1]],
        [["read", 0, 0, 4, 0, 2**62]],
    ],
)
def test_a_formula_that_reads_what_is_not_there_is_refused(variant, terms):
    with pytest.raises(ValueError):
        run(variant, "pointwise", 4, plain_step(2), sources=[torch.zeros(2, 6)], terms=terms, outputs=4)
