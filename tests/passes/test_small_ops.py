"""ATen's small ops become ops that have kernels, and give torch's values."""

import math

import pytest
import torch
import torch.nn.functional as F
from passes.test_passes import SHIFT, WEIGHTS, A, Case

WITH_KERNELS = {
    "pointwise",
    "activate",
    "arithmetic",
    "gather",
    "narrow",
    "softmax",
    "sum_runs",
    "top_places",
    "take",
    "look_up",
    "linear",
    "norm",
}


def flat(function):
    """The ops of function(x), for x of [tokens, 8], once its values have been checked."""
    case = Case(lambda x, *_: function(x[0]).float().reshape(1, x.shape[1], -1), "FlattenTokens")
    expected = case.expected[0]
    torch.testing.assert_close(case.run(), expected, rtol=1e-5, atol=1e-6, equal_nan=True)
    return set(case.after.split())


def side_by_side(*functions):
    return lambda x: torch.cat([f(x).float().reshape(len(x), -1) for f in functions], 1)


def places(x):
    return x.topk(3).indices


def heads(x):
    return x.view(-1, 2, 4)


SMALL_OPS = {
    "elementary": [torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal],
    "powers": [
        *(lambda x, y=y: x**y for y in (2, 3, 0.5, -0.5, -1, -2, 0, 1.7)),
        lambda x: 2**x,
        lambda x: x**SHIFT,
    ],
    "activations": [
        *(F.softplus, F.logsigmoid, F.mish, F.hardswish, F.hardsigmoid, F.leaky_relu, F.elu, F.relu6),
        lambda x: F.softplus(x * 100, beta=0.3, threshold=2),
        lambda x: F.logsigmoid(x * 200),
    ],
    "rounding": [torch.abs, torch.floor, torch.ceil, torch.trunc, torch.sign, lambda x: (x * 3).long()],
    "bounds": [
        lambda x: x.log().clamp(-1, 0.2),
        lambda x: x.clamp(max=0.3),
        lambda x: x.clamp(min=SHIFT),
        lambda x: x.clamp(0, math.inf),
        lambda x: torch.minimum(x, x.flip(1)),
        lambda x: torch.max(x[:, :1], SHIFT),
        lambda x: (x.log() / (x > 1)).nan_to_num(),
    ],
    "booleans": [
        lambda x: (x > 0) & ~(x >= SHIFT) | (x == x.floor()) ^ (x <= 0.5),
        lambda x: torch.logical_and(x, x < 0),
        lambda x: (x > 0) + (x > 1),
        lambda x: x.log().isnan(),
        lambda x: torch.where(x != 0, x, 2.0).masked_fill(x[:, :1] < 0, -math.inf),
        lambda x: x * (x > 0),
        lambda x: torch.full_like(x > 0, 2),
    ],
    "integers": [
        lambda x: (places(x) - 5) // 2,
        lambda x: (places(x) * 3 - 7) % 4,
        lambda x: torch.div(2 - places(x), 3, rounding_mode="trunc"),
        lambda x: places(x).masked_fill(places(x) >= 6, 0).int() / 2,
        lambda x: 1 / -(places(x) * 0),
        lambda x: torch.arange(8).flip(0)[places(x)],
    ],
    "lookups": [
        lambda x: A[places(x)],
        lambda x: A[places(x) - 8],
        lambda x: F.embedding(places(x) // 2, A),
        lambda x: torch.arange(16).view(8, 2)[places(x)] % 3,
    ],
    "products": [
        lambda x: heads(x).mT @ heads(x)[..., :3],
        lambda x: heads(x)[..., :2] @ heads(x),
        lambda x: torch.baddbmm(SHIFT, heads(x).transpose(0, 1), A.view(2, 4, 8)).transpose(0, 1),
        lambda x: (A.view(2, 8, 4) @ heads(x).permute(1, 2, 0)).permute(2, 0, 1),
    ],
    "fills": [torch.zeros_like, torch.ones_like, lambda x: torch.full_like(x, 2.5), lambda x: 1 - x],
    "sums": [
        lambda x: x.mean(-1),
        lambda x: heads(x).sum(-1),
        lambda x: heads(x).mean(1),
        lambda x: heads(x).mean((1, 2), keepdim=True),
        lambda x: x.std(-1, unbiased=False),
        lambda x: heads(x).var(-1),
        lambda x: F.normalize(heads(x), dim=-1),
        lambda x: (x > 0).sum(-1),
        lambda x: (heads(x) > 1).any(-1),
        lambda x: (heads(x) > -1).all(1),
        lambda x: heads(x).softmax(1),
    ],
    "rankings": [
        lambda x: x.max(-1).values,
        lambda x: heads(x).max(1, keepdim=True).indices,
        lambda x: heads(x).min(-1).values,
        lambda x: x.log().amax(-1),
        lambda x: x.argmin(-1),
        lambda x: x.topk(2, largest=False).values,
    ],
    "scatters": [
        lambda x: torch.zeros_like(x).scatter(1, places(x), 1),
        lambda x: x.scatter(1, places(x), x[:, :3] * 2),
        lambda x: x.scatter_add(1, places(x) // 2, x[:, :3]),
        lambda x: torch.zeros_like(x, dtype=torch.bool).scatter(1, places(x), True),
        lambda x: x.gather(1, torch.cat([places(x), places(x) // 2], 1)),
    ],
}


@pytest.mark.parametrize("kind", SMALL_OPS)
def test_small_ops_get_kernels(kind):
    assert flat(side_by_side(*SMALL_OPS[kind])) <= WITH_KERNELS


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: (places(x) + 2**24) % 2, "add"),
        (lambda x: (places(x) * 3000) * (places(x) * 3001) % 2, "mul"),
        (lambda x: ((x * 1e9).long() + 1) % 2, "add"),
        (lambda x: places(x) & 1, "bitwise_and"),
        (lambda x: ~places(x), "bitwise_not"),
        (lambda x: (places(x) * 100).to(torch.uint8), "_to_copy"),
    ],
)
def test_integers_that_floats_would_get_wrong_stay_with_torch(function, left):
    assert left in flat(function)


def test_scaling_each_head_to_a_length_of_one_is_a_norm():
    assert flat(lambda x: heads(x) * torch.rsqrt((heads(x) ** 2).sum(-1, keepdim=True) + 0.1)) == {"norm"}


@pytest.mark.parametrize("flag", [True, False])
def test_a_constant_mask_over_the_batch_is_dropped(flag):
    def adapted(x, *_):
        mask, y = torch.tensor([flag]), x.clone()
        y[mask] = x[mask] * 2
        return y

    case = Case(adapted, "DropWholeMasks")
    case.check(None, case.after)
    assert "index" not in case.after


def dense_mixture(filling=-math.inf, between=lambda gate, up: F.silu(gate) * up):
    """Four experts, of which every token goes through all."""
    first, second = torch.randn(4, 8, 6), torch.randn(4, 3, 8)

    def mixture(x, *_):
        logits = x[0, :, :4]
        top, chosen = logits.topk(2)
        scores = torch.full_like(logits, filling).scatter(1, chosen, top).sigmoid()
        inputs = x[0].repeat(4, 1) * scores.T.reshape(-1, 1)
        middle = between(*torch.bmm(inputs.view(4, -1, 8), first).chunk(2, -1))
        return torch.bmm(middle, second).sum(0)

    return Case(mixture, "ChooseExperts", WEIGHTS | {"first": first, "second": second})


@pytest.mark.parametrize(
    ("settings", "is_sparse"),
    [({}, True), ({"filling": -9.0}, False), ({"between": lambda gate, up: gate.sigmoid() + up}, False)],
)
def test_experts_are_skipped_only_if_those_that_are_not_chosen_add_nothing(settings, is_sparse):
    case = dense_mixture(**settings)
    case.check(None, case.after)
    assert ("bmm" not in case.after) == is_sparse


def fused(function):
    case = Case(lambda x, *_: function(x[0]).reshape(1, x.shape[1], -1), "FusePointwise")
    case.check(None, case.after)
    return [name for name in case.after.split() if name != "narrow"]


def clamped_gate(x):
    gate, up = heads(x)[..., ::2].clamp(max=0.7), heads(x)[..., 1::2].clamp(-0.7, 0.7)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def long_chain(x):
    for i in range(40):
        x = x.abs() - i / 40
    return x


@pytest.mark.parametrize(
    ("function", "after"),
    [
        (clamped_gate, "pointwise"),
        (lambda x: (y := x.exp())[:, :4] * y[:, 4:] + SHIFT[:4], "pointwise"),
        (lambda x: torch.zeros_like(x).scatter(1, places(x), 1), "top_places pointwise"),
        (lambda x: x[:, None] * x[..., None].exp(), "pointwise pointwise"),
        (lambda x: (y := x.exp()) / y.sum(-1, keepdim=True), "pointwise sum_runs pointwise"),
        (lambda x: x.flip(1).exp(), "gather pointwise"),
        (long_chain, "pointwise pointwise"),
        (lambda x: F.silu(x[:, ::2]) * x[:, 1::2], "gather activate gather arithmetic"),
    ],
    ids=["gate", "halves", "scatter", "each value once", "two readers", "backwards", "long", "no formula"],
)
def test_chains_of_pointwise_ops_become_one(function, after):
    assert fused(function) == after.split()
