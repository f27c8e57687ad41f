"""Launches that are prepared once, and run again for every step of their shape."""

import contextvars
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
import triton

from kvpass.kernels.triton.cuda_graph import CudaGraph, DriverError
from kvpass.kernels.triton.launch import Launch
from kvpass.kernels.triton.target import Target
from kvpass.system import forks

# The interpreter patches Triton's modules while it runs.
_interpreting = forks.new_lock()
# Another thread can spoil a recording, by waiting for the whole device.
_ATTEMPTS = 3
_COMPILERS = 8
_log = logging.getLogger(__name__)


class Replay:
    """On a GPU, a CUDA graph. Elsewhere the same launches, with the same fixed arguments, one by one."""

    def __init__(self, ops: list[list[Launch]], target: Target, device: torch.device, repeats: bool) -> None:
        self.ops = ops  # they also keep alive the memory that the graph points into
        self.graph: CudaGraph | None = None
        self._target, self._device = target, device
        self._attempts = _ATTEMPTS if repeats and target.capability and any(ops) else 0

    def run(self) -> None:
        with self._launching():
            if self.graph is not None:
                self.graph.launch()
                return
            if self._attempts:
                self.compile()
            # This also loads the kernels, which is better not done while recording.
            self._launch(self.ops)
            if self._attempts:
                self._record()

    def compile(self) -> None:
        """Side by side, as a kernel takes a second or two where Triton's cache on disk lacks it."""
        # A context of its own, since Triton leaves the mode on if a kernel fails to compile.
        contextvars.copy_context().run(self._compile)

    def _compile(self) -> None:
        with ThreadPoolExecutor(min(_COMPILERS, os.cpu_count() or 1)) as pool, triton.AsyncCompileMode(pool):
            self._launch(self.ops, only_compile=True)

    def run_timed(self) -> list[float]:
        seconds = []
        with self._launching():
            for op in self.ops:
                start = self._now()
                self._launch([op])
                seconds.append(self._now() - start)
        return seconds

    def _launch(self, ops: list[list[Launch]], only_compile: bool = False) -> None:
        for launches in ops:
            for launch in launches:
                launch.run(self._target, only_compile)

    def _record(self) -> None:
        self._attempts -= 1
        try:
            self.graph = CudaGraph(lambda: self._launch(self.ops))
        except DriverError as error:
            if not self._attempts:
                _log.warning("kvpass: %s, so some steps run without a CUDA graph, and slower.", error)

    @contextmanager
    def _launching(self) -> Iterator[None]:
        if self._target.capability:
            with torch.cuda.device(self._device):
                yield
        else:
            # Padding and masked lanes may hold anything.
            with _interpreting, np.errstate(all="ignore"):
                yield

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()
