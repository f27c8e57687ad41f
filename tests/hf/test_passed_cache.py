"""A transformers cache that is handed to `generate`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache

import kvpass

import tiny

REPLY = torch.tensor([[7, 8, 9], [10, 11, 12]])


def next_turn(text, mask, only_new=False):
    ids = torch.cat([text, REPLY], 1)
    mask = F.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
    return {"input_ids": ids[:, -4:] if only_new else ids, "attention_mask": mask}


def assert_same_caches(ours, theirs, mask):
    assert ours.get_seq_length() == theirs.get_seq_length()
    for own, expected in zip(ours.layers, theirs.layers, strict=True):
        kept = F.pad(mask, (0, ours.get_seq_length() - mask.shape[1]), value=1)[
            :, None, -own.keys.shape[2] :, None
        ]
        torch.testing.assert_close(own.values, expected.values * kept, rtol=0, atol=1e-3)


@pytest.mark.parametrize("only_new", [False, True])
@pytest.mark.parametrize("lengths", [(70, 70), (70, 5)])
@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("gemma2", {"sliding_window": 8})])
def test_a_returned_cache_is_extended_in_place(kind, settings, lengths, only_new):
    models, prompt, results = (
        tiny.pair(kind, options={"strict": True}, **settings),
        tiny.prompts(*lengths),
        [],
    )
    for model in models:
        first = tiny.detailed(model, prompt)
        turn, cache = next_turn(first.sequences, prompt["attention_mask"], only_new), tiny.cache_of(first)
        # The first row ends early, and its pads are in the cache too.
        ending = {
            "eos_token_id": 20,
            "prefix_allowed_tokens_fn": lambda row, _: [20] if row == 0 else [5, 6, 7],
        }
        results.append((model.generate(**turn, past_key_values=cache, max_new_tokens=6, **ending), cache))
    assert torch.equal(results[0][0], results[1][0])
    assert_same_caches(results[0][1], results[1][1], prompt["attention_mask"])
    assert kvpass.report(models[0]).last.reused_tokens == sum(lengths) + 2 * 11


@pytest.mark.parametrize("reuse", ["prefix", "off"])
def test_an_empty_cache_and_its_copies_serve_a_chat(reuse):
    models, texts = tiny.pair(options={"strict": True, "reuse": reuse}), []
    for model in models:
        cache, turn = DynamicCache(), tiny.prompts(9, 4)
        for _ in range(3):
            text = model.generate(**turn, past_key_values=(cache := copy.deepcopy(cache)), max_new_tokens=5)
            turn = next_turn(text, turn["attention_mask"])
        texts.append(text)
    assert torch.equal(*texts)


def edit(cache, turn, model):
    cache.layers[0].values.data[:, :, -1] = 0


def change_weights(cache, turn, model):
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.mul_(2)


@pytest.mark.parametrize(
    "change",
    [
        edit,
        change_weights,
        lambda cache, *_: cache.crop(-2),
        lambda cache, *_: cache.reorder_cache(torch.tensor([1, 0])),
        lambda cache, turn, _: turn["attention_mask"][:, 2].zero_(),
        lambda cache, turn, model: model(turn["input_ids"][:, -4:-3], past_key_values=cache),
    ],
)
def test_a_cache_that_is_not_as_it_was_left_runs_on_the_original_code(change):
    def continued(model):
        first = tiny.detailed(model, prompt := tiny.prompts(9, 9))
        change(
            cache := tiny.cache_of(first), turn := next_turn(first.sequences, prompt["attention_mask"]), model
        )
        return model.generate(**turn, past_key_values=cache, max_new_tokens=6)

    optimized, baseline = tiny.pair()
    with pytest.warns(kvpass.FallbackWarning, match="passes past_key_values"):
        assert torch.equal(continued(optimized), continued(baseline))


def test_the_cache_counts_and_not_the_ids_that_it_covers():
    texts = []
    for model in tiny.pair(options={"strict": True}):
        first = tiny.detailed(model, prompt := tiny.prompts(9, 9))
        turn = next_turn(first.sequences, prompt["attention_mask"])
        turn["input_ids"][:, 3] = 50
        texts.append(model.generate(**turn, past_key_values=tiny.cache_of(first), max_new_tokens=6))
    assert torch.equal(*texts)
