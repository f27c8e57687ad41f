"""`reuse="chunks"`."""

import copy
import itertools
import json
import math

import pytest
import torch

import kvpass
from kvpass.kernels.step import Step
from kvpass.runtime.batching import fair_share
from kvpass.runtime.cache.storage import BlockTable
from kvpass.runtime.chunks import repair
from kvpass.runtime.chunks.sources import Sources
from kvpass.runtime.request import Request

import tiny

DOCUMENTS = [tiny.text(length, seed) for seed, length in enumerate((150, 97, 210), 1)]
SYSTEM, QUESTION = tiny.text(11, seed=7), tiny.text(9, seed=8)
DEEP = {"num_hidden_layers": 4, "initializer_range": 0.1}


def prompt(*order):
    return SYSTEM + [token for index in order for token in DOCUMENTS[index]] + QUESTION


def chunked(kind="llama", options=None, **overrides):
    """A model that has seen the documents, and its twin that never reuses KV."""
    options = {"strict": True, "recompute": 0.3} | (options or {})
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


@pytest.mark.parametrize(("kind", "window"), [("llama", {}), ("mistral", {"sliding_window": 9})])
def test_interest_is_the_square_of_the_models_own_attention(kind, window):
    model, baseline = tiny.pair(kind, **window)
    baseline.set_attn_implementation("eager")
    ids, decoder = tiny.text(40), model.generate.current_engine().decoder
    expected = baseline(torch.tensor([ids]), output_attentions=True).attentions[1][0].square().sum((0, 1))
    with torch.inference_mode():
        _, [queries] = decoder.watch(Step(ids, list(range(40)), [40], [[0]], []), range(1, 2))
        actual = repair.interest_of(queries, decoder.kv.read(1, [BlockTable([0], [0])], 40)[0])
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


def test_warmed_documents_are_found_but_for_their_sink_and_new_ones_are_learnt():
    model = kvpass.optimize(tiny.model(**DEEP), reuse="chunks", recompute=0.3)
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
    model = kvpass.optimize(tiny.model(), reuse="chunks", recompute=0.3, cache_memory=16 * tiny.BLOCK_BYTES)
    kvpass.cache(model).warm(DOCUMENTS[:2], pin=True)
    for seed in range(6):
        tiny.answer(model, tiny.text(9, seed + 20) + DOCUMENTS[1])
    for seed in range(4):
        tiny.answer(model, tiny.text(600, seed + 30))
    tiny.answer(model, prompt(1, 0))
    assert tiny.reuse_of(model).approximate_tokens == 150 - 4 + 97 - 4


@pytest.mark.parametrize("spare", [0, 3])
def test_a_prompt_may_fill_the_position_table(spare):
    text = prompt(2, 0, 1)
    model, cold = chunked("gptj", num_hidden_layers=1, rotary_dim=8, max_position_embeddings=len(text) + 3)
    assert error(model, cold, [5] * (3 - spare) + text) < 1e-4 and tiny.reuse_of(model).approximate_tokens


@pytest.mark.parametrize(
    "place", ["chunks.moving.Mover._copy", "decoder.Decoder._note_queries", "chunks.selection.best"]
)
def test_an_interrupted_repair_leaves_nothing_that_is_found(monkeypatch, place):
    (model, _), (undisturbed, _) = chunked(**DEEP), chunked(**DEEP)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"kvpass.runtime.{place}", lambda *_, **__: _interrupt())
        tiny.answer(model, prompt(2, 0, 1))
    assert error(model, undisturbed, prompt(2, 0, 1)) == 0
    assert model.generate.current_engine().lookup.cache.budget.held_bytes == 0


def _interrupt():
    raise KeyboardInterrupt


def test_by_default_more_is_recomputed_the_further_borrowed_kv_is_off():
    shares = []
    for spread in (0.002, 0.02, 0.3):
        model, cold = chunked(options={"recompute": None}, num_hidden_layers=4, initializer_range=spread)
        off = error(model, cold, prompt(2, 0, 1))
        reuse = tiny.reuse_of(model)
        shares.append(reuse.recomputed_tokens / reuse.approximate_tokens if reuse.approximate_tokens else 1)
    assert shares[0] == pytest.approx(0.1, abs=0.01) and shares[0] < shares[1] < shares[2] == 1
    # Where a repair would cost nearly as much, it is the cold run, and serves as an exact prefix.
    assert off == error(model, cold, prompt(2, 0, 1)) == 0 and tiny.reuse_of(model).stop == "whole"


@pytest.mark.parametrize("kv", [None, "int8"])
def test_the_size_of_steps_changes_no_bit_of_a_repair(kv):
    (whole, _), (cut, _) = (chunked(options={"kv": kv}, **DEEP) for _ in range(2))
    logits = tiny.answer(cut, prompt(2, 0, 1), prefill_chunk_size=7)[1]
    assert torch.equal(logits, tiny.answer(whole, prompt(2, 0, 1))[1])
    assert tiny.reuse_of(cut) == tiny.reuse_of(whole) and tiny.reuse_of(cut).recomputed_tokens


