"""`reuse="chunks"`."""

import copy
import json
import math

import numpy as np
import pytest
import torch

import kvpass
from kvpass.kernels.step import Step
from kvpass.runtime.cache.storage import BlockTable
from kvpass.runtime.chunks import repair

import tiny

DOCUMENTS = [tiny.text(length, seed) for seed, length in enumerate((150, 97, 210), 1)]
SYSTEM, QUESTION = tiny.text(11, seed=7), tiny.text(9, seed=8)
DEEP = {"num_hidden_layers": 4, "initializer_range": 0.1}


def prompt(*order):
    return SYSTEM + [token for index in order for token in DOCUMENTS[index]] + QUESTION


def chunked(kind="llama", options=None, **overrides):
    """A model that has seen the documents, and its twin that never reuses KV."""
    options = {"strict": True} | (options or {})
    model, twin = tiny.pair(kind, options=options | {"reuse": "chunks"}, **overrides)
    tiny.answer(model, prompt(0, 1, 2))
    shared = {name: value for name, value in options.items() if name in ("kv", "backend", "speculate")}
    return model, kvpass.optimize(twin, **shared, reuse="off")


def error(model, cold, text):
    ours, theirs = (tiny.answer(each, text, 1)[1] for each in (model, cold))
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
        ("gpt_neox", {"num_key_value_heads": 4}),  # part of a head
        ("cohere", {}),  # neighbours
        ("smollm3", {"no_rope_layer_interval": 1}),  # no positions at all
        ("llama", {"options": {"backend": "torch"}}),
        pytest.param(
            "llama",
            {"options": {"backend": "triton", "speculate": "off"}, "device": tiny.TRITON_DEVICE},
            marks=[pytest.mark.triton, pytest.mark.slow],
        ),
    ],
)
def test_where_kv_depends_on_no_other_token_moved_keys_are_those_of_a_cold_run(kind, settings):
    settings = dict(settings)
    options = settings.pop("options", {}) | {"recompute": 0.1}
    model, cold = chunked(kind, options, num_hidden_layers=1, **settings)
    text = [5, *prompt(0)] if "device" in settings else prompt(2, 0, 1)
    assert error(model, cold, text) < 1e-4
    assert tiny.reuse_of(model).approximate_tokens >= len(text) - len(SYSTEM + QUESTION) - 2


@pytest.mark.parametrize("kv", tiny.KV_FORMATS)
def test_the_more_is_recomputed_the_closer_it_is_and_all_is_the_cold_run(kv):
    errors = []
    for share in (0, 0.3, 0.999, 1):
        model, cold = chunked(options={"recompute": share, "kv": kv}, **DEEP)
        errors.append(error(model, cold, prompt(2, 0, 1)))
        reuse = tiny.reuse_of(model)
        assert reuse.approximate_tokens == (457 if share < 1 else 0)
        assert 0 <= reuse.recomputed_tokens - round(share * reuse.approximate_tokens) <= (7 if kv else 0)
    assert errors[0] > errors[1] > errors[2] == errors[3] == 0


@pytest.mark.parametrize("kv", [None, "int8"])
def test_an_edit_near_the_top_costs_little(kv):
    model, cold = chunked(options={"kv": kv, "recompute": 0.5}, **DEEP)
    text = tiny.text(1500, seed=9)
    tiny.answer(model, text)
    assert error(model, cold, [*text[:70], 5, 6, 7, *text[71:]]) < 0.05
    assert (tiny.reuse_of(model).tokens, tiny.reuse_of(model).approximate_tokens) == (
        (1498, 1428) if kv is None else (1492, 1428)
    )


def test_approximate_kv_is_never_served_as_exact_or_written_to_the_disk(tmp_path):
    model, cold = chunked(options={"cache_dir": tmp_path}, **DEEP)
    text = [*tiny.text(100, seed=5), *prompt(2, 0)]
    reply = tiny.answer(model, text, 80)[0]
    tiny.answer(model, reply)
    reuse = tiny.reuse_of(model)
    assert reuse.tokens > 0.9 * len(reply) and reuse.tokens - reuse.approximate_tokens <= 111

    kvpass.cache(model).flush()
    later = kvpass.optimize(copy.deepcopy(cold), cache_dir=tmp_path)
    assert error(later, cold, reply) == 0 and tiny.reuse_of(later).tokens == 64
    # Warming is always exact.
    kvpass.cache(model).warm(reply)
    assert error(model, cold, reply) == 0 and not tiny.reuse_of(model).approximate_tokens


