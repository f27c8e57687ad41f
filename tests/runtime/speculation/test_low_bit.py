"""The 4-bit copy that drafts by default."""

import copy
import gc
import math
import threading
import time
import weakref

import hybrids
import pytest
import torch

import kvpass
from kvpass.runtime.speculation import room
from kvpass.runtime.speculation.low_bit import matrices, upkeep
from kvpass.runtime.speculation.low_bit.copy import Copy
from kvpass.runtime.speculation.low_bit.copy_decoder import CopyDecoder
from kvpass.runtime.speculation.low_bit.drafter import LowBitDrafter
from kvpass.runtime.speculation.speculator import Speculator
from kvpass.runtime.speculation.step_costs import StepCosts

import tiny

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
WIDE |= {"vocab_size": 1024, "dtype": torch.bfloat16}
pytestmark = pytest.mark.usefixtures("cheap_copy")


@pytest.fixture
def cheap_copy(cheap_nodes, monkeypatch, tmp_path):
    """Any model gets one at once, and its steps seem to take no time."""
    monkeypatch.setenv("KVPASS_HOME", str(tmp_path / "home"))
    seconds_for, outcome = LowBitDrafter.seconds_for, Speculator._outcome
    for name, value in {"LEAST_BYTES": 0, "STEPS_BEFORE_LOADING": 0, "STEPS_BEFORE_ROUNDING": 0}.items():
        monkeypatch.setattr(upkeep, name, value)
    monkeypatch.setattr(upkeep.Upkeep, "_would_pay", lambda *_: True)
    monkeypatch.setattr(Speculator, "_outcome", lambda *a: (last := outcome(*a)) and last._replace(cost=1.0))
    monkeypatch.setattr(matrices, "_LEAST_OUTPUTS", 64)
    monkeypatch.setattr(
        LowBitDrafter, "seconds_for", lambda *a: (s := seconds_for(*a)) and (s if s == math.inf else 1.0)
    )


def pair(made, **options):
    return kvpass.optimize(copy.deepcopy(made), strict=True, **options), kvpass.optimize(
        made, strict=True, **options | {"speculate": "off"}
    )


def with_its_copy(model):
    tiny.answer(model, tiny.text(5, seed=99), new=20)
    for thread in threading.enumerate():
        if thread.name == "kvpass-draft-copy":
            thread.join()
    return model


def tokens_per_step(model, plain, prompt, new=90, seed=0, **settings):
    """The text, its logits and the generator's state must be those without drafts."""
    results = []
    for made in (plain, model):
        torch.manual_seed(seed)
        results.append((*tiny.answer(made, prompt, new=new, **settings), torch.get_rng_state()))
    assert results[0][0] == results[1][0] and all(map(torch.equal, results[0][1:], results[1][1:]))
    return kvpass.report(model).last.tokens_per_step


NO_LOOPS = {"do_sample": True, "top_k": 0, "temperature": 0.5}


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: tiny.model(**WIDE), {}),
        (lambda: tiny.model(**WIDE), {"kv": "int4"}),
        (lambda: tiny.model("gemma2", sliding_window=20, **WIDE | {"dtype": torch.float32}), {}),
        (lambda: hybrids.model("lfm2", **WIDE), {}),
    ],
    ids=["plain", "sealed", "window", "hybrid"],
)
def test_it_saves_most_steps_of_a_sampled_text_and_changes_no_bit(make, options):
    model, plain = pair(make(), **options)
    assert tokens_per_step(with_its_copy(model), plain, tiny.text(100), **NO_LOOPS) > 3
    assert 0 < kvpass.report(model).draft_bytes <= 0.35 * kvpass.report(model).weight_bytes
    # The KV that it wrote in the text's blocks has all been overwritten.
    text, _ = tiny.answer(model, tiny.text(100), new=70)
    assert torch.equal(tiny.answer(model, text)[1], tiny.answer(plain, text, cache_salt="cold")[1])


def test_it_guesses_a_greedy_text_that_the_other_drafters_cannot():
    model, plain = pair(tiny.model(**WIDE))
    without = kvpass.optimize(copy.deepcopy(plain), speculate="ngram")
    prompt = tiny.text(30, seed=5)  # whose reply does not loop
    ours, theirs = (tokens_per_step(with_its_copy(m), plain, prompt, new=30) for m in (model, without))
    assert ours > 1.5 * theirs and not kvpass.report(without).draft_bytes


@pytest.mark.parametrize("make", [tiny.model, lambda **sizes: hybrids.model("lfm2", **sizes)])
def test_rows_of_a_batch_and_a_full_cache_keep_their_tokens(make):
    model, plain = pair(make(**WIDE), cache_memory="800KiB")
    with_its_copy(model)
    assert torch.equal(*(tiny.logits(m, tiny.prompts(60, 9, 63), max_new_tokens=50) for m in (model, plain)))


def test_steps_are_timed_without_the_copys_runs_while_rows_come_and_go(monkeypatch):
    model, plain = pair(tiny.model(**WIDE))
    timings, record, run = [], StepCosts.record, LowBitDrafter.run
    monkeypatch.setattr(StepCosts, "record", lambda *a: timings.append(a[2]) or record(*a))
    with_its_copy(model)
    monkeypatch.setattr(LowBitDrafter, "run", lambda *a: time.sleep(0.005) or run(*a))
    texts = (m.generate(**tiny.prompts(9, 9, 9, 9), max_new_tokens=20) for m in (model, plain))
    assert torch.equal(*texts) and min(timings) > 0


