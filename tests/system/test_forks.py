"""A forked worker answers with the parent's bits, whatever the parent's threads were doing."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch.utils.data import DataLoader

import kvpass
from kvpass.runtime.decoder import Decoder
from kvpass.system import forks

import forking
import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
PROMPT = tiny.text(150)


@contextmanager
def stopped_in(monkeypatch, owner, name, call):
    """Another thread makes the call, and waits within the named function until the block ends."""
    arrived, may_go, original = threading.Event(), threading.Event(), getattr(owner, name)

    def waiting(*args, **kwargs):
        if not arrived.is_set():
            arrived.set()
            may_go.wait()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, waiting)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(call)
        assert arrived.wait(60)
        try:
            yield result
        finally:
            may_go.set()


def answers(model, expected):
    def work():
        assert torch.equal(tiny.answer(model, PROMPT)[1], expected) and kvpass.report(model).last.accelerated

    return work


@pytest.mark.parametrize("options", [{}, {"weights": "int8", "kv": "int8"}, {"speculate": "self"}])
def test_a_child_and_its_child_answer_after_a_call_on_several_threads(options):
    torch.set_num_threads(2)
    model, _ = tiny.pair(options=options)
    answer = answers(model, tiny.answer(model, PROMPT)[1])

    def work():
        answer()
        assert torch.get_num_threads() == 2 and tiny.reuse_of(model).tokens >= 128
        forking.succeeds(answer)
        kvpass.cache(model).clear()
        tiny.answer(model, tiny.text(150, seed=1))  # into the blocks that the parent has listed

    forking.succeeds(work)
    answer()
    assert tiny.reuse_of(model).tokens >= 128


def test_a_data_loaders_workers_answer():
    torch.set_num_threads(2)
    model, _ = tiny.pair()
    expected = tiny.answer(model, PROMPT)[0]
    loader = DataLoader(
        [PROMPT] * 2,
        collate_fn=lambda prompts: tiny.answer(model, *prompts)[0],
        num_workers=2,
        timeout=60,
        multiprocessing_context="fork",
    )
    assert list(loader) == [expected] * 2


def test_a_step_in_another_thread_leaves_the_child_no_lock_and_all_the_room(monkeypatch):
    model, cold = tiny.warm_and_cold(options={"cache_memory": 3 * tiny.BLOCK_BYTES})
    other = tiny.text(150, seed=1)
    with stopped_in(monkeypatch, Decoder, "__call__", lambda: tiny.answer(model, other)) as theirs:
        forking.succeeds(answers(model, tiny.answer(cold, PROMPT)[1]))
    assert torch.equal(theirs.result()[1], tiny.answer(cold, other)[1])


def test_a_child_compiles_what_another_thread_had_begun_to(monkeypatch):
    model, cold = tiny.warm_and_cold()
    for made in (model, cold):
        made.model.norm.variance_epsilon = 0.1
    expected = tiny.answer(cold, PROMPT)[1]
    with stopped_in(monkeypatch, Decoder, "__init__", answers(model, expected)) as theirs:
        forking.succeeds(answers(model, expected))
    theirs.result()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_children_answer_while_other_threads_sample_and_write_to_disk(tmp_path, is_streamed):
    source, options = tiny.saved(tiny.model(num_hidden_layers=6), tmp_path), {"cache_dir": tmp_path}
    if is_streamed:
        options["weight_memory"] = tiny.least_budget(kvpass.load, source)
    model, _ = kvpass.load(source, **options)
    answer, is_over = answers(model, tiny.answer(model, PROMPT)[1]), threading.Event()

    def keep_busy():
        for seed in range(1, 10**6):
            tiny.answer(model, tiny.text(500, seed), do_sample=True)
            answer()
            if is_over.is_set():
                break

    def work():
        answer()
        tiny.answer(model, tiny.text(100, os.getpid()), do_sample=True)
        kvpass.cache(model).flush()
        assert not kvpass.cache(model).stats().disk_errors

    with ThreadPoolExecutor(1) as thread:
        busy = thread.submit(keep_busy)
        try:
            for _ in range(4):
                forking.succeeds(work)
        finally:
            is_over.set()
    busy.result()


def test_a_fork_waits_for_a_block_that_delays_it():
    has_begun, done = threading.Event(), []

    def read():
        with forks.delaying_forks():
            has_begun.set()
            threading.Event().wait(0.2)
            done.append(True)

    def work():
        with forks.delaying_forks():
            assert done

    with ThreadPoolExecutor(1) as thread:
        thread.submit(read)
        has_begun.wait()
        forking.succeeds(work)


def test_a_child_collects_garbage_though_another_thread_was_compiling(monkeypatch):
    def collects():
        assert gc.isenabled()

    with stopped_in(monkeypatch, Decoder, "__call__", lambda: kvpass.optimize(tiny.model())):
        assert not gc.isenabled()
        forking.succeeds(collects)
