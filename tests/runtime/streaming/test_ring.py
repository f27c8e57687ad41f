"""The ring and its budget on their own. For a GPU's ring, the CPU stands in."""

import contextlib
import random
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvpass.kernels.cpu.waiting import sleep_until_done
from kvpass.runtime.policy import STEP_TOKENS
from kvpass.runtime.streaming import device_ring
from kvpass.runtime.streaming.memory_plan import plan_memory
from kvpass.runtime.streaming.ring import Ring
from kvpass.runtime.streaming.stage import Stage
from kvpass.weights.on_disk import in_files
from kvpass.weights.origin import Origin

CPU = torch.device("cpu")


@pytest.fixture(params=["from the disk", "from the host", "partly from the host"])
def make_ring(request, monkeypatch):
    if request.param == "from the disk":
        return Ring
    stream = SimpleNamespace(record_event=object, wait_event=id, synchronize=list)
    api = SimpleNamespace(
        Stream=lambda _: stream, current_stream=lambda _: stream, stream=contextlib.nullcontext
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: api)
    if request.param == "partly from the host":
        monkeypatch.setattr(device_ring, "free_memory", lambda _: 2 << 20)
    return device_ring.DeviceRing


@pytest.mark.parametrize(("count", "buffers"), [(1, 2), (2, 2), (5, 2), (7, 3), (6, 3)])
def test_a_stage_has_its_bytes_however_earlier_steps_ended(make_ring, count, buffers):
    matrices = {str(index): torch.randn(200 + 30 * index, 301) for index in range(count)}
    filed = in_files(matrices, Origin())
    stages = [Stage([matrix], by_pages=make_ring is Ring) for matrix in filed.values()]
    ring, rng = make_ring(stages, buffers, CPU), random.Random(0)
    for _ in range(30):
        for turn in range(end := rng.randint(1, count)):
            ring.acquire(turn)
            [held] = stages[turn].matrices_in(ring.buffer_of(turn)).values()
            assert torch.equal(held, matrices[str(turn)])
            if turn < end - 1 or rng.random() < 0.5:
                ring.release(turn)


def test_the_kernels_threads_sleep_until_a_future_is_done():
    torch.set_num_threads(3)
    threading.Timer(0.25, (future := Future()).set_result, [None]).start()
    began = time.process_time()
    sleep_until_done(future)
    assert future.done() and time.process_time() - began < 0.2


@given(st.lists(st.integers(50, 100), min_size=3, max_size=40), st.floats(0, 1), st.integers(0, 50))
def test_an_allotment_keeps_to_its_budget(stages, share, fixed):
    budget = fixed + 2 * max(stages) + int(share * sum(stages))
    resident, buffers, tokens = plan_memory(budget, fixed, stages, lambda tokens: tokens // 100)
    assert fixed + buffers * max(stages) + sum(stages[index] for index in resident) <= budget
    assert buffers >= 2 and tokens >= STEP_TOKENS


def test_resident_stages_lie_evenly_and_steps_grow_with_the_budget():
    small, large = (plan_memory(budget, 0, [100] * 30, lambda tokens: tokens // 16) for budget in (300, 1500))
    assert (small.step_tokens, large.step_tokens) == (STEP_TOKENS, 2048)
    assert len(large.resident) == 10 and all(large.resident & set(range(at, at + 5)) for at in range(26))
