"""Between clients that name no salt, only whole blocks and whole texts show."""

import secrets

import hybrids
import pytest
import torch

import kvpass
from kvpass.runtime.batching.batcher import Job
from kvpass.runtime.decoder import Decoder

import tiny

SECRET = tiny.text(100)
KNOWN = 80  # of its tokens, to the one who guesses


class Client(Job):
    def __init__(self, prompt, max_tokens=1, salt=None, client=None, scores=False):
        super().__init__(prompt, max_tokens, salt, scores, client or secrets.token_bytes(16))
        self.logits, self.reply, self.has_ended = [], [], False

    def score(self, start, logits):
        pass

    def choose(self, logits):
        self.logits.append(logits.clone())
        self.reply.append(int(logits.argmax()))
        return self.reply[-1] if len(self.reply) < self.max_tokens else None

    def end(self, error):
        self.has_ended = error is None


def run(batcher, *jobs):
    batcher.waiting.extend(jobs)
    while any(batcher.load):
        batcher.advance()
    assert all(job.has_ended for job in jobs)
    return [job.reused_tokens for job in jobs]


def batcher_with(seats=4, **options):
    return kvpass.optimize(tiny.model(), strict=True, **options).generate.batcher(seats)


@pytest.fixture
def steps(monkeypatch):
    """The size of each request's part in each step, a draft model's too."""
    sizes, original = [], Decoder.__call__
    monkeypatch.setattr(
        Decoder,
        "__call__",
        lambda self, step, *more: sizes.append(step.lengths) or original(self, step, *more),
    )
    return sizes


def after(start, secret, guess):
    run(batcher := start(), Client(secret, 3))
    return batcher, [[guess], [guess], [[*guess, 7]]]


def before(start, secret, guess):
    run(batcher := start(), Client(guess))
    run(batcher, Client(secret))
    return batcher, [[[*guess, 7]]]


def in_the_same_step(start, secret, guess):
    return start(), [[secret, [*guess, 7]]]


def while_it_replies(start, secret, guess):
    (batcher := start()).waiting.append(Client(secret, 9))
    batcher.advance()
    return batcher, [[guess]]


def after_a_restart(start, secret, guess):
    _, rounds = after(start, secret, guess)
    return start(), rounds


def before_a_restart(start, secret, guess):
    _, rounds = before(start, secret, guess)
    return start(), rounds


@pytest.mark.parametrize(
    ("scene", "options"),
    [
        *((scene, {}) for scene in (after, before, in_the_same_step, while_it_replies)),
        *((scene, {"cache_dir": True}) for scene in (after_a_restart, before_a_restart)),
        *((scene, {"kv": "int4"}) for scene in (after, while_it_replies)),
    ],
)
def test_a_right_guess_gets_the_usage_steps_and_memory_of_a_wrong_one(scene, options, steps, tmp_path):
    def seen(name, guessed):
        own = options | ({"cache_dir": tmp_path / name} if "cache_dir" in options else {})
        batcher, rounds = scene(
            lambda: batcher_with(speculate="off", **own), SECRET, SECRET[:KNOWN] + guessed
        )
        steps.clear()
        reused = [run(batcher, *map(Client, prompts)) for prompts in rounds]
        return reused, steps.copy(), batcher.budget.used_bytes

    right = seen("right", SECRET[KNOWN : KNOWN + 12])
    assert right == seen("wrong", [0] * 12)
    assert right[0][0][-1] >= 64


def test_a_guess_at_a_first_block_waits_for_no_one(steps):
    batcher = batcher_with()
    steps.clear()
    assert run(batcher, Client(SECRET[:50]), Client(SECRET[:40])) == [0, 0]
    assert len(steps) == 1


def test_a_prompt_that_was_cut_off_is_no_whole_text():
    batcher, long = batcher_with(), tiny.text(400)
    batcher.waiting.extend([Client(tiny.text(60, 1)), victim := Client(long)])
    batcher.advance()
    victim.is_cancelled = True
    assert run(batcher, Client(long[:100])) == [64]


