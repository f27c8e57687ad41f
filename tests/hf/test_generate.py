"""Calls that the engine serves, against unoptimized transformers."""

import pytest
import torch
from transformers import GenerationConfig, LogitsProcessor, StoppingCriteria
from transformers.generation import BaseStreamer

import kvpass
from kvpass.runtime.decoder import Decoder
from kvpass.upstream.transformers_private import CACHE_ARGUMENT

import tiny

BATCH = tiny.prompts(11, 3, 70)


@pytest.fixture(scope="module")
def models():
    return tiny.pair(options={"strict": True})


@pytest.fixture(scope="module")
def end_ids(models):
    """Tokens that end the first two rows of BATCH at different steps."""
    text = models[1].generate(**BATCH, max_new_tokens=12)[:, -12:]
    return [int(text[0, 2]), int(text[1, 6])]


def assert_same_text(models, inputs=BATCH, **settings):
    results = []
    for model in models:
        torch.manual_seed(7)
        results.append((model.generate(**inputs, **{"max_new_tokens": 12} | settings), torch.get_rng_state()))
    assert kvpass.report(models[0]).last.accelerated
    assert torch.equal(results[0][0], results[1][0])
    assert torch.equal(results[0][1], results[1][1])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True},
        {"do_sample": True, "temperature": 1.5, "top_k": 0, "top_p": 0.9},
        {"do_sample": True, "min_p": 0.05, "typical_p": 0.9, "num_return_sequences": 3},
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
        {"bad_words_ids": [[5], [7, 9]], "suppress_tokens": [11], "min_new_tokens": 5},
        {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row, 9, 20 + len(ids) % 7]},
        {"max_new_tokens": 1},
        {"max_new_tokens": None, "max_length": 75},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"output_attentions": False, "past_key_values": None},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("ends", [False, True])
def test_a_call_gives_the_baselines_text_and_generator_state(models, end_ids, settings, ends):
    assert_same_text(models, **settings, eos_token_id=end_ids if ends else None)


def test_arguments_may_be_positional_or_absent(models):
    config = GenerationConfig(max_new_tokens=5, repetition_penalty=2.0)
    ids = tiny.prompts(6)["input_ids"]
    assert torch.equal(*(model.generate(ids.int(), config) for model in models))
    assert_same_text(models, {})


def test_a_pad_id_inside_a_prompt_without_a_mask_is_masked(models):
    assert_same_text(models, {"input_ids": torch.tensor([[5, 6, tiny.PAD, 7, tiny.PAD, 8]])})


class Witness(LogitsProcessor, StoppingCriteria, BaseStreamer):
    """Records its calls, and stops row i after i + 2 tokens."""

    def __init__(self):
        self.calls = []

    def __call__(self, input_ids, scores):
        is_processor = isinstance(scores, torch.Tensor)
        self.calls.append(("process" if is_processor else "stop", input_ids.tolist()))
        return scores if is_processor else input_ids.shape[1] - 70 >= torch.arange(len(input_ids)) + 2

    def put(self, value):
        self.calls.append(("put", value.tolist()))

    def end(self):
        self.calls.append(("end", None))


@pytest.mark.parametrize("eos_token_id", [None, 2])
def test_callbacks_see_the_calls_that_transformers_would_make(models, eos_token_id):
    witnesses = [Witness(), Witness()]
    for model, w in zip(models, witnesses, strict=True):
        model.generate(
            **BATCH,
            max_new_tokens=9,
            logits_processor=[w],
            stopping_criteria=[w],
            streamer=w,
            eos_token_id=eos_token_id,
        )
    assert witnesses[0].calls == witnesses[1].calls
    assert [name for name, _ in witnesses[0].calls] == ["put", *["process", "stop", "put"] * 4, "end"]


def test_no_work_is_spent_on_padding_or_finished_rows(monkeypatch):
    models, sizes = tiny.pair(options={"speculate": "off"}), []
    original = Decoder.__call__
    monkeypatch.setattr(
        Decoder, "__call__", lambda d, step: sizes.append(len(step.token_ids)) or original(d, step)
    )
    models[0].generate(**BATCH, max_new_tokens=9, stopping_criteria=[Witness()], eos_token_id=2)
    assert sizes == [11 + 3 + 70, 3, 2, 1]
    last = kvpass.report(models[0]).last
    assert (last.prompt_tokens, last.new_tokens, last.steps, last.reused_tokens) == (84, 2 + 3 + 4, 3, 0)


def test_returned_scores_are_real_even_for_finished_rows(models, end_ids):
    settings = {"eos_token_id": end_ids, "output_scores": True, "repetition_penalty": 1.2}
    tiny.assert_parity(*models, BATCH, **settings)
    ours, theirs = (tiny.detailed(model, BATCH, **settings) for model in models)
    torch.testing.assert_close(ours.scores, theirs.scores, rtol=0, atol=1e-3)
    assert list(ours.keys()) == list(theirs.keys())


@pytest.mark.parametrize("inputs", [BATCH, tiny.prompts(9)])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_returned_cache_continues_the_text_in_plain_transformers(kind, inputs):
    optimized, baseline = tiny.pair(kind, **{"sliding_window": 8} if kind == "gemma2" else {})
    first = tiny.detailed(optimized, inputs, max_new_tokens=4)
    cache = first[CACHE_ARGUMENT]
    assert cache.get_seq_length() == first.sequences.shape[1] - 1
    more = {
        "input_ids": first.sequences,
        "attention_mask": (first.sequences != tiny.PAD).long(),
        CACHE_ARGUMENT: cache,
    }
    more["attention_mask"][:, -4:] = 1
    expected = tiny.logits(baseline, inputs, max_new_tokens=8)[:, 4:]
    torch.testing.assert_close(tiny.logits(baseline, more, max_new_tokens=4), expected, rtol=0, atol=1e-3)


def test_calls_inside_and_outside_inference_mode_can_alternate():
    optimized, baseline = tiny.pair(options={"backend": "torch"})
    with torch.inference_mode():
        tiny.assert_parity(optimized, baseline, BATCH)
    tiny.assert_parity(optimized, baseline, BATCH, logits_processor=[lambda ids, scores: scores.mul_(2)])


def test_a_processor_may_call_generate_on_the_same_model(models):
    def nested(ids, scores):
        models[0].generate(**tiny.prompts(80, seed=3), max_new_tokens=2)
        return scores

    assert_same_text(models, logits_processor=[nested], max_new_tokens=4)


@pytest.mark.parametrize("planted", [1e9, torch.inf, torch.nan])
def test_greedy_ties_go_the_way_they_do_in_transformers(models, planted):
    assert_same_text(
        models,
        logits_processor=[lambda ids, scores: scores.index_fill(1, torch.tensor([90, 7, 41]), planted)],
    )
