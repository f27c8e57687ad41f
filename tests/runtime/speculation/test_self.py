"""`speculate="self"`: an int4 copy drafts."""

import copy

import pytest
import torch

import kvpass
from kvpass.weights.packed_tensor import PackedTensor

import tiny

pytestmark = pytest.mark.usefixtures("cheap_nodes")
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.1}


def assert_same_in_fewer_steps(model, plain, **settings):
    results = []
    for each in (model, plain):
        torch.manual_seed(5)
        results.append(tiny.answer(each, tiny.text(20), 40, **settings))
    assert results[0][0] == results[1][0] and torch.equal(results[0][1], results[1][1])
    return kvpass.report(model).last.steps


@pytest.mark.parametrize("options", [{}, {"weights": "int8", "kv": "int4"}])
def test_the_copy_drafts_and_the_tokens_stay_the_same(options):
    model, plain = tiny.pair(options=options | {"speculate": "self", "strict": True}, **WIDE)
    kvpass.optimize(plain, speculate="off", **options)
    assert assert_same_in_fewer_steps(model, plain) < 24
    assert assert_same_in_fewer_steps(copy.deepcopy(model), plain) < 24
    assert_same_in_fewer_steps(model, plain, do_sample=True)
    assert isinstance(model.lm_head.weight, PackedTensor) == bool(options)


def test_the_copy_follows_the_model():
    model, _ = tiny.pair(options={"speculate": "self"}, **WIDE)
    other = kvpass.optimize(tiny.model(seed=1, **WIDE), speculate="off")
    model.load_state_dict(other.state_dict())
    assert assert_same_in_fewer_steps(model, other) < 24


def test_a_model_that_is_int4_already_goes_without():
    model, _ = tiny.pair(options={"speculate": "self", "weights": "int4"}, **WIDE)
    with pytest.warns(kvpass.FallbackWarning, match="hardly smaller"):
        tiny.answer(model, tiny.text(9))
    assert kvpass.report(model).last.accelerated
