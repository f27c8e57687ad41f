"""Beam search on the engine, against unoptimized transformers."""

import pytest
import torch

import kvpass
from kvpass.runtime.scoring import score

import tiny

BATCH = tiny.prompts(60, 3, 11)
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture(scope="module")
def models():
    return tiny.pair(options={"strict": True})


def search(model, inputs=BATCH, **settings):
    torch.manual_seed(3)
    return model.generate(**inputs, **{"num_beams": 3, "max_new_tokens": 12} | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_beams": 5, "num_return_sequences": 4, "length_penalty": 2.0},
        {"do_sample": True, "temperature": 2.0},
        {"eos_token_id": list(range(20, 50)), "early_stopping": True},
        {"eos_token_id": list(range(20, 30)), "early_stopping": "never", "no_repeat_ngram_size": 1},
        {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row, 9]},
        {"stop_strings": ["a", "Z"], "tokenizer": tiny.tokenizer(), "eos_token_id": 2},
        {"max_new_tokens": 1},
        {"use_cache": False},
    ],
    ids=" ".join,
)
def test_beams_and_their_scores_are_the_baselines(models, settings):
    ours, theirs = (search(model, **settings, **DETAILS) for model in models)
    assert kvpass.report(models[0]).last.accelerated and list(ours.keys()) == list(theirs.keys())
    assert torch.equal(ours.sequences, theirs.sequences) and torch.equal(
        ours.beam_indices, theirs.beam_indices
    )
    for field in ("sequences_scores", "scores", "logits"):
        torch.testing.assert_close(ours[field], theirs[field], rtol=0, atol=1e-3)
    assert torch.equal(search(models[0], **settings), theirs.sequences)


def test_the_returned_cache_is_that_of_the_running_beams(models):
    ours, theirs = (tiny.cache_of(search(model, tiny.prompts(9, 9), **DETAILS)) for model in models)
    torch.testing.assert_close(ours.layers[1].keys, theirs.layers[1].keys, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kv", tiny.KV_FORMATS)
@pytest.mark.parametrize("reuse", ["prefix", "off"])
def test_a_forked_beam_has_the_bits_of_its_text_alone(kv, reuse):
    model, _ = tiny.pair(options={"kv": kv, "reuse": reuse, "strict": True})
    output = search(model, tiny.prompts(120), max_new_tokens=80, num_return_sequences=3, **DETAILS)
    for text, rows in zip(output.sequences, output.beam_indices, strict=True):
        alone = score(model.generate.current_engine(), text[:-1].tolist())[119:]
        assert torch.equal(
            torch.stack([step[row] for step, row in zip(output.logits, rows, strict=True)]), alone
        )


def test_beams_share_their_prompt_and_leave_little_behind():
    optimized, baseline = tiny.pair(options={"cache_memory": 14 * tiny.BLOCK_BYTES})
    prompt = tiny.prompts(10 * 64 + 5)
    assert torch.equal(*(search(model, prompt, num_beams=4) for model in (optimized, baseline)))
    last, stats = kvpass.report(optimized).last, kvpass.cache(optimized).stats()
    assert (last.prompt_tokens, last.new_tokens, last.steps) == (645, 12, 11)
    assert (stats.prompt_tokens, stats.evicted_blocks) == (645, 0)
    assert torch.equal(*(search(model, prompt, num_beams=8) for model in (optimized, baseline)))
    with optimized.generate.current_engine().exclusive() as cache:
        assert cache.budget.held_bytes == 0


def test_a_cache_that_is_cleared_during_the_search_changes_nothing(models):
    def clear(ids, scores):
        kvpass.cache(models[0]).clear()
        return scores

    assert torch.equal(search(models[0], logits_processor=[clear]), search(models[1]))


def test_right_padding_gives_the_original_searchs_beams():
    optimized, baseline = tiny.pair()
    inputs = {name: tensor.flip(1) for name, tensor in BATCH.items()}
    assert torch.equal(search(optimized, inputs), search(baseline, inputs))
    assert kvpass.report(optimized).last.accelerated
