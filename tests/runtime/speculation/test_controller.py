"""Sizing trees, on made-up timings."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvpass
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.acceptance import Acceptance
from kvpass.runtime.speculation.controller import Controller
from kvpass.runtime.speculation.draft_tree import DraftTree
from kvpass.runtime.speculation.drafter import Candidate, Drafter, Source
from kvpass.runtime.speculation.ledger import Ledger
from kvpass.runtime.speculation.speculator import MAX_NODES
from kvpass.runtime.speculation.step_costs import PLAIN_STEPS, StepCosts

import tiny


class Steady(Drafter):
    def __init__(self, probability):
        self.source = Source("steady", probability / (1 - probability))

    def candidates(self, requests, paths):
        return [[Candidate(1, self.source)] for _ in requests]


def settled_size(probability, cost, rows=1, deepest=99):
    """The usual size of a tree, once its steps have been timed on a machine whose base_seconds swings."""
    costs, noise, sizes = StepCosts(MAX_NODES), random.Random(0), []
    controller = Controller([Steady(probability)], Acceptance())
    for step in range(200):
        trees = [DraftTree(Request([0]), 1, deepest, vocabulary=2) for _ in range(rows)]
        sizes.append(controller.plan(trees, costs) if step >= PLAIN_STEPS else 1)
        costs.record(sizes[-1], cost(sizes[-1]) * (0.02 + step // 40 % 2 * 0.01) * noise.uniform(0.95, 1.05))
    return sorted(sizes[100:])[50]


def test_a_tree_grows_with_acceptance_and_shrinks_with_cost():
    def gentle(nodes):
        return 0.95 + 0.05 * nodes

    assert settled_size(0.01, gentle) == 1
    assert 3 <= settled_size(0.5, gentle) <= 6
    assert settled_size(0.98, gentle) > 16
    assert settled_size(0.5, lambda nodes: nodes) == 1
    assert settled_size(0.2, gentle, rows=4) == 1


def test_a_size_far_past_those_that_were_timed_can_be_priced_and_timed():
    costs = StepCosts(MAX_NODES)
    for nodes in [1] * PLAIN_STEPS + [9, 40, MAX_NODES]:
        assert not costs.steps or costs.seconds(nodes) >= costs.seconds(1)
        costs.record(nodes, 0.9 + 0.1 * nodes)
    assert 2 < costs.seconds(40) < 8


@pytest.mark.parametrize(
    ("cost", "second_row", "waits_for_all", "rests"),
    [(1.2, 1, True, False), (1.8, 1, True, True), (1.1, 0, True, True), (1.1, 0, False, False)],
)
def test_drafting_rests_where_right_guesses_do_not_pay(cost, second_row, waits_for_all, rests):
    ledger, requests, plans = Ledger(waits_for_all), [Request([0]), Request([0])], 0
    for _ in range(120):
        if is_planned := ledger.should_plan(requests):
            plans, ledger.cost = plans + 1, cost
        for request, guesses in zip(requests, (1, second_row), strict=True):
            request.tokens += [0] * (1 + guesses * is_planned * (plans % 2))
            request.steps += 1
    assert plans < 45 if rests else plans == 120


def test_a_tree_stops_where_nodes_begin_to_cost():
    assert settled_size(0.8, lambda nodes: max(1, 0.5 * nodes - 2)) == 6


def test_a_tree_grows_far_while_a_step_only_waits_for_its_weights():
    assert settled_size(0.95, lambda nodes: max(1, nodes / 48)) >= 40
    assert settled_size(0.95, lambda nodes: 0.9 + 0.1 * nodes) <= 20


def test_nothing_is_drafted_past_the_end_of_the_reply():
    assert settled_size(0.98, lambda nodes: 1, deepest=3) == 4


@given(st.integers(1, 130), st.lists(st.dictionaries(st.integers(0, 4), st.floats(0.01, 1)), max_size=31))
def test_a_tree_is_ordered_and_branches_only_within_its_block(length, offers):
    tree = DraftTree(Request([0] * length), 1, 99, vocabulary=4)
    for probabilities in offers:
        tree.offer(probabilities)
        if not tree.grow():
            break
    draft = tree.draft(32)
    nodes = len(draft.tokens)
    assert all(parent < node for node, parent in enumerate(draft.parents)) and max(draft.tokens) < 4
    assert len(set(zip(draft.parents, draft.tokens, strict=True))) == nodes
    assert draft.depths == list(range(nodes)) or (length - 1) % BLOCK_SIZE + nodes <= BLOCK_SIZE


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize(("rows", "most_plans"), [(4, 35), (9, 0)])
def test_drafting_rests_where_it_saves_nothing(monkeypatch, rows, most_plans):
    plans, plan = [], Controller.plan
    monkeypatch.setattr(Controller, "plan", lambda *arguments: plans.append(1) or plan(*arguments))
    optimized, _ = tiny.pair()
    tiny.detailed(optimized, tiny.prompts(*[9] * rows), max_new_tokens=120, do_sample=True, temperature=50.0)
    assert bool(most_plans) <= len(plans) <= most_plans and kvpass.report(optimized).last.steps == 119