def test_a_copy_that_once_seemed_slow_is_tried_again(monkeypatch):
    model, plain = pair(tiny.model(**WIDE))
    upkept, decoder = (
        with_its_copy(model).generate.speculation.upkeep,
        model.generate.current_engine().decoder,
    )
    costs = upkept._copy.decoder_for(decoder).costs[1]
    monkeypatch.setattr(StepCosts, "record", lambda *_: None)
    before = costs.seconds(1)
    tokens_per_step(model, plain, tiny.text(9), **NO_LOOPS)
    assert costs.seconds(1) < 0.95 * before


def test_its_head_ends_early_only_for_a_text_of_common_tokens(monkeypatch):
    monkeypatch.setattr("kvpass.runtime.speculation.low_bit.copy_decoder._SHORTEST_HEAD", 256)
    model, plain = pair(tiny.model(**WIDE | {"vocab_size": 4096}))
    sizes, call = [], CopyDecoder.__call__
    with_its_copy(model)
    monkeypatch.setattr(CopyDecoder, "__call__", lambda *a: sizes.append(a[2]) or call(*a))
    for prompt, size in ((tiny.text(250), 512), ([4000 - token for token in tiny.text(250)], 4096)):
        sizes.clear()
        tokens_per_step(model, plain, prompt, new=6, **NO_LOOPS)
        assert sizes[0] == size


def test_after_a_change_no_token_is_wrong_and_a_useless_copy_is_made_again(monkeypatch):
    monkeypatch.setattr(upkeep, "STEPS_OF_A_REVIEW", 8)
    model, plain = pair(tiny.model(**WIDE))
    old = weakref.ref(with_its_copy(model).generate.speculation.upkeep._copy)
    for made in (model, plain):
        made.load_state_dict(tiny.model(seed=1, **WIDE).state_dict())
    monkeypatch.setattr(upkeep.Upkeep, "_speed_before", 2.0)
    tokens_per_step(model, plain, tiny.text(9), new=30, **NO_LOOPS)
    assert tokens_per_step(with_its_copy(model), plain, tiny.text(9, 1), **NO_LOOPS) > 3
    assert old() is None


def test_a_copy_that_does_not_pay_gives_its_memory_back_and_is_not_made_again_soon(monkeypatch):
    monkeypatch.setattr(upkeep, "STEPS_OF_A_REVIEW", 16)
    model, plain = pair(tiny.model(**WIDE))
    memory = weakref.ref(with_its_copy(model).generate.speculation.upkeep._copy.memory)
    monkeypatch.setattr(LowBitDrafter, "seconds_for", lambda *_: math.inf)
    tokens_per_step(model, plain, tiny.text(9), **NO_LOOPS)
    gc.collect()
    assert not kvpass.report(model).draft_bytes and memory() is None


@pytest.mark.parametrize("obstacle", ["weight_memory", "free memory", "int8", "not finite"])
def test_none_is_made_past_a_limit(monkeypatch, obstacle):
    made = tiny.model(**WIDE)
    options = {
        "weight_memory": {"weight_memory": int(1.2 * sum(p.nbytes for p in made.parameters()))},
        "int8": {"weights": "int8"},
    }
    if obstacle == "free memory":
        monkeypatch.setattr(room, "free_memory", lambda device: 1 << 20)
    model = kvpass.optimize(made, **options.get(obstacle, {}))
    if obstacle == "not finite":
        made.lm_head.weight.data[5, 5] = -math.inf
    assert not kvpass.report(with_its_copy(model)).draft_bytes


def test_the_first_token_waits_for_none_and_an_interrupted_one_is_begun_again(monkeypatch):
    model, plain = pair(tiny.model(**WIDE))
    with monkeypatch.context() as patch:
        patch.setattr(matrices, "rounding_steps", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        tiny.answer(model, tiny.text(9), new=1)
        with pytest.raises(KeyboardInterrupt):
            with_its_copy(model)
    assert tokens_per_step(with_its_copy(model), plain, tiny.text(9), **NO_LOOPS) > 3


def test_a_later_process_finds_it_unless_the_weights_were_made_or_changed_here(monkeypatch, tmp_path):
    def files():
        return list((tmp_path / "home" / "weights").glob("*"))

    folder = tiny.saved(made := tiny.model(**WIDE), tmp_path / "model")
    changed, _ = kvpass.load(folder)
    changed.lm_head.weight.data *= 2
    assert all(kvpass.report(with_its_copy(m)).draft_bytes for m in (kvpass.optimize(made), changed))
    assert not files()

    with_its_copy(kvpass.load(folder)[0])
    [file] = files()
    with monkeypatch.context() as patch:
        patch.setattr(Copy, "round", None)
        model, plain = with_its_copy(kvpass.load(folder)[0]), kvpass.load(folder, speculate="off")[0]
        assert tokens_per_step(model, plain, tiny.text(9), **NO_LOOPS) > 3
    file.write_bytes(file.read_bytes()[::-1])
    model = with_its_copy(with_its_copy(kvpass.load(folder)[0]))
    assert tokens_per_step(model, plain, tiny.text(9), **NO_LOOPS) > 3