def test_the_tokens_that_are_read_most_are_chosen_after_those_at_a_seam():
    runs, interest = [range(10, 60), range(70, 120)], np.zeros(130)
    interest[[5, 40, 65, 100, 101]] = 9, 3, 9, 2, 1
    assert sorted(repair.choose(runs, 0.04, None)) == [10, 11, 70, 71]
    assert sorted(repair.choose(runs, 0.18, lambda: interest)) == [*range(10, 18), 40, *range(70, 78), 100]


@pytest.mark.parametrize(("kind", "window"), [("llama", {}), ("mistral", {"sliding_window": 9})])
def test_interest_is_the_square_of_the_models_own_attention(kind, window):
    model, baseline = tiny.pair(kind, **window)
    baseline.set_attn_implementation("eager")
    ids, decoder = tiny.text(40), model.generate.current_engine().decoder
    expected = baseline(torch.tensor([ids]), output_attentions=True).attentions[1][0].square().sum((0, 1))
    with torch.inference_mode():
        _, [queries] = decoder.watch(Step(ids, list(range(40)), [40], [[0]], []), range(1, 2))
        actual = repair.interest_of(
            queries, decoder.kv.read(1, [BlockTable([0], [0])], 40)[0], torch.ones(40)
        )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


def test_warmed_documents_are_found_but_for_their_sink_and_new_ones_are_learnt():
    model = kvpass.optimize(tiny.model(**DEEP), reuse="chunks")
    kvpass.cache(model).warm(DOCUMENTS[:2])
    tiny.answer(model, prompt(1, 2, 0))
    assert tiny.reuse_of(model).approximate_tokens == 150 - 4 + 97 - 4
    tiny.answer(model, prompt(2)[1:])
    assert tiny.reuse_of(model).approximate_tokens == 210
    last = kvpass.report(model).to_dict()["last"]
    assert json.loads(json.dumps(last))["approximate_tokens"] == last["reused_tokens"] == 210
    assert "210 approximately" in str(kvpass.report(model))
    assert kvpass.cache(model).stats().approximate_tokens == 449


def test_nothing_is_borrowed_from_another_salt_or_a_cleared_cache():
    model, cold = chunked(**DEEP)
    tiny.answer(model, prompt(2, 0, 1), cache_salt="other")
    assert kvpass.report(model).last.reused_tokens == 0
    kvpass.cache(model).clear()
    assert error(model, cold, prompt(1, 0)) == 0


@pytest.mark.parametrize("kv", [None, "int8"])
@pytest.mark.parametrize("blocks", [9, 13, 20])
def test_in_little_memory_sources_give_way_and_no_block_is_lost(kv, blocks):
    size = tiny.BLOCK_BYTES // 2 * blocks // (2 if kv else 1)
    model, cold = chunked(options={"cache_memory": size, "kv": kv}, num_hidden_layers=1)
    for order in [(2, 0, 1), (1,), (0, 2), (2, 0, 1), (1, 2, 0), (0, 1, 2)]:
        # Sealed blocks that are moved are rounded a second time.
        assert error(model, cold, prompt(*order)) < (0.05 if kv else 1e-4)
    cache = model.generate.current_engine().lookup.cache
    assert cache.budget.held_bytes == 0
    assert cache.budget.used_bytes == sum(cache.storage.block_bytes[0][entry.sealed] for entry in cache.index)


def test_a_batch_and_beams_borrow_as_single_prompts_do():
    (together, _), (alone, _) = chunked(**DEEP), chunked(**DEEP)
    texts = [prompt(2, 0), prompt(1, 2)[2:]]
    assert torch.equal(
        tiny.logits(together, tiny.batch(texts), max_new_tokens=3),
        torch.stack([tiny.answer(alone, text)[1] for text in texts]),
    )
    beams = tiny.detailed(together, tiny.batch([prompt(1, 0)]), num_beams=3, max_new_tokens=1)
    assert torch.equal(beams.logits[0][0], tiny.answer(alone, prompt(1, 0), 1)[1][0])


