from collections import Counter
from itertools import pairwise

import pytest
import torch

from kvpass.compiler.compile import compile_model
from kvpass.kernels.backend import Bounds
from kvpass.kernels.buffers import assign_buffers
from kvpass.kernels.step import Step

import tiny


@pytest.mark.parametrize("backend", tiny.BACKENDS)
def test_running_a_plan_segment_by_segment_equals_running_it_whole(backend):
    decoder = compile_model(tiny.model(num_hidden_layers=3), backend)
    step = Step([5, 6, 7, 8], [0, 1, 2, 3], [4], [[0]], [1, 3])
    with torch.inference_mode():
        whole = decoder(step).clone()
        decoder(Step([9], [0], [1], [[0]], [0]))  # leaves other values in the buffers and the pool
        ends = [segment[-1].out for segment in decoder.backend.plan.segments]
        for after, up_to in pairwise([None, *ends]):
            decoder.backend.run(step, bounds=Bounds(after, up_to))
        assert torch.equal(decoder.backend.logits(step), whole)


def test_a_wholly_native_step_is_one_call_into_the_executor(monkeypatch):
    decoder = compile_model(tiny.model("gemma2"), "generic")
    calls = []
    monkeypatch.setattr(
        type(decoder.backend._program), "run", lambda _, first, last, *a, **k: calls.append(last - first)
    )
    with torch.inference_mode():
        decoder(Step([5], [0], [1], [[0]], [0]))
    assert calls == [sum(instruction.op.name != "narrow" for instruction in decoder.plan.instructions())]


@torch.inference_mode()
def test_the_logits_are_the_steps_own_as_the_buffers_grow():
    decoder = compile_model(tiny.model(), "generic")
    for token, tokens, wanted in [(5, 1, 1), (6, 1, 1), (7, 60, 60), (8, 60, 0), (9, 1, 1), (5, 2, 2)]:
        step = Step([token] * tokens, [*range(tokens)], [tokens], [[0]], [*range(wanted)])
        logits = decoder(step)
        assert not wanted or torch.equal(logits, decoder.backend.read(decoder.plan.logits, step))


def test_layers_share_their_buffers():
    def buffers(layers):
        plan = compile_model(tiny.model(num_hidden_layers=layers), "generic").plan
        return Counter(assign_buffers(list(plan.instructions()), plan.logits).buffers.values())

    assert buffers(3) == buffers(6)
