import random

import pytest
import torch
from attention_kinds import LATENT

import kvpass
from kvpass.runtime.batching.batcher import Job
from kvpass.runtime.batching.fair_share import PROMPT_TOKENS_AMONG_STREAMS
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.scoring import score

import tiny


class Greedy(Job):
    def __init__(self, prompt, max_tokens, **more):
        super().__init__(prompt, max_tokens, **more)
        self.logits, self.scores, self.endings = [], {}, []

    def score(self, start, logits):
        self.scores |= dict(enumerate(logits.clone(), start))

    def choose(self, logits):
        self.logits.append(logits.clone())
        return int(logits.argmax()) if len(self.logits) < self.max_tokens else None

    def end(self, error):
        self.endings.append(error)


def run(batcher, *jobs):
    batcher.waiting.extend(jobs)
    while any(batcher.load):
        batcher.advance()


LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 100,
    "short_factor": [1.0] * 8,
    "long_factor": [3.0] * 8,
}


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {}),
        ({"kv": "int4"}, {}),
        ({"reuse": "off"}, {}),
        ({"speculate": "self"}, {}),
        ({}, {"rope_parameters": LONGROPE}),
        ({}, {"kind": "phi3", "rope_parameters": LONGROPE, "original_max_position_embeddings": 100}),
    ],
    ids=["plain", "int4", "no reuse", "draft model", "longrope", "longrope that starts over"],
)
def test_jobs_that_come_pause_and_go_get_the_bits_of_generate_and_leave_no_block(options, settings):
    model, twin = tiny.pair(
        options=options | {"cache_memory": 6 * tiny.BLOCK_BYTES, "strict": True}, **settings
    )
    kvpass.optimize(twin, kv=options.get("kv"), speculate="off", reuse="off")
    batcher, chance = model.generate.batcher(6), random.Random(0)
    jobs = [
        Greedy(
            tiny.text(200, seed % 3)[: chance.randint(1, 130)], chance.randint(1, 80), scores_prompt=seed == 5
        )
        for seed in range(14)
    ]
    for number, job in enumerate(jobs):
        batcher.waiting.append(job)
        for _ in range(chance.randrange(6)):
            batcher.advance()
        jobs[number // 2].is_cancelled |= number in (4, 12)
    run(batcher)
    assert batcher.pauses
    assert batcher.budget.held_bytes == 0
    for job in jobs:
        assert job.endings == [None]
        if not job.is_cancelled:
            ids = tiny.batch([job.prompt])
            assert torch.equal(
                torch.stack(job.logits), tiny.logits(twin, ids, max_new_tokens=job.max_tokens)[0]
            )
    assert torch.equal(
        torch.stack(list(jobs[5].scores.values())), score(twin.generate.current_engine(), jobs[5].prompt)[:-1]
    )


@pytest.mark.parametrize("kv", [None, "int4"])
def test_the_longest_text_just_fits(kv):
    model = kvpass.optimize(tiny.model(), kv=kv, cache_memory=3 * tiny.BLOCK_BYTES)
    batcher = model.generate.batcher(2)
    fitting, beyond = (
        Greedy(tiny.text(length), 1) for length in (batcher.longest_text, batcher.longest_text + 1)
    )
    growing = Greedy(tiny.text(9, 1), batcher.longest_text - 8)
    scored = Greedy(fitting.prompt, 1, scores_prompt=True)
    run(batcher, fitting, beyond, growing, scored)
    assert scored.endings == fitting.endings == growing.endings == [None]
    assert "Raise cache_memory" in str(*beyond.endings)


def test_a_stream_gets_a_token_in_every_step_of_anothers_long_prompt():
    batcher = kvpass.optimize(tiny.model(), speculate="off").generate.batcher(2)
    batcher.waiting.append(stream := Greedy([5], 99))
    batcher.advance()
    batcher.waiting.append(long := Greedy(tiny.text(6 * PROMPT_TOKENS_AMONG_STREAMS), 1))
    while not long.endings:
        batcher.advance()
    assert len(stream.logits) == 1 + 6


@pytest.mark.parametrize("lengths", [(1500, 5), (1500, 100), (5, 150)])
@pytest.mark.parametrize("settings", [{}, {"rope_parameters": LONGROPE}], ids=["plain", "longrope"])
def test_neither_a_long_prompt_nor_a_stream_keeps_a_newcomer_waiting(settings, lengths):
    batcher = kvpass.optimize(tiny.model(**settings), speculate="off").generate.batcher(2)
    batcher.waiting.append(Greedy(tiny.text(lengths[0]), 50))
    batcher.advance()
    batcher.waiting.append(newcomer := Greedy(tiny.text(lengths[1], 1), 1))
    for _ in range(3):
        batcher.advance()
    assert newcomer.endings == [None]


@pytest.mark.usefixtures("cheap_nodes")
def test_a_row_whose_draft_is_right_does_not_wait_for_the_others():
    batcher = kvpass.optimize(tiny.model()).generate.batcher(2)
    run(batcher, Greedy(tiny.text(9), 60))
    batcher.waiting.extend([known := Greedy(tiny.text(9), 60), new := Greedy(tiny.text(9, 1), 60)])
    while not known.endings:
        batcher.advance()
    assert len(new.logits) < 30


def test_a_failure_ends_only_the_jobs_that_it_concerns(monkeypatch):
    batcher = kvpass.optimize(tiny.model()).generate.batcher(2)
    broken, sound, unlucky, later = (Greedy(tiny.text(9, seed), 5) for seed in range(4))
    broken.choose = lambda logits: 1 / 0
    run(batcher, broken, sound)
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "__call__", lambda *_: bytearray(1 << 60))
        run(batcher, unlucky)
    run(batcher, later)
    assert isinstance(broken.endings[0], ZeroDivisionError)
    assert "ran out of memory" in str(*unlucky.endings)
    assert (sound.endings, later.endings, batcher.budget.held_bytes) == ([None], [None], 0)


def test_a_prompt_goes_on_beside_a_stream_after_the_cache_is_cleared():
    model = kvpass.optimize(tiny.model(), speculate="off")
    batcher = model.generate.batcher(2)
    batcher.waiting.extend([stream := Greedy([5], 30), long := Greedy(tiny.text(300), 1)])
    batcher.advance()
    kvpass.cache(model).clear()
    while not long.endings:
        batcher.advance()
    assert long.endings == [None] and not stream.endings


def test_a_model_that_falls_back_serves_its_jobs_in_turn():
    baseline = tiny.model(dtype=torch.float64)
    truth = tiny.logits(baseline, tiny.batch([tiny.text(9)]), max_new_tokens=5)[0]
    baseline.generation_config.repetition_penalty = 2.0  # which is the job's matter
    with pytest.warns(kvpass.FallbackWarning):
        batcher = kvpass.optimize(baseline).generate.batcher(4)
    run(batcher, *(jobs := [Greedy(tiny.text(9), 5, scores_prompt=True) for _ in range(2)]))
    assert all(
        job.endings == [None] and len(job.scores) == 8 and torch.equal(torch.stack(job.logits), truth)
        for job in jobs
    )
    assert baseline.generation_config.repetition_penalty == 2.0


def test_a_context_past_what_sparse_attention_is_served_for_is_not_cut_short():
    model = kvpass.optimize(
        tiny.model("deepseek_v32", **LATENT, index_topk=20, index_n_heads=2, index_head_dim=12)
    )
    assert model.generate.batcher(4, context=20).longest_text == 20
    with pytest.warns(kvpass.FallbackWarning, match="--max-context 20"):
        assert model.generate.batcher(4, context=50).longest_text >= 50