def test_another_request_gets_a_token_in_each_step_of_a_repair():
    (model, cold), (alone, _) = chunked(**DEEP), chunked(**DEEP)
    engine, stream = model.generate.current_engine(), Request(tiny.text(5, seed=30))
    repaired = Request(prompt(2, 0, 1), allows_chunks=True, max_step_tokens=16)
    with engine.serving([stream, repaired]):
        engine.add([stream, repaired])
        while not repaired.is_ready:
            engine.step([stream, repaired])
            assert stream.is_ready
            stream.tokens.append(int(stream.logits.argmax()))
            engine.add([stream])
    assert (steps := len(stream.tokens) - 5) > repaired.reuse.recomputed_tokens / 16
    assert (
        stream.tokens == tiny.answer(cold, stream.tokens[:5], steps, min_new_tokens=0, eos_token_id=None)[0]
    )
    assert torch.equal(repaired.logits, tiny.answer(alone, prompt(2, 0, 1), 1)[1])


@pytest.mark.parametrize("kv", [None, "int8"])
def test_a_request_that_leaves_at_any_step_of_its_repair_leaves_only_exact_kv(kv):
    model, cold = chunked(options={"kv": kv}, **DEEP)
    engine, text = model.generate.current_engine(), tiny.text(70, seed=5) + prompt(2, 0)
    for steps in itertools.count(1):
        with engine.serving([request := Request(text.copy(), allows_chunks=True, max_step_tokens=48)]):
            engine.add([request])
            for _ in range(steps):
                engine.step([request])
            if not request.prefill:
                break
        assert engine.lookup.cache.budget.held_bytes == 0 and not request.reuse.approximate_tokens
    kvpass.cache(model).warm(text)
    assert steps > 3 and error(model, cold, text) == 0


def test_among_streams_a_repair_gets_steps_as_short_as_its_prompts_end_would(monkeypatch):
    model, _ = chunked(**DEEP)
    engine, request = model.generate.current_engine(), Request(prompt(2, 0, 1), allows_chunks=True)
    monkeypatch.setattr(fair_share, "_DEPTH_PER_COST", len(request.tokens))
    with engine.serving([request]), engine.exclusive():
        engine.lookup.attach(request)
        assert request.prefill
        shares = fair_share.FairShare(has_short_steps=True).shares([request], 512)
        assert list(shares) == [(request, fair_share.PROMPT_TOKENS_AMONG_STREAMS // 2)]


def test_text_that_many_documents_share_adds_no_work_to_finding_one(monkeypatch):
    model, shared = kvpass.optimize(tiny.model(), reuse="chunks", recompute=0.3), tiny.text(100, seed=40)
    documents = [[*tiny.text(5, seed=n), *shared, *tiny.text(60, seed=50 + n)] for n in range(8)]
    kvpass.cache(model).warm(documents)
    tried, extended = [], Sources._extended
    monkeypatch.setattr(Sources, "_extended", lambda *a: tried.append(a) or extended(*a))
    tiny.answer(model, [7, *documents[0][4:], 8], new=1)
    assert tiny.reuse_of(model).approximate_tokens == 161 and len(tried) == 1


def test_a_source_that_is_evicted_during_a_repair_is_computed_instead():
    model, cold = chunked(num_hidden_layers=1)
    engine = model.generate.current_engine()
    with engine.serving([request := Request(prompt(2, 0, 1), allows_chunks=True, max_step_tokens=4)]):
        engine.add([request])
        engine.step([request])
        with engine.exclusive() as cache:
            cache.shrink(cache.budget.limit() - cache.budget.held_bytes)
        engine.run([request])
    assert request.reuse.approximate_tokens == 210
    torch.testing.assert_close(request.logits, tiny.answer(cold, prompt(2, 0, 1), 1)[1], rtol=0, atol=1e-3)


@pytest.mark.parametrize("kv", [None, "int8"])
@pytest.mark.parametrize("seen", [DOCUMENTS, [prompt(0, 1, 2)]], ids=["one by one", "in a prompt"])
def test_documents_in_cache_dir_are_found_by_a_new_engine_under_their_salt_alone(tmp_path, kv, seen):
    options = {"reuse": "chunks", "recompute": 0.3, "cache_dir": tmp_path, "kv": kv}
    first = kvpass.optimize(tiny.model(**DEEP), **options)
    kvpass.cache(first).warm(seen, cache_salt="ours")
    kvpass.cache(first).flush()
    later, text = kvpass.optimize(tiny.model(**DEEP), **options), [5, *prompt(2, 0, 1)]
    logits = tiny.answer(later, text, cache_salt="ours")[1]
    reuse = tiny.reuse_of(later)
    assert reuse.disk_tokens >= reuse.approximate_tokens >= 445 and "from disk" in str(reuse)
    assert torch.equal(logits, tiny.answer(first, text, cache_salt="ours")[1])
    for salt in (None, "theirs"):
        tiny.answer(later, text, cache_salt=salt)
        assert tiny.reuse_of(later).tokens == 0


@pytest.mark.parametrize("damaged", [slice(0, 4), slice(44, 48), slice(-40, -36)], ids=str)
def test_a_damaged_file_costs_only_its_document(tmp_path, damaged):
    options = {"reuse": "chunks", "recompute": 0.3, "cache_dir": tmp_path}
    model, cold = tiny.pair(options=options, num_hidden_layers=1)
    kvpass.cache(model).warm(DOCUMENTS[0])
    kvpass.cache(model).flush()
    for path in tmp_path.rglob("*.kv"):
        contents = bytearray(path.read_bytes())
        contents[damaged] = b"\1\2\3\4"
        path.write_bytes(contents)
    kvpass.cache(model).warm(DOCUMENTS[2])
    kvpass.cache(model).flush()
    kvpass.cache(model).clear(disk=False)
    assert error(model, cold, prompt(0, 2)) < 1e-4 and tiny.reuse_of(model).approximate_tokens == 210 - 4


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
