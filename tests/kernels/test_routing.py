"""The ops of a mixture of experts against their references, on the CPU's variants and on Triton."""

import math

import kvpass.kernels.cpu._native as native
import pytest
import torch

from kvpass.kernels import ops

from ops import OWN_FORMATS, WITH_ZERO_POINTS, close, plain_step, random_matrix, run

pytestmark = pytest.mark.parametrize(
    "variant", [*native.supported_variants(), pytest.param("triton", marks=pytest.mark.triton)]
)


def choices(tokens, experts, count):
    return torch.rand(tokens, experts).argsort()[:, :count].float()


def experts_natively(variant, stack, threads=1, **given):
    tokens, count = given["chosen"].shape
    width = count * len(stack) // given["experts"] // (1 + given.get("gated", False))
    return run(variant, "expert_linear", width, plain_step(tokens), threads, weights=[stack], **given)


@pytest.mark.parametrize(("size", "runs"), [(1, 3), (5, 1), (8, 4), (131, 2)])
def test_ops_on_runs_match_their_references(variant, size, runs):
    x, count = torch.randn(9, size * runs) * 5, min(size, 3)
    x[1] = x[1].round().clamp(-1, 1)  # ties
    x[2, 1:size] = -math.inf
    places = ops.TopPlaces.compute(x=x, size=size, count=count)
    for op, width, more in [
        (ops.Softmax, size * runs, {}),
        (ops.SumRuns, runs, {}),
        (ops.TopPlaces, count * runs, {"count": count}),
        (ops.Take, count * runs, {"places": places}),
        (ops.Take, count * runs, {"places": places, "x": x[:1]}),
    ]:
        given = {"x": x, "size": size} | more
        close(run(variant, op.name, width, plain_step(9), 2, **given), op.compute(**given))


def test_a_nan_ranks_first_and_a_stray_place_is_never_read(variant):
    x = torch.tensor([[1, math.nan, 3, math.nan]])
    assert run(variant, "top_places", 3, plain_step(1), x=x, size=4, count=3).tolist() == [[1, 3, 2]]
    places = torch.tensor([[2, -1, 4, 1e30, math.nan]])
    taken = run(variant, "take", 5, plain_step(1), x=torch.ones(1, 4), places=places, size=4)
    assert taken[0, 0] == 1 and taken[0, 1:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_look_up_yields_the_rows_and_nan_for_a_stray_place(variant, dtype):
    given = {"table": torch.randn(5, 21).to(dtype), "places": choices(3, 5, 2)}
    assert torch.equal(run(variant, "look_up", 42, plain_step(3), 2, **given), ops.LookUp.compute(**given))
    given["places"] = torch.tensor([[-1, 5, math.nan]])
    assert run(variant, "look_up", 63, plain_step(1), **given).isnan().all()


def test_mix_matches_its_reference(variant):
    given = {"x": torch.randn(5, 3 * 37), "shares": torch.rand(5, 3)}
    close(run(variant, "mix", 37, plain_step(5), 2, **given), ops.Mix.compute(**given))


@pytest.mark.parametrize(
    ("tokens", "dtype", "gated", "shares_input"),
    [
        (1, torch.bfloat16, True, True),
        (3, torch.float16, False, False),
        (40, torch.float32, True, False),
        (220, torch.bfloat16, False, True),
    ],
)
def test_expert_linear_matches_its_reference(variant, tokens, dtype, gated, shares_input):
    stack = (torch.randn(3, 22, 37) / 6).to(dtype)
    x = torch.randn(tokens, 80)[:, : 37 if shares_input else 74]
    given = {"x": x, "chosen": choices(tokens, 3, 2), "experts": 3, "gated": gated}
    given |= {"bias": torch.randn(66), "activation": "silu"}
    actual = experts_natively(variant, stack.flatten(0, 1), 3, **given)
    close(actual, ops.ExpertLinear.compute(weights=[stack], **given))


def test_only_the_chosen_experts_are_read_and_a_stray_choice_yields_zeros(variant):
    stack, chosen = torch.randn(4, 8, 16), torch.tensor([[1, 4], [-1, 1], [math.nan, 1e30], [1, 1]])
    stack[[0, 2, 3]] = math.nan
    x = torch.randn(4, 16)
    actual = experts_natively(variant, stack.flatten(0, 1), 2, x=x, chosen=chosen, experts=4)
    close(actual, ((x @ stack[1].T)[:, None] * (chosen == 1)[..., None]).flatten(1))


@pytest.mark.parametrize("form", [None, OWN_FORMATS[0], WITH_ZERO_POINTS], ids=["bf16", "own", "awq"])
def test_a_tokens_experts_give_the_same_bits_in_any_company(variant, form):
    tokens = 20 if variant == "triton" else 220
    stack = torch.randn(3 * 44, 128).bfloat16() if form is None else random_matrix(form, 3 * 44, 128)
    x, chosen = torch.randn(tokens, 256), choices(tokens, 3, 2)
    given = {"experts": 3, "gated": True, "activation": "silu", "round_inputs": True}
    whole = experts_natively(variant, stack, 3, x=x, chosen=chosen, **given)
    for rows in (slice(0, 1), slice(5, 12), slice(12, 70)):
        assert torch.equal(
            experts_natively(variant, stack, x=x[rows], chosen=chosen[rows], **given), whole[rows]
        )
    dense = stack.float() if form is None else stack.unpack(torch.arange(3 * 44))
    expected = ops.ExpertLinear.compute(x=x, weights=[dense.view(3, 44, 128)], chosen=chosen, **given)
    assert (whole - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("op", "width", "given"),
    [
        ("softmax", 6, {"x": (6,), "size": 4}),
        ("softmax", 6, {"x": (6,), "size": 0}),
        ("sum_runs", 3, {"x": (6,), "size": 3}),
        ("top_places", 8, {"x": (6,), "size": 3, "count": 4}),
        ("take", 3, {"x": (6,), "places": (3,), "size": 3}),
        ("take", 4, {"x": (6,), "places": (2,), "size": 3}),
        ("look_up", 5, {"table": (3,), "places": (2,)}),
        ("mix", 4, {"x": (6,), "shares": (2,)}),
        ("expert_linear", 4, {"x": (5,), "chosen": (2,), "experts": 3}),
        ("expert_linear", 6, {"x": (4,), "chosen": (2,), "experts": 3}),
        ("expert_linear", 2, {"x": (4,), "chosen": (2,), "experts": 4}),
        ("expert_linear", 4, {"x": (4,), "chosen": (2,), "experts": 0}),
        ("expert_linear", 4, {"x": (4,), "chosen": (2,), "experts": 3, "bias": (2,)}),
    ],
)
def test_shapes_that_do_not_fit_are_refused(variant, op, width, given):
    given = {name: torch.zeros(2, *size) if isinstance(size, tuple) else size for name, size in given.items()}
    given |= {"weights": [torch.zeros(6, 4)]} if op == "expert_linear" else {}
    with pytest.raises(ValueError):
        run(variant, op, width, plain_step(2), **given)
