"""How much of a decode step is spent outside the kernels: in Python, in transformers and in sampling."""

import time
from statistics import median
from typing import Any
from unittest import mock

import torch

from benchmarks.contestants import Generate

_STEPS, _ROUNDS = 200, 5
_PROMPT = list(range(1000, 1008))


class _TimedExecutor:
    def __init__(self, executor: Any) -> None:
        self._executor = executor
        self.times: list[float] = []  # each run's start and end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def run(self, *arguments: Any) -> Any:
        self.times.append(time.perf_counter())
        result = self._executor.run(*arguments)
        self.times.append(time.perf_counter())
        return result


def share_outside_kernels(ours: Generate, settings: dict[str, Any]) -> float:
    """For a model that is wholly native, and does not speculate."""
    program = ours.model.generate.current_engine().decoder.backend._program
    shares, ids = [], torch.tensor([_PROMPT])
    for _ in range(_ROUNDS):
        with mock.patch.object(program, "_executor", timed := _TimedExecutor(program._executor)):
            ours.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=_STEPS, **settings)
        times = timed.times[1:]  # from the prefill's end
        shares.append((sum(times[1::2]) - sum(times[:-1:2])) / (times[-1] - times[0]))
    return median(shares)
