import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvpass.kernels import sampling
from kvpass.kernels.cpu.variants import native_backends
from kvpass.kernels.sampling import Truncation

DRAWS = {name: functools.partial(sampling.draw_natively, name) for name in native_backends().values()}
DRAWS["torch"] = sampling.draw_on_torch
truncations = st.builds(
    Truncation,
    st.sampled_from([0.05, 0.7, 1.0, 3.0]),
    st.sampled_from([0, 0, 1, 7, 50, 5000]),
    st.sampled_from([1.0, 1.0, 0.0, 0.3, 0.95]),
    st.sampled_from([0.0, 0.0, 0.05, 1.0]),
)


def as_transformers(scores, cut, generator):
    warpers = [
        TemperatureLogitsWarper(cut.temperature),
        *[TopKLogitsWarper(cut.top_k or 1)] * bool(cut.top_k),
    ]
    warpers += [TopPLogitsWarper(cut.top_p)] * (cut.top_p < 1) + [MinPLogitsWarper(cut.min_p)]
    chances = LogitsProcessorList(warpers)(None, scores).softmax(-1)
    return torch.multinomial(chances, 1, generator=generator)[:, 0].tolist()


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@given(truncations, st.sampled_from([1, 3, 64, 131, 312, 4099]), st.integers(0, 700))
def test_a_seed_draws_what_transformers_draws_and_leaves_the_same_state(draw, cut, size, seed):
    ours, theirs = (torch.Generator().manual_seed(seed) for _ in range(2))
    for generator in (ours, theirs):
        scores = 3 * torch.randn(12, size, generator=generator)
        torch.rand(seed, generator=generator)  # so that a draw may start at any word
    scores[::2, 1::3] = -torch.inf
    assert draw(scores, cut, ours) == as_transformers(scores, cut, theirs)
    assert torch.equal(ours.get_state(), theirs.get_state())


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize(
    "cut", [Truncation(top_k=2), Truncation(top_p=0.5), Truncation(1e29, min_p=1e-9)], ids=str
)
@pytest.mark.parametrize("level", [0.0, -1e30, 7.0])
def test_tokens_that_tie_at_a_cut_are_all_kept_and_impossible_ones_never(draw, cut, level):
    scores = torch.full((60, 130), -torch.inf)
    scores[:, [0, 64, 129]] = level
    assert set(draw(scores, cut, torch.Generator().manual_seed(0))) == {0, 64, 129}


@given(st.integers(0, 5), st.sampled_from([1, 3, 312, 4099]), st.integers(0, 700))
def test_skipping_rows_leaves_the_state_that_drawing_them_does(rows, size, seed):
    ours, theirs = (torch.Generator().manual_seed(seed) for _ in range(2))
    for generator in (ours, theirs):
        torch.rand(seed, generator=generator)
    assert sampling.skip(rows, size, ours)
    torch.multinomial(torch.ones(rows, size), 1, generator=theirs)
    assert torch.equal(ours.get_state(), theirs.get_state())


@pytest.mark.parametrize("variant", native_backends().values())
@given(st.sampled_from([1, 3, 64, 131, 4099]), st.integers(0, 99))
def test_argmax_takes_the_first_of_the_largest(variant, size, seed):
    scores = torch.randn(5, size + 9, generator=torch.Generator().manual_seed(seed)).round()[:, :size]
    assert sampling.native.argmax(variant, scores) == scores.argmax(-1).tolist()


@pytest.mark.parametrize("variant", native_backends().values())
@given(st.sampled_from([1, 3, 64, 131, 50_257]), st.integers(0, 99))
def test_the_likeliest_tokens_come_in_order_with_nearly_their_probabilities(variant, size, seed):
    scores = 6 * torch.randn(3, size + 9, generator=torch.Generator().manual_seed(seed))[:, :size]
    probabilities, tokens = scores.softmax(-1).topk(min(4, size))
    for row, found in enumerate(sampling.native.likeliest(variant, scores, 4, 0.001)):
        assert list(found) == tokens[row, : len(found)].tolist()
        assert list(found.values()) == pytest.approx(probabilities[row, : len(found)].tolist(), rel=0.05)
        assert (probabilities[row, len(found) :] <= 0.001).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["natively", "on torch"])
def test_a_row_that_is_not_finite_has_no_likeliest_tokens(dtype):
    scores = torch.zeros(3, 2, dtype=dtype)
    scores[0, 0], scores[1] = torch.nan, -torch.inf
    assert sampling.top_tokens(scores, 10) == [{}, {}, {0: 0.5, 1: 0.5}]


@pytest.mark.parametrize(
    "spoil",
    [
        torch.Tensor.double,
        torch.Tensor.half,
        torch.Tensor.t,
        torch.Tensor.requires_grad_,
        lambda x: x[:1].expand(9, -1),
    ],
)
def test_scores_of_any_type_and_layout_are_served(spoil):
    scores, cut = spoil(torch.randn(70, 70)), Truncation(top_p=0.9)
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    assert sampling.draw(scores, cut, ours) == as_transformers(scores, cut, theirs)
    assert sampling.argmax(scores) == scores.argmax(-1).tolist()


def test_the_native_draw_is_the_one_in_use(monkeypatch):
    sampling.draw(torch.zeros(1, 9), Truncation())
    monkeypatch.delattr(sampling, "draw_on_torch")
    assert sampling.draw(torch.eye(9) * 99, Truncation()) == list(range(9))


@pytest.mark.parametrize("spoilt", [torch.nan, torch.inf])
def test_scores_that_are_no_numbers_raise_as_in_torch(spoilt):
    scores = torch.zeros(2, 70)
    scores[1, 69] = spoilt
    assert sampling.argmax(scores) == [0, 69]
    with pytest.raises(RuntimeError, match="probability tensor"):
        sampling.draw(scores, Truncation())


@pytest.mark.parametrize(
    "change",
    [
        {"state": torch.zeros(5056).byte()},
        {"state": torch.ones(5056).byte()},
        {"state": torch.ones(99).byte()},
        {"variant": "abacus"},
        {"top_k": -1},
        {"min_p": 2.0},
        {"scores": torch.zeros(1, 0)},
        {"scores": torch.zeros(1, 9).half()},
        {"temperature": 1e-60},
    ],
    ids=lambda change: next(iter(change)),
)
def test_native_code_refuses_bad_arguments(change):
    given = {"scores": torch.zeros(1, 9), "state": torch.Generator().get_state(), "variant": "generic"}
    with pytest.raises(ValueError, match=r"must|range|state|cannot run"):
        sampling.native.draw(**given | Truncation()._asdict() | change)
