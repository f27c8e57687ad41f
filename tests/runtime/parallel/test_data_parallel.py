"""Sharing prompts out, in one process. tests/runtime/parallel launches several."""

import random

import numpy as np
import pytest
import torch

import kvpass
from kvpass.runtime.parallel import process_group

import tiny


def words(rng, count):
    return " ".join(str(rng.randrange(10**5)) for _ in range(count))


@pytest.mark.parametrize("seed", range(30))
def test_every_prompt_goes_to_one_rank_and_none_has_much_more_to_do(seed):
    rng = random.Random(seed)
    ranks, beginnings = rng.randint(1, 5), [words(rng, rng.randrange(40)) for _ in range(rng.randint(1, 9))]
    prompts = [rng.choice(beginnings) + words(rng, rng.randrange(60)) for _ in range(rng.randrange(60, 120))]
    shares = kvpass.split_prompts(prompts, ranks)
    assert len(shares) == ranks
    assert sorted(index for share in shares for index in share) == list(range(len(prompts)))
    assert max(map(len, shares)) <= 2 * len(prompts) / ranks


@pytest.mark.parametrize(
    "form",
    [
        lambda *texts: "".join(texts),
        lambda *texts: [{"role": "user", "content": text} for text in texts],
        lambda *texts: list("".join(texts).encode()),
        lambda *texts: torch.tensor(list("".join(texts).encode())),
    ],
    ids=["text", "chat", "ids", "tensor"],
)
def test_questions_on_one_document_stay_together(form):
    rng = random.Random(0)
    system, documents = words(rng, 200), [words(rng, 100) for _ in range(6)]
    prompts = [form(system, documents[index % 6], words(rng, 5)) for index in range(30)]
    for share in kvpass.split_prompts(prompts, 3):
        assert len(share) == 10 and len({index % 6 for index in share}) == 2


def test_prompts_that_all_begin_alike_are_still_shared_out():
    assert list(map(len, kvpass.split_prompts([f"{'long ' * 999}{n:02}" for n in range(40)], 4))) == [10] * 4
    assert list(map(len, kvpass.split_prompts(["same"] * 8, 2))) == [4, 4]


def test_a_long_prompt_counts_for_many_short_ones():
    assert kvpass.split_prompts(["a", "b", "c" * 2000, "d"], 2) == [[2], [0, 1, 3]]


def test_results_come_back_in_input_order():
    def serve(prompts):
        return [{"text": text, "ids": torch.ones(2, len(text)).half(), "n": np.int8(1)} for text in prompts]

    prompts = ["b", "", "a\0\ud800"]
    results = kvpass.map_prompts(serve, prompts)
    assert [result["text"] for result in results] == prompts
    for ours, theirs in zip(results, serve(prompts), strict=True):
        torch.testing.assert_close(ours["ids"], theirs["ids"])
    odd = {1: (2, [3.5, None]), (4, True): {"tensor": "dict"}}
    assert kvpass.map_prompts(lambda _: [odd], ["a"]) == [odd]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kvpass.split_prompts("one text", 2), "must be a list of prompts"),
        (lambda: kvpass.split_prompts(tiny.prompts(3), 2), "must be a list of prompts"),
        (lambda: kvpass.split_prompts(iter("ab"), 2), "must be a list of prompts"),
        (lambda: kvpass.split_prompts(["a", None], 2), "Prompt 1 is a NoneType"),
        (lambda: kvpass.split_prompts(["a"], 0), "ranks=0"),
        (lambda: kvpass.map_prompts(lambda own: own[0], ["ab", "cd"]), "a list of as many results"),
        (lambda: kvpass.map_prompts(lambda own: [object()], ["a"]), "of the type object"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(kvpass.KVPassError, match=message):
        call()


def test_a_job_that_cannot_be_joined_is_named(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr(process_group, "PartialState", dict)  # which would outlast the test
    with pytest.raises(kvpass.KVPassError, match="Start the job with torchrun"):
        kvpass.map_prompts(list, ["a"])


def test_tensor_parallel_in_one_process_says_so_and_runs():
    with pytest.warns(kvpass.FallbackWarning, match="no launcher such as torchrun"):
        optimized, baseline = tiny.pair(options={"parallel": "tensor"})
    tiny.assert_parity(optimized, baseline, tiny.prompts(9))
