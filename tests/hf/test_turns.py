"""A batch that does not fit in `cache_memory` gives what one that fits does."""

import pytest
import torch
from transformers.generation import BaseStreamer

import kvpass
from kvpass.hf import turns
from kvpass.runtime.decoder import Decoder

import tiny

# Three rows fit at first, and later only two or one.
BATCH, NEW = tiny.prompts(60, 3, 40, 100, 9, 61, 5, 62, 30), 70
ENDS = {"eos_token_id": [20, 21, 22]}
SAMPLED = {"do_sample": True, "temperature": 1.5, "top_p": 0.9}
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
STOP_STRINGS = {"stop_strings": ["a", "b", "Z"], "tokenizer": tiny.tokenizer()}


@pytest.fixture(scope="module")
def models():
    tight, ample = tiny.pair(options={"cache_memory": 3 * tiny.BLOCK_BYTES, "strict": True})
    return tight, kvpass.optimize(ample, strict=True)


def seeded(model, inputs=BATCH, **settings):
    torch.manual_seed(3)
    return model.generate(**inputs, **{"max_new_tokens": NEW} | settings), torch.get_rng_state()


def assert_same(models, inputs=BATCH, **settings):
    (ours, our_state), (theirs, their_state) = (seeded(model, inputs, **settings) for model in models)
    assert torch.equal(our_state, their_state)
    if not torch.is_tensor(ours):
        ours, theirs = (
            (o.sequences, o.scores, o.logits, [(kv.keys, kv.values) for kv in tiny.cache_of(o).layers])
            for o in (ours, theirs)
        )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert "num_beams" in settings or len({kvpass.report(model).last.new_tokens for model in models}) == 1
    with models[0].generate.current_engine().exclusive() as cache:
        assert cache.budget.held_bytes == 0


@pytest.mark.parametrize(
    "settings",
    [
        {},
        ENDS,
        SAMPLED,
        SAMPLED | ENDS | {"repetition_penalty": 1.5, "min_new_tokens": 4, "no_repeat_ngram_size": 2},
        SAMPLED | ENDS | {"num_return_sequences": 2, "max_new_tokens": 9},
        SAMPLED | ENDS | DETAILS,
        SAMPLED | STOP_STRINGS,
        {"encoder_repetition_penalty": 1.5, "max_new_tokens": 6},
        {
            "num_beams": 2,
            "num_return_sequences": 2,
            "repetition_penalty": 1.5,
            "max_new_tokens": 9,
            "eos_token_id": list(range(20, 50)),
        },
        {"num_beams": 2, "do_sample": True, "max_new_tokens": 4},
    ],
    ids=" ".join,
)
def test_rows_that_take_turns_get_the_same_tokens(models, settings):
    assert_same(models, **settings)


def test_they_draw_the_same_where_a_generator_cannot_skip_rows(models, monkeypatch):
    monkeypatch.setattr(turns, "skip", lambda *_: False)
    assert_same(models, **SAMPLED, **ENDS)


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize("kv", [None, "int4"])
def test_rows_that_first_fit_and_then_outgrow_the_cache_go_on(kv):
    tight, ample = tiny.pair(options={"cache_memory": 4 * tiny.BLOCK_BYTES, "kv": kv})
    for settings in ({}, SAMPLED | DETAILS):
        assert_same(
            (tight, kvpass.optimize(ample, kv=kv)), tiny.prompts(9, 30, 5, 20), max_new_tokens=120, **settings
        )


@pytest.mark.usefixtures("cheap_nodes")
def test_rows_of_one_token_return_their_cache(models):
    assert_same(models, tiny.prompts(*[1] * 6), max_new_tokens=1, **DETAILS)


def test_the_work_and_the_steps_grow_with_the_rows(monkeypatch):
    model, _ = tiny.pair(options={"cache_memory": 8 * tiny.BLOCK_BYTES, "speculate": "off"})
    sizes, run = [], Decoder.__call__
    monkeypatch.setattr(
        Decoder, "__call__", lambda d, step: sizes.append(len(step.token_ids)) or run(d, step)
    )
    model.generate(**tiny.prompts(*[6] * 200), max_new_tokens=5, do_sample=True)
    assert sum(sizes) <= 200 * (6 + 4) and len(sizes) <= 1.1 * 5 * 200 / 8


@pytest.mark.parametrize(
    "callback",
    [
        {"logits_processor": [lambda ids, scores: scores]},
        {"stopping_criteria": [lambda ids, scores: ids[:, 0] < 0]},
        {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row]},
        {"streamer": type("Deaf", (BaseStreamer,), {"put": lambda *_: None, "end": lambda _: None})()},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("lengths", [(70, 70), (60, 60)], ids=["at once", "later"])
def test_a_batch_whose_callbacks_need_all_rows_is_told_its_size(models, callback, lengths):
    with pytest.raises(kvpass.KVPassError, match=r"need 128 KiB .* is 96 KiB.*callbacks need all at once"):
        seeded(models[0], tiny.prompts(*lengths), max_new_tokens=9, **callback)
    assert_same(models, tiny.prompts(9, 9), max_new_tokens=9, **callback)


def test_a_row_that_outgrows_the_cache_alone_ends_the_call(models):
    with pytest.raises(kvpass.KVPassError, match="This text's 193 tokens need 128 KiB"):
        seeded(models[0], max_new_tokens=100)
    assert_same(models, max_new_tokens=3)


def test_a_scored_batch_takes_turns_too(models):
    with torch.no_grad():
        ours, theirs = (model(tiny.prompts(*[70] * 5)["input_ids"]) for model in models)
    assert torch.equal(ours.logits, theirs.logits)
    assert torch.equal(tiny.cache_of(ours).layers[1].keys, tiny.cache_of(theirs).layers[1].keys)
