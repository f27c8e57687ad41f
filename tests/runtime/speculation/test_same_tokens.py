"""Whatever is drafted, a call gives and shows exactly what plain decoding does."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.generation import BaseStreamer

import kvpass
from kvpass.hf import speculation as speculation_setup
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.speculation.drafter import Candidate, Drafter, Source

import tiny

pytestmark = pytest.mark.usefixtures("cheap_nodes")
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 20}
# Long enough to enter a third block, which is when the second is read sealed.
ALONE, BATCH, NEW = tiny.prompts(50), tiny.prompts(61, 7, 40), 90


class Oracle(Drafter):
    """Mostly knows what comes, but hides it among wrong guesses, so that the right path winds."""

    def __init__(self, texts):
        self.texts, self.random = texts, random.Random(0)

    def candidates(self, requests, paths):
        return [
            self._candidates([*request.tokens, *path]) for request, path in zip(requests, paths, strict=True)
        ]

    def _candidates(self, text):
        known = [
            t[len(text)] for t in self.texts if t[:-1][: len(text)] == text and self.random.random() < 0.9
        ]
        guesses = [*known, self.random.randrange(tiny.VOCABULARY), tiny.VOCABULARY]
        return [
            Candidate(token, Source(str(self.random.random()), 9.0), self.random.random())
            for token in guesses
        ]


@pytest.fixture
def foretold(monkeypatch):
    """The texts that the only drafter knows."""
    texts = []
    monkeypatch.setattr(speculation_setup, "default_drafters", lambda: [Oracle(texts)])
    return texts


def twins(kind="llama", dtype=torch.float32, options=None, speculate="auto", **overrides):
    options = {"strict": True} | (options or {})
    ours, plain = tiny.pair(kind, dtype, options | {"speculate": speculate}, **overrides)
    return ours, kvpass.optimize(plain, **options, speculate="off")


def forget_kv(model):
    with (engine := model.generate.current_engine()).exclusive():
        engine.scheduler.reset(keep=False)


def seeded(model, inputs, **settings):
    torch.manual_seed(5)
    return tiny.detailed(model, inputs, **{"max_new_tokens": NEW} | settings), torch.get_rng_state()


def foretell(texts, inputs, sequences):
    padding = (inputs["attention_mask"] == 0).sum(1).tolist()
    texts += [row[pads:] for row, pads in zip(sequences.tolist(), padding, strict=True)]


def assert_same(ours, plain, inputs, texts=None, **settings):
    """Returns the tokens a step."""
    wanted, wanted_state = seeded(plain, inputs, **settings)
    foretell([] if texts is None else texts, inputs, wanted.sequences)
    got, state = seeded(ours, inputs, **settings)
    assert torch.equal(got.sequences, wanted.sequences) and torch.equal(state, wanted_state)
    tolerance = 1e-3 if kvpass.report(ours).backend == "torch" else 0
    torch.testing.assert_close(got.logits, wanted.logits, rtol=0, atol=tolerance)
    for mine, theirs in zip(tiny.cache_of(got).layers, tiny.cache_of(wanted).layers, strict=True):
        torch.testing.assert_close(
            (mine.keys, mine.values), (theirs.keys, theirs.values), rtol=0, atol=tolerance
        )
    assert kvpass.report(plain).last.tokens_per_step == 1
    return kvpass.report(ours).last.tokens_per_step


@pytest.mark.parametrize("backend", tiny.NATIVE_BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kv", tiny.KV_FORMATS)
def test_logits_are_bit_identical_on_any_path_through_a_tree(foretold, backend, dtype, kv):
    # With heads of 32, bf16 attention multiplies in pairs where the CPU can.
    models = twins(dtype=dtype, options={"backend": backend, "kv": kv}, head_dim=32)
    for inputs in (ALONE, BATCH):
        for settings in ({}, SAMPLED):
            foretold.clear()
            assert assert_same(*models, inputs, foretold, **settings) > 1.3


def test_the_torch_backend_verifies_trees_too(foretold):
    assert assert_same(*twins(options={"backend": "torch"}), BATCH, foretold) > 1.3


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("mistral", {"sliding_window": 3}),
        ("gemma2", {"sliding_window": 20}),
        ("gpt2", {"max_position_embeddings": 50 + NEW - 1}),
        ("qwen3", tiny.ODD),
    ],
)
def test_windows_biases_and_position_tables_go_by_position(foretold, kind, overrides):
    torch.set_num_threads(2)
    assert assert_same(*twins(kind, **overrides), ALONE, foretold) > 1.3


@pytest.mark.parametrize("kv", tiny.KV_FORMATS)
@pytest.mark.parametrize("drafter", ["auto", "a good model", "a bad model"])
def test_every_drafter_gives_the_same_tokens(drafter, kv):
    speculate = "auto" if drafter == "auto" else tiny.model(seed=int(drafter == "a bad model"))
    models = twins(options={"kv": kv}, speculate=speculate)
    for inputs in (ALONE, BATCH):
        assert_same(*models, inputs, **SAMPLED)
        first, again = (assert_same(*models, inputs) for _ in range(2))
        assert again > 2 and (first > 2 or drafter != "a good model")


@pytest.mark.parametrize("kv", tiny.KV_FORMATS)
def test_rejected_tokens_leave_no_trace_in_the_cache(foretold, kv):
    ours, plain = twins(options={"kv": kv})
    for new in range(70, 82):
        for model in (ours, plain):
            kvpass.cache(model).clear()
        assert_same(ours, plain, ALONE, foretold, max_new_tokens=new)
        mine, theirs = (kvpass.cache(model).stats() for model in (ours, plain))
        assert (mine.blocks, mine.tokens, mine.memory_bytes) == (
            theirs.blocks,
            theirs.tokens,
            theirs.memory_bytes,
        )
        longer = [*foretold[-1], 5]
        assert torch.equal(tiny.answer(ours, longer)[1], tiny.answer(plain, longer)[1])
        assert tiny.reuse_of(ours) == tiny.reuse_of(plain)


class Spy(BaseStreamer):
    """A streamer, a logits processor and a stopping criterion, which note all that they are shown."""

    def __init__(self, stop_at):
        self.calls, self.stop_at = [], stop_at

    def put(self, value):
        self.calls.append(("put", value.tolist()))

    def end(self):
        self.calls.append("end")

    def process(self, ids, scores):
        self.calls.append(("process", ids.tolist(), scores.tolist()))
        scores[:, len(self.calls) % tiny.VOCABULARY] += 3  # in place, and by a state of its own
        return scores

    def stop(self, ids, scores):
        self.calls.append(("stop", ids.tolist()))
        return ids.shape[1] + torch.arange(len(ids)) >= self.stop_at


@pytest.mark.parametrize("inputs", [ALONE, BATCH], ids=["alone", "batch"])
def test_callbacks_see_the_same_calls_and_stop_inside_a_draft(foretold, inputs):
    ours, plain = twins()
    for stop_at in range(75, 85):
        spies = Spy(stop_at), Spy(stop_at)
        for model, spy in zip((plain, ours), spies, strict=True):
            callbacks = {"logits_processor": [spy.process], "stopping_criteria": [spy.stop], "streamer": spy}
            output = model.generate(
                **inputs, **callbacks, max_new_tokens=40, repetition_penalty=1.3, eos_token_id=2
            )
            foretell(foretold, inputs, output)
        assert spies[0].calls == spies[1].calls
    assert kvpass.report(ours).last.tokens_per_step > 1.3


@pytest.mark.parametrize("settings", [{}, SAMPLED, {"repetition_penalty": 1.3, "eos_token_id": 17}], ids=str)
def test_each_row_of_a_batch_keeps_what_it_guessed_right(foretold, settings):
    (ours, plain), results = twins(), []

    class Silent(BaseStreamer):
        put = end = lambda *_: None

    for model, streamer in ((plain, None), (ours, None), (twins()[0], Silent())):
        torch.manual_seed(5)
        texts = model.generate(**BATCH, max_new_tokens=NEW, streamer=streamer, **settings)
        results.append((texts.tolist(), torch.get_rng_state().tolist(), kvpass.report(model).last.steps))
        foretell([] if foretold else foretold, BATCH, texts)
    wanted, apart, in_lockstep = results
    assert wanted[:2] == apart[:2] == in_lockstep[:2]
    assert apart[2] < in_lockstep[2] < wanted[2]


def test_an_end_id_inside_a_draft_ends_the_text_there(foretold):
    ours, plain = twins()
    assert_same(ours, plain, ALONE, foretold)
    for end in foretold[0][55:70]:
        got, wanted = (
            model.generate(**ALONE, max_new_tokens=NEW, eos_token_id=end) for model in (ours, plain)
        )
        assert torch.equal(got, wanted) and got[0, -1] == end


@pytest.mark.parametrize("kv", tiny.KV_FORMATS)
def test_a_draft_needs_no_memory_that_the_text_does_not(foretold, kv):
    blocks = 2 if kv is None else 2.4
    models = twins(options={"kv": kv, "cache_memory": int(blocks * tiny.BLOCK_BYTES)})
    assert assert_same(*models, ALONE, foretold, max_new_tokens=79 if kv is None else NEW) > 1.3


@pytest.mark.parametrize(("kv", "blocks", "end"), [(None, 2, 62), ("int8", 3.5, 140), ("int4", 3.5, 140)])
def test_a_draft_evicts_nothing(kv, blocks, end):
    optimized, _ = twins(options={"kv": kv, "cache_memory": int(blocks * tiny.BLOCK_BYTES)})
    optimized.generate(**ALONE, max_new_tokens=78 if kv is None else 100)
    forget_kv(optimized)  # the drafters still know the reply
    kvpass.cache(optimized).warm(tiny.text(30, seed=9))
    evicted = kvpass.cache(optimized).stats().evicted_blocks
    stop = [lambda ids, scores: torch.tensor([ids.shape[1] >= end])]
    optimized.generate(**ALONE, max_new_tokens=100, stopping_criteria=stop)
    assert kvpass.report(optimized).last.tokens_per_step > 2
    assert kvpass.cache(optimized).stats().evicted_blocks == evicted


def test_a_draft_gives_up_its_blocks_to_another_call():
    ours, plain = twins(options={"cache_memory": 2 * tiny.BLOCK_BYTES})
    assert_same(ours, plain, ALONE, max_new_tokens=40)
    forget_kv(ours)

    def call_in_between(ids, scores):
        if ids.shape[1] == 62:
            ours.generate(**tiny.prompts(5, seed=3), max_new_tokens=2)
        return scores

    assert_same(ours, plain, ALONE, max_new_tokens=40, logits_processor=[call_in_between])


@pytest.mark.parametrize("pad", [-100, 2**40])
def test_a_pad_outside_the_vocabulary_is_never_drafted(pad):
    ours, plain = twins(speculate=tiny.model())
    stop = [lambda ids, scores: ids.shape[1] >= 70 + 9 * torch.arange(len(ids))]
    settings = {"max_new_tokens": 40, "stopping_criteria": stop, "eos_token_id": 2, "pad_token_id": pad}
    for _ in range(2):
        assert torch.equal(ours.generate(**BATCH, **settings), plain.generate(**BATCH, **settings))
        with pytest.raises(kvpass.KVPassError, match="outside the model's vocabulary"):
            tiny.detailed(ours, BATCH, **settings)  # which computes finished rows on their pads


def test_a_draft_token_that_overflows_spoils_nothing(monkeypatch):
    class Poison(Drafter):
        def candidates(self, requests, paths):
            return [[Candidate(2, Source("poison", 50.0))] for _ in requests]

    monkeypatch.setattr(speculation_setup, "default_drafters", lambda: [Poison()])
    ours, plain = twins()
    for model in (ours, plain):
        model.get_input_embeddings().weight.data[2] = torch.inf
        kvpass.optimize(model, speculate="auto" if model is ours else "off")
    assert_same(ours, plain, ALONE, suppress_tokens=[2])


def test_the_next_call_works_after_an_interrupt_in_any_step(foretold, monkeypatch):
    ours, plain = twins(speculate=tiny.model())
    original = Decoder.__call__
    for steps in range(1, 25, 2):

        def interrupted(decoder, step, left=iter(range(steps))):  # noqa: B008
            logits = original(decoder, step)
            if next(left, None) is None:
                raise KeyboardInterrupt
            return logits

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Decoder, "__call__", interrupted)
            seeded(ours, ALONE)
        assert_same(ours, plain, ALONE, foretold, max_new_tokens=30)
    with ours.generate.current_engine().exclusive() as cache:
        assert not cache.sequences and cache.budget.held_bytes == 0


def test_clearing_the_cache_in_the_middle_of_a_draft_changes_nothing(foretold):
    ours, plain = twins(speculate=tiny.model())

    def clear(ids, scores):
        if ids.shape[1] % 7 == 0:
            kvpass.cache(ours).clear()
        return scores

    assert assert_same(ours, plain, ALONE, foretold, logits_processor=[clear]) > 1.3


@pytest.mark.parametrize("kv", tiny.KV_FORMATS)
def test_threads_draft_at_once(kv):
    ours, plain = twins(options={"kv": kv}, speculate=tiny.model())
    texts = [tiny.text(30 + 9 * index, seed=index % 2) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda text: tiny.answer(ours, text, NEW), texts))
    for text, (_, logits) in zip(texts, answers, strict=True):
        assert torch.equal(logits, tiny.answer(plain, text, NEW)[1])


def test_a_copy_drafts_with_a_copy_of_the_draft_model():
    ours, plain = twins(speculate=tiny.model())
    assert assert_same(copy.deepcopy(ours), plain, ALONE) > 2
