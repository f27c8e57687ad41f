"""Launches that are prepared once, and run again for every step of their shape."""

import time

from kvpass.kernels.step import Step
from kvpass.kernels.triton.cuda_graph import CudaGraph, DriverError
from kvpass.kernels.triton.launcher import Launcher
from kvpass.kernels.triton.snapshot import Snapshot
from kvpass.kernels.triton.task import Task
from kvpass.kernels.triton.verdicts import PASSED

# Another thread can spoil a recording, by waiting for the whole device.
_ATTEMPTS = 3
_WITHOUT_GRAPH = "some steps run without one, more slowly"


class Replay:
    """On a GPU, a CUDA graph. Elsewhere the same launches, with the same fixed arguments, one by one."""

    def __init__(self, tasks: list[Task], launcher: Launcher, repeats: bool) -> None:
        self.tasks = tasks  # they also keep alive the memory that the graph points into
        self.graph: CudaGraph | None = None
        self._launcher = launcher
        has_work = any(task.launches for task in tasks)
        self._attempts = _ATTEMPTS if repeats and launcher.target.capability and has_work else 0
        self._waits = False  # after each kernel, as their overlap may be what made a graph wrong

    def run(self, step: Step) -> None:
        with self._launcher.on_device():
            if self.graph is not None and self._launch(self.graph):
                return
            if self._attempts and self._launcher.has_kernels_for(self.tasks):
                self._run_and_record(step)
            else:
                self._run_each(step, self._waits)

    def run_timed(self, step: Step) -> list[float]:
        seconds = []
        with self._launcher.on_device():
            self._launcher.wait()
            for task in self.tasks:
                start = time.perf_counter()
                self._launcher.run(task, step, waits=True)
                seconds.append(time.perf_counter() - start)
        return seconds

    def _run_each(self, step: Step, waits: bool) -> None:
        for task in self.tasks:
            self._launcher.run(task, step, waits)

    def _run_and_record(self, step: Step) -> None:
        """The first graph of some kernels must give the bits that they give one by one."""
        launcher = self._launcher
        launcher.compile(self.tasks)
        try:
            key = "graph", *dict.fromkeys(launcher.key_of(task) for task in self.tasks if task.launches)
        except Exception:  # the launcher meets it again
            return self._run_each(step, self._waits)
        has_passed = launcher.verdicts.of(key) == PASSED
        # A step from empty states would not show a graph that misreads them.
        if not has_passed and step.visits and all(visit.load < 0 for own in step.visits for visit in own):
            return self._run_each(step, self._waits)
        before = None if has_passed else Snapshot(self.tasks, step)
        # This also loads the kernels, which is better not done while recording.
        self._run_each(step, waits=before is not None)
        if not launcher.has_kernels_for(self.tasks) or (graph := self._record()) is None:
            return None
        if before is not None:
            expected = Snapshot(self.tasks, step)
            before.restore()
            has_run = self._launch(graph)
            if not (has_run and expected.is_current()):
                expected.restore()
                if has_run:
                    launcher.faults.add("a CUDA graph gives wrong results on this GPU", _WITHOUT_GRAPH)
                self._attempts, self._waits = 0, True
                return None
            launcher.verdicts.add(key, PASSED)
        self.graph = graph
        return None

    def _record(self) -> CudaGraph | None:
        def launch_all() -> None:
            for task in self.tasks:
                for launch in task.launches:
                    launch.run(self._launcher.target)

        try:
            return CudaGraph(launch_all)
        except RuntimeError as error:
            if self._attempts == 1:
                self._launcher.faults.add(f"no CUDA graph can be recorded ({error})", _WITHOUT_GRAPH, error)
            self._attempts -= 1
            return None

    def _launch(self, graph: CudaGraph) -> bool:
        """False if none of it will run."""
        try:
            graph.launch()
        except DriverError as error:
            self._launcher.wait()  # an earlier kernel's error is raised here
            self._launcher.faults.add(f"a CUDA graph does not launch ({error})", _WITHOUT_GRAPH, error)
            self.graph, self._attempts = None, 0
            return False
        return True
