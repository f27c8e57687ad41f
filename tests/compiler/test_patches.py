"""A patch that no plan can stand for sends the model to its original code, for as long as it is there."""

import functools
import math

import pytest
import torch
from transformers import GenerationMixin
from transformers.cache_utils import DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaMLP

import kvpass

import tiny

INPUTS = tiny.prompts(200, 200)


def plain_logits(model):
    settings = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(type(model).generate(model, **INPUTS, **settings).logits, 1)


def after_each_mlp(change):
    def apply(model, patch):
        original = LlamaMLP.forward
        patch.setattr(LlamaMLP, "forward", lambda self, x: change(model, self, original(self, x)))

    return apply


def long_attention(_, patch):
    original = ALL_ATTENTION_FUNCTIONS["sdpa"]

    @functools.wraps(original)
    def attention(module, q, k, *args, **named):
        return original(module, q * 2 if k.shape[2] > 128 else q, k, *args, **named)

    patch.setitem(type(ALL_ATTENTION_FUNCTIONS)._global_mapping, "sdpa", attention)


def evicting_cache(_, patch):
    original = DynamicLayer.update

    def update(self, *args, **named):
        keys, values = original(self, *args, **named)
        values[:, :, 4:-128] = 0
        return keys, values

    patch.setattr(DynamicLayer, "update", update)


def clamped_positions(_, patch):
    original = GenerationMixin.prepare_inputs_for_generation

    @functools.wraps(original)
    def prepare(*args, **named):
        inputs = original(*args, **named)
        return inputs | {"position_ids": inputs["position_ids"].clamp(max=150)}

    patch.setattr(GenerationMixin, "prepare_inputs_for_generation", prepare)


PATCHES = {
    "attention on long texts": (long_attention, "test_patches.attention is patched into"),
    "a cache that evicts": (evicting_cache, "test_patches.update is patched into"),
    "generate's positions": (clamped_positions, "test_patches.prepare is patched into"),
    "one instance": (
        after_each_mlp(lambda m, mlp, y: y * 2 if mlp is m.model.layers[0].mlp else y),
        "identity",
    ),
    "decode steps": (after_each_mlp(lambda _, __, y: y * 2 if y.shape[1] == 1 else y), "self-check"),
    "batches": (after_each_mlp(lambda _, __, y: y * 2 if len(y) > 1 else y), "self-check"),
    "long steps": (after_each_mlp(lambda _, __, y: y * 2 if y.shape[1] > 128 else y), "more tokens"),
    "a factor on long steps": (
        after_each_mlp(lambda _, __, y: y * max(1.0, math.log(y.shape[1], 128))),
        "more tokens",
    ),
}


@pytest.mark.parametrize("name", PATCHES)
def test_the_model_falls_back_while_it_is_patched(name):
    apply, cause = PATCHES[name]
    model = kvpass.optimize(tiny.model())
    before = tiny.logits(model, INPUTS, max_new_tokens=2)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(kvpass.FallbackWarning, match=cause):
        apply(model, patch)
        patched = tiny.logits(model, INPUTS, max_new_tokens=2)
        assert torch.equal(patched, plain_logits(model)) and (patched - before).abs().max() > 0.1
    assert torch.equal(tiny.logits(model, INPUTS, max_new_tokens=2), before)
    assert kvpass.report(model).last.accelerated


def test_a_check_that_passed_does_not_hold_for_other_values_that_only_the_original_reads(monkeypatch):
    steering = torch.zeros(64)
    model = tiny.model()
    after_each_mlp(lambda _, __, y: y + steering if y.shape[1] == 1 else y)(model, monkeypatch)
    kvpass.optimize(model, strict=True)
    steering += 1
    for use in (lambda: model.generate(**INPUTS), lambda: kvpass.optimize(tiny.model(), strict=True)):
        with pytest.raises(kvpass.KVPassError, match="self-check"):
            use()