def test_rows_with_one_prompt_share_one_repair():
    model, _ = chunked(**DEEP)
    before = kvpass.cache(model).stats().blocks
    logits = tiny.logits(model, tiny.batch([prompt(2, 0, 1)] * 6), max_new_tokens=1)
    assert kvpass.cache(model).stats().blocks - before == 8 and (logits == logits[0]).all()
    assert kvpass.report(model).last.approximate_tokens == 6 * 457


def test_a_batch_whose_borrowed_copies_do_not_fit_together_takes_turns():
    (tight, _), (ample, _) = (
        chunked(options={"cache_memory": n * tiny.BLOCK_BYTES}, num_hidden_layers=1) for n in (9, 99)
    )
    inputs = tiny.batch([[*prompt(2, 0, 1), last] for last in range(3, 9)])
    torch.testing.assert_close(tiny.logits(tight, inputs), tiny.logits(ample, inputs), rtol=0, atol=1e-3)
    assert kvpass.report(tight).last.approximate_tokens


def test_a_pinned_document_is_still_found_once_later_texts_with_it_are_evicted():
    model = kvpass.optimize(tiny.model(), reuse="chunks", cache_memory=16 * tiny.BLOCK_BYTES)
    kvpass.cache(model).warm(DOCUMENTS[:2], pin=True)
    for seed in range(6):
        tiny.answer(model, tiny.text(9, seed + 20) + DOCUMENTS[1])
    for seed in range(4):
        tiny.answer(model, tiny.text(600, seed + 30))
    tiny.answer(model, prompt(1, 0))
    assert tiny.reuse_of(model).approximate_tokens == 150 - 4 + 97 - 4


@pytest.mark.parametrize("spare", [0, 3])
def test_the_guess_at_the_reply_ends_with_the_position_table(spare):
    text = prompt(2, 0, 1)
    model, cold = chunked("gptj", num_hidden_layers=1, rotary_dim=8, max_position_embeddings=len(text) + 3)
    assert error(model, cold, [5] * (3 - spare) + text) < 1e-4 and tiny.reuse_of(model).approximate_tokens


def test_an_interrupted_repair_leaves_nothing_that_is_found(monkeypatch):
    (model, _), (undisturbed, _) = chunked(**DEEP), chunked(**DEEP)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("kvpass.runtime.decoder.Decoder.watch", lambda *_, **__: _interrupt())
        tiny.answer(model, prompt(2, 0, 1))
    assert error(model, undisturbed, prompt(2, 0, 1)) == 0


def _interrupt():
    raise KeyboardInterrupt


def test_streamed_weights_give_the_same_bits():
    budget = tiny.least_budget(kvpass.optimize, tiny.model(**DEEP))
    (streamed, _), (resident, _) = (
        chunked(options={"weight_memory": size, "recompute": 0.3}, **DEEP) for size in (budget, None)
    )
    assert error(streamed, resident, prompt(2, 0, 1)) == 0


@pytest.mark.parametrize("kind", ["gpt2", "opt"])
def test_a_model_with_learned_positions_keeps_to_prefixes_and_says_so(kind):
    with pytest.warns(kvpass.FallbackWarning, match="positions.*keeps to prefixes"):
        model, baseline = tiny.pair(kind, options={"reuse": "chunks"})
    for order in [(0, 1), (1, 0)]:
        tiny.assert_parity(model, baseline, tiny.batch([prompt(*order)]))
    assert tiny.reuse_of(model).tokens == len(SYSTEM)


@pytest.mark.parametrize("share", [-0.1, 1.5, math.nan, "0.1", True])
def test_a_recompute_that_is_no_share_is_refused(share):
    with pytest.raises(kvpass.KVPassError, match="not a share"):
        kvpass.Options(reuse="chunks", recompute=share)


def test_recompute_needs_chunks():
    with pytest.raises(kvpass.KVPassError, match='reuse="chunks"'):
        kvpass.Options(recompute=0.1)
