import random
import tracemalloc

import pytest
import torch

import kvpass
from kvpass.runtime.draft import Draft, VerifiedDraft
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.acceptance import Acceptance
from kvpass.runtime.speculation.drafter import Candidate, Source
from kvpass.runtime.speculation.near_misses import NearMisses
from kvpass.runtime.speculation.speculator import default_drafters
from kvpass.runtime.speculation.successors import Successors
from kvpass.runtime.speculation.suffix_index import SuffixIndex

import tiny


def guesses(drafter, request, path=()):
    """The likeliest first."""
    probabilities = Acceptance().probabilities(drafter.candidates([request], [path])[0], confidence=1)
    return sorted(probabilities, key=probabilities.get, reverse=True)


def test_the_longest_suffix_counts_most_even_across_calls():
    index = SuffixIndex()
    index.read(Request([1, 2, 3, 4, 9, 3, 5]), 0)
    assert guesses(index, Request([7, 1, 2, 3])) == [4, 5]
    assert guesses(index, Request([7]), (9, 3))[0] == 5
    assert guesses(index, Request([8])) == []


def test_successors_are_learnt_from_rejected_nodes_too():
    successors, request = Successors(), Request([1, 2])
    verified = VerifiedDraft(Draft([2, 3, 4], [-1, 0, 0]), 1, torch.empty(0))
    successors.observe(request, verified, [{9: 0.9}, {5: 0.6, 6: 0.3}, {7: 0.9}])
    assert guesses(successors, Request([8, 3])) == [5, 6]
    assert guesses(successors, Request([8]), (4,)) == [7]


def test_near_misses_follow_a_wrong_guess_and_know_a_right_one():
    drafter, request = NearMisses(), Request([1, 2])
    verified = VerifiedDraft(Draft([2, 3], [-1, 0]), 1, torch.empty(0))
    drafter.observe(request, verified, [{9: 0.6, 3: 0.3}, {5: 0.9}])
    request.tokens.append(9)
    drafter.read(request, 2)
    assert guesses(drafter, request) == [5, 3]
    request.tokens[-1] = 3
    assert guesses(drafter, request) == [5]


@pytest.mark.parametrize("drafter", default_drafters(), ids=lambda drafter: type(drafter).__name__)
def test_a_drafter_keeps_salts_apart_and_stays_bounded(drafter):
    def teach(tokens, salt):
        request = Request(tokens, salt=salt)
        drafter.observe(
            request, VerifiedDraft(Draft(tokens[-1:], [-1]), len(tokens) - 1, None), [{tokens[0]: 0.9}]
        )
        drafter.read(request, 0)
        return request

    assert guesses(drafter, teach([1, 2, 3, 1, 2], "a"))
    assert not any(guesses(drafter, Request([1, 2], salt=salt)) for salt in ("b", None))
    choose = random.Random(0).choices
    tracemalloc.start()
    for salt in range(600):
        teach(choose(range(50_000), k=30), str(salt))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 400_000


@pytest.mark.usefixtures("cheap_nodes")
def test_a_reply_is_remembered_under_its_salt_until_the_cache_is_cleared():
    optimized, _ = tiny.pair()

    def tokens_a_step(salt):
        optimized.generate(**tiny.prompts(20), max_new_tokens=40, cache_salt=salt)
        return kvpass.report(optimized).last.tokens_per_step

    fresh = tokens_a_step("a")
    assert tokens_a_step("a") > 4 > 2 > tokens_a_step("b")
    kvpass.cache(optimized).clear()
    assert tokens_a_step("a") == pytest.approx(fresh, rel=0.1)


def test_chances_come_to_match_how_often_each_kind_of_clue_is_right():
    acceptance, draw = Acceptance(), random.Random(0)
    candidates = [Candidate(1, Source("overrated", 9.0)), Candidate(2, Source("underrated", 0.1))]
    for _ in range(2000):
        acceptance.learn(candidates, 1, draw.choices([1, 2, 3], [0.1, 0.6, 0.3])[0])
    assert acceptance.probabilities(candidates, 1) == pytest.approx({1: 0.1, 2: 0.6}, abs=0.15)
