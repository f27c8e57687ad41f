"""`longrope`, whose frequencies switch once the batch's longest row passes a length."""

import pytest
import torch

import kvpass

import tiny

SWITCH = 140


def pair(kind="phi3", **options):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [5.0] * 8}
    length = {"original_max_position_embeddings": SWITCH}
    settings = {"rope_parameters": rope | length} | (length if kind == "phi3" else {})
    return tiny.pair(kind, options={"strict": True} | options, **settings)


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize("kind", ["phi3", "llama"], ids=["computes again", "keeps its keys"])
def test_texts_before_across_and_past_the_switch_never_share_the_wrong_kv(kind):
    optimized, baseline = pair(kind)
    text = tiny.text(20) * 10
    for lengths in [(130,), (200, 70), (135, 70), (SWITCH,), (SWITCH + 1,), (135, 70), (70,)]:
        tiny.assert_parity(optimized, baseline, tiny.batch([text[:length] for length in lengths]))
    reply = tiny.answer(optimized, text[:135], 70)[0]
    tiny.assert_parity(optimized, baseline, tiny.batch([reply]))
    tiny.assert_parity(optimized, baseline, tiny.batch([text]))
    assert tiny.reuse_of(optimized).tokens == 199


@pytest.mark.parametrize("kind", ["phi3", "llama"])
@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"use_cache": False}, {"padding": 2}], ids=str)
def test_other_calls_cross_it_as_the_baseline_does(kind, settings):
    settings = dict(settings)
    inputs = tiny.prompts(135 + settings.pop("padding", 0), 135, 9)
    tiny.assert_parity(*pair(kind), {name: rows[1:] for name, rows in inputs.items()}, **settings)


def test_a_cache_that_is_cleared_past_the_switch_is_computed_again_with_both_tables():
    optimized, baseline = pair("llama", speculate="off")

    def clear(ids, scores):
        if ids.shape[1] == SWITCH + 4:
            kvpass.cache(optimized).clear()
        return scores

    tiny.assert_parity(optimized, baseline, tiny.prompts(135), logits_processor=[clear])


def test_a_long_text_can_be_warmed_pinned_and_scored():
    (optimized, baseline), text = pair(), tiny.text(200)
    kvpass.cache(optimized).warm(text, pin=True)
    tiny.assert_parity(optimized, baseline, tiny.batch([[*text, 5]]))
    assert tiny.reuse_of(optimized).tokens == 200 and kvpass.cache(optimized).unpin(text)
    with torch.no_grad():
        ours, theirs = (model(torch.tensor([text])).logits for model in (optimized, baseline))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    assert not torch.equal(ours, theirs)


def test_a_prefill_in_chunks_falls_back():
    with pytest.raises(kvpass.KVPassError, match=f"may pass {SWITCH} tokens"):
        tiny.detailed(pair()[0], tiny.prompts(200), prefill_chunk_size=50)
