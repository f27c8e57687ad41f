"""Launches ops one by one. No kernel gets real work before it has passed a trial on this device."""

import contextlib
import contextvars
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import triton

from kvpass.errors import KVPassError
from kvpass.kernels import ops
from kvpass.kernels.faults import Faults
from kvpass.kernels.step import Step
from kvpass.kernels.triton import trial
from kvpass.kernels.triton.on_torch import run_on_torch
from kvpass.kernels.triton.target import Target
from kvpass.kernels.triton.task import Task
from kvpass.kernels.triton.trial_cases import cases_for
from kvpass.kernels.triton.verdicts import FATAL, PASSED, verdicts_for
from kvpass.system import forks
from kvpass.upstream.torch_private import is_out_of_memory

# The interpreter patches Triton's modules while it runs.
_interpreting = forks.new_lock()
_COMPILERS = 8


class Launcher:
    """An op whose kernel does not compile, launch or agree runs on torch from then on."""

    def __init__(self, target: Target, device: torch.device, faults: Faults) -> None:
        self.target, self.device, self.faults = target, device, faults
        with self.on_device():
            self.verdicts = verdicts_for(target)
        self._on_torch: set[Hashable] = set()  # kinds of tasks

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """Around each of the other methods."""
        if self.target.capability:
            with torch.cuda.device(self.device):
                yield
        else:
            # Padding and masked lanes may hold anything.
            with _interpreting, np.errstate(all="ignore"):
                yield

    def compile(self, tasks: Iterable[Task]) -> None:
        """Side by side, as a kernel takes a second or two where Triton's cache on disk lacks it."""

        def compile_all() -> None:
            pool = ThreadPoolExecutor(min(_COMPILERS, os.cpu_count() or 1))
            with pool, triton.AsyncCompileMode(pool, ignore_errors=True):
                for launch in (launch for task in tasks for launch in task.launches):
                    launch.start_compiling(self.target)

        # A context of its own, since Triton leaves the mode on after an error. `run` meets that one again.
        with contextlib.suppress(Exception):
            contextvars.copy_context().run(compile_all)

    def run(self, task: Task, step: Step, waits: bool = False) -> None:
        """If it `waits` after each kernel, none overlaps another."""
        if not task.launches:
            return
        if not (self.has_kernels_for([task]) and self._launch(task, step, waits)):
            run_on_torch(task.op, task.out, step, task.rows_in(step))

    def has_kernels_for(self, tasks: Sequence[Task]) -> bool:
        return not self._on_torch or all(task.kind not in self._on_torch for task in tasks if task.launches)

    def key_of(self, task: Task) -> Hashable:
        """It compiles the task's kernels."""
        return task.kind, *(launch.variant(self.target) for launch in task.launches)

    def wait(self) -> None:
        if self.target.capability:
            torch.cuda.current_stream().synchronize()

    def _launch(self, task: Task, step: Step, waits: bool) -> bool:
        """False after a fault. Only a task's last kernel writes what outlasts it."""
        fault, error = "does not compile", None
        try:
            key = self.key_of(task)
            fault = "does not launch"
            if (verdict := self.verdicts.of(key) or self._try(task, step, key)) == PASSED:
                for launch in task.launches:
                    launch.run(self.target)
                    if waits:
                        self.wait()
                return True
            fault = "has crashed" if verdict == FATAL else "gives wrong results"
        except Exception as raised:
            if isinstance(raised, KVPassError) or is_out_of_memory(raised):
                raise
            error = raised
        said = str(error).strip().splitlines()[-1:] if error else []
        what = f"the kernel for {task.op.name} {fault} on this GPU" + "".join(f" ({s[:160]})" for s in said)
        self.faults.add(what, "that op runs on torch, more slowly", error)
        self._on_torch.add(task.kind)
        return False

    def _try(self, task: Task, step: Step, key: Hashable) -> bytes | None:
        self.wait()  # so that no earlier error is laid to this kernel
        filled = len(step.token_ids) if isinstance(task.op, ops.SelectRows) else task.rows_in(step)
        cases = cases_for(task.op, task.out, task.rows, filled, self.device)
        try:
            with torch.no_grad():
                has_passed = trial.passes(cases, self.target, self.device)
        except RuntimeError as error:
            try:
                self.wait()
            except RuntimeError:
                self.verdicts.add(key, FATAL)
                raise KVPassError(
                    f"The kernel for {task.op.name} has crashed, and CUDA lets no process go on after that. "
                    "Start the program again: kvpass will do without that kernel."
                ) from error
            raise
        if has_passed:
            self.verdicts.add(key, PASSED)
        return PASSED if has_passed else None
