"""How many threads a step gets: torch's count, as far as there are cores for them."""

import functools
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from kvpass.kernels.cpu.contention import Contention
from kvpass.kernels.cpu.extension import native
from kvpass.system.cgroups import cpu_quota

_WINDOW = 0.05  # seconds: many of the scheduler's turns
_FORGOTTEN_AFTER = 2.0  # seconds without a step
# With more rows, ops are long beside a wait, and a step may outlast whatever wanted the cores.
_MAX_ROWS_OF_A_SHORT_STEP = 64


def usable_cpus() -> int:
    """By the affinity mask and the control group's quota."""
    allowed = native.allowed_cpus() if native else os.cpu_count() or 1
    return math.ceil(min(allowed, _recent_quota(int(time.monotonic()))))


@functools.lru_cache(maxsize=1)
def _recent_quota(second: int) -> float:
    return cpu_quota()


class _Team(threading.local):
    """Each calling thread has OpenMP threads of its own."""

    def __init__(self) -> None:
        self.leads_torch = False
        self.asked = self.size = self._usable = 1
        self._contention = Contention()
        self._window_start = self.ran_at = -math.inf

    def resize(self, rows: int) -> int:
        """The number of threads for one run of the kernels. Its caller sets `ran_at` afterwards."""
        if (current := torch.get_num_threads()) != self.size or not self.leads_torch:
            self.asked = current
        if self.asked > 1 and (now := time.monotonic()) - self._window_start >= _WINDOW:
            self._watch(now)
        limit = self._contention.limit if rows <= _MAX_ROWS_OF_A_SHORT_STEP else math.inf
        self.size = int(min(self.asked, self._usable, limit))
        if self.leads_torch and self.size != current:
            native.set_openmp_threads(self.size)
        return self.size

    def _watch(self, now: float) -> None:
        idle, seconds = now - self.ran_at, now - self._window_start
        self._window_start, self.ran_at, self._usable = now, now, usable_cpus()
        waited = native.seconds_without_a_core(self.size)
        if idle > _FORGOTTEN_AFTER:
            self._contention = Contention()
        elif idle < _WINDOW:  # or else that was some other code's wait
            self._contention.observe(now, self.size, waited / seconds, min(self.asked, self._usable))


team = _Team()


@contextmanager
def torch_on_the_same_threads() -> Iterator[None]:
    """For the calling thread alone. A larger team in between would start threads, and wait for cores."""
    if native is None or team.leads_torch:
        yield
        return
    team.resize(rows=0)
    try:
        team.leads_torch = True
        native.set_openmp_threads(team.size)
        yield
    finally:
        team.leads_torch = False
        if torch.get_num_threads() == team.size:  # or else a callback has set another count
            native.set_openmp_threads(team.asked)