@pytest.mark.parametrize("options", [{}, {"kv": "int4"}, {"cache_dir": True}])
def test_a_repeated_prompt_and_a_next_turn_reuse_all_of_it_with_the_bits_of_a_cold_run(options, tmp_path):
    options = {name: tmp_path if value is True else value for name, value in options.items()}
    batcher = batcher_with(**options)
    run(batcher, first := Client(SECRET, 40))
    again, reworded = Client(SECRET, 5), Client([*SECRET, 0, 0], 5)
    turn = Client([*SECRET, *first.reply, 5, 6], 5)
    assert run(batcher_with(**options) if "cache_dir" in options else batcher, turn) == [139]
    assert run(batcher, again) + run(batcher, reworded) == [99, 100]
    cold = batcher_with(kv=options.get("kv"), reuse="off")
    for job in (again, reworded, turn):
        run(cold, twin := Client(job.prompt, 5))
        assert torch.equal(torch.stack(job.logits), torch.stack(twin.logits))
    assert batcher.budget.held_bytes == 0


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_the_choices_of_one_call_compute_their_prompt_once(max_tokens):
    assert run(batcher_with(), *(Client(SECRET, max_tokens, client=b"one") for _ in range(3))) == [0, 99, 99]


@pytest.mark.parametrize(("salt", "reused"), [("a", KNOWN), ("", 64)])
def test_within_a_salt_reuse_goes_to_the_token(salt, reused):
    run(batcher := batcher_with(), Client(SECRET, salt=salt))
    assert run(batcher, Client([*SECRET[:KNOWN], 0, 0], salt=salt)) == [reused]


@pytest.mark.parametrize("salt", [None, "a"])
def test_chunks_are_borrowed_only_within_a_salt(salt):
    batcher, document = batcher_with(reuse="chunks", recompute=0.2), tiny.text(300, 1)
    run(batcher, Client(SECRET + document, salt=salt))
    [reused] = run(batcher, Client([0, *document, 0], salt=salt))
    assert reused == (300 if salt else 0)


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize(
    ("speculate", "salts"), [("auto", (None, None)), ("self", (None, None)), ("auto", "ab")]
)
def test_drafts_are_the_same_whatever_another_client_has_written(speculate, salts, steps):
    def seen(secret):
        batcher = batcher_with(speculate=speculate)
        run(batcher, Client(secret, 25, salts[0]))
        steps.clear()
        run(batcher, Client(SECRET[:20], 25, salts[1]))
        return steps.copy()

    run(batcher_with(speculate="off"), own := Client(SECRET[:20], 25))
    assert seen(SECRET[:20] + own.reply) == seen([0, 1, 2] * 15)


def test_a_newcomer_gets_a_seat_from_a_call_that_holds_them_all():
    batcher = batcher_with(seats=3, speculate="off")
    batcher.waiting.extend(many := [Client(SECRET[:9], 30, client=b"one") for _ in range(6)])
    batcher.advance()
    batcher.waiting.append(newcomer := Client([5], 2))
    for _ in range(2):
        batcher.advance()
    assert newcomer.has_ended
    run(batcher)
    assert [job.reply for job in many] == [many[0].reply] * 6


@pytest.mark.parametrize("scores", [False, True])
def test_a_newcomer_does_not_wait_for_a_call_with_many_shorter_prompts(scores):
    batcher = batcher_with(seats=32, speculate="off")
    batcher.waiting.extend(Client(tiny.text(30, i), client=b"one", scores=scores) for i in range(64))
    batcher.advance()
    batcher.waiting.append(newcomer := Client(SECRET[:40], scores=scores))
    for _ in range(1 + scores):
        batcher.advance()
    assert newcomer.has_ended
    run(batcher)


@pytest.mark.parametrize("scores", [False, True])
def test_steps_shrink_deep_in_a_prompt_where_each_token_takes_longer(scores, steps):
    batcher = batcher_with(speculate="off")
    steps.clear()
    run(batcher, Client(tiny.text(2048 + 200), scores=scores))
    assert steps[:19] == [[128]] * 16 + [[64]] * 3


def test_a_job_that_is_not_ready_holds_up_no_other():
    batcher = batcher_with()
    batcher.waiting.extend([slow := Client([5], 2), other := Client([6], 5)])
    slow.is_ready = lambda: other.has_ended
    for _ in range(5):
        assert other.has_ended or not slow.reply
        batcher.advance()
    assert other.has_ended
    run(batcher)
    assert slow.has_ended


def test_clients_share_a_hybrids_whole_blocks_and_get_the_bits_of_a_cold_run():
    model, cold = hybrids.warm_and_cold()
    run(batcher := model.generate.batcher(4), first := Client(SECRET, 40))
    jobs = Client(SECRET[:KNOWN]), Client(SECRET + first.reply + [5])
    assert run(batcher, *jobs) == [64, 128]
    assert torch.equal(jobs[1].logits[0], tiny.answer(cold, jobs[1].prompt, 1)[1][0])
