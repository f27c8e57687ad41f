"""The methods of transformers' `ContinuousBatchingManager`, for requests that come and go at any time."""

import asyncio
import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from transformers import PreTrainedModel
from transformers.generation.continuous_batching.requests import GenerationOutput

from kvpass.errors import KVPassError
from kvpass.hf.batching.completion import Completion
from kvpass.hf.batching.runner import Runner
from kvpass.hf.batching.settings import BatchSettings, logger, output_of


class _Entry(NamedTuple):
    request_id: str
    streaming: bool
    record_timestamps: bool


class Manager:
    """Any thread may call it. Only its own touches the runner."""

    warmed_up = True  # the model is compiled

    def __init__(self, model: PreTrainedModel, settings: BatchSettings) -> None:
        self.model, self.generation_config = model, settings.config
        self.continuous_batching_config = settings.batching
        self._settings, self._numbers = settings, itertools.count()
        self._changed = threading.Condition()  # guards all that follows
        self._jobs: dict[str, Completion] = {}  # that have neither finished nor been cancelled
        self._entries: dict[Completion, _Entry] = {}  # the same
        self._unstarted: deque[Completion] = deque()
        self._cancelled: list[Completion] = []
        self._results: OrderedDict[str, deque[GenerationOutput]] = OrderedDict()
        self._handlers: dict[str, Callable[[GenerationOutput], object]] = {}
        self._pausers: list[int] = []
        self._thread: threading.Thread | None = None
        self._is_stepping = self._is_stopping = self._is_aborting = self._must_check_model = False

    def warmup(self) -> None:
        pass

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self) -> None:
        with self._changed:
            if not self.is_running():
                self._is_stopping = self._is_aborting = False
                self._thread = threading.Thread(target=self._run, name="kvpass batches")
                self._thread.start()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,  # the model keeps its KV cache in any case
        hard_stop: bool = False,
    ) -> None:
        """It first finishes the requests that it has. With `hard_stop`, or after Ctrl-C, they fail."""
        with self._changed:
            if threading.get_ident() in self._pausers:
                raise RuntimeError("A manager cannot stop while it is paused. Leave the pause first.")
            self._is_stopping |= self.is_running()
            self._is_aborting |= hard_stop
            self._changed.notify_all()
        if block:
            self.join(timeout=timeout)

    def join(self, stop_trigger_time: float = 0, timeout: float | None = None) -> None:
        try:
            # An interrupted Thread.join takes the thread for dead.
            with self._changed:
                self._changed.wait_for(lambda: not self.is_running(), timeout)
        except KeyboardInterrupt:
            self._is_aborting = True
            raise

    def destroy(self) -> None:
        self.stop()

    @contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        """No step runs within it, so the model may be changed. It releases no memory."""
        if not self.is_running():
            raise RuntimeError("The manager is not running. Call start() first.")
        self._pausers.append(thread := threading.get_ident())
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._is_stepping)
            yield 0 if release_memory else None
        finally:
            with self._changed:
                self._pausers.remove(thread)
                self._must_check_model = True
                self._changed.notify_all()

    def add_request(
        self,
        input_ids: list[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **settings: Any,  # cache_salt, temperature, top_k and top_p
    ) -> str | None:
        with self._changed:
            if self._is_stopping:
                logger.warning("kvpass: the manager has been stopped, so a request is dropped.")
                return None
            name = f"req_{next(self._numbers)}" if request_id is None else request_id
            if name in self._jobs:
                raise KVPassError(f"The request {name!r} has not finished. Give this one another id.")
            jobs = self._settings.completions(name, input_ids, max_new_tokens, eos_token_id, **settings)
            self._jobs |= jobs
            self._entries |= {job: _Entry(own, streaming, record_timestamps) for own, job in jobs.items()}
            self._unstarted += jobs.values()
            self._must_check_model = True
            self._changed.notify_all()
        return name

    def add_requests(self, inputs: list[list[int]], *args: Any, **kwargs: Any) -> list[str | None]:
        with self._changed:
            return [self.add_request(input_ids, None, *args, **kwargs) for input_ids in inputs]

    def cancel_request(self, request_id: str) -> None:
        """It gives no more results."""
        with self._changed:
            if job := self._jobs.get(request_id):
                self._forget(job)
                self._cancelled.append(job)
                self._changed.notify_all()

    def get_result(
        self, request_id: str | None = None, timeout: float | None = None
    ) -> GenerationOutput | None:
        """None after the timeout, or if the manager is not running and has none left."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_result(request_id) or not self.is_running(), timeout)
            if not self._has_result(request_id):
                return None
            name = next(iter(self._results)) if request_id is None else request_id
            if len(results := self._results.pop(name)) > 1:
                self._results[name] = results
            return results.popleft()

    def __iter__(self) -> Iterator[GenerationOutput]:
        return iter(self.get_result, None)

    def request_id_iter(self, request_id: str) -> Iterator[GenerationOutput]:
        def is_settled() -> bool:
            return request_id in self._results or request_id not in self._jobs or not self.is_running()

        while True:
            with self._changed:
                self._changed.wait_for(is_settled)
                if (result := self.get_result(request_id, timeout=0)) is None:
                    return
            yield result

    def register_result_handler(
        self, request_id: str, callback: Callable[[GenerationOutput], object]
    ) -> None:
        """The request's results then go to the callback, on the running event loop."""
        loop = asyncio.get_running_loop()
        self._handlers[request_id] = lambda result: loop.call_soon_threadsafe(callback, result)

    def _has_result(self, request_id: str | None) -> bool:
        return bool(self._results) if request_id is None else request_id in self._results

    def _run(self) -> None:
        runner = Runner(self.model, self._settings.max_running)
        try:
            while self._await_work(runner):
                try:
                    self._step(runner)
                except Exception as error:  # as when the model has changed, and strict=True refuses it
                    self._fail_all(runner, error)
        finally:
            with self._changed:
                self._thread, self._is_stopping, self._is_stepping = None, True, False
                self._fail_all(
                    runner, KVPassError("The manager was stopped before the request had finished.")
                )

    def _await_work(self, runner: Runner) -> bool:
        def has_work() -> bool:
            return bool(self._jobs) or runner.is_busy

        with self._changed:
            self._is_stepping = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._pausers and (has_work() or self._is_stopping))
            while self._cancelled:
                runner.cancel(self._cancelled.pop())
            self._is_stepping = True
            return has_work() and not self._is_aborting if self._is_stopping else True

    def _step(self, runner: Runner) -> None:
        with self._changed:
            must_check, self._must_check_model = self._must_check_model, False
            arrived = len(self._unstarted)  # later ones need a later look at the model
        if must_check:
            runner.follow_model()
        while arrived and runner.has_room:
            arrived -= 1
            if (job := self._unstarted.popleft()) in self._entries:
                runner.add(job)
        for job, had in runner.step():
            if job.is_finished:
                runner.record([job], job.created_at, job.steps - 1)
            self._deliver(job, had)

    def _fail_all(self, runner: Runner, error: Exception) -> None:
        with self._changed:
            self._changed.notify_all()
            runner.withdraw()
            self._unstarted.clear()
            for job in list(self._entries):
                job.end(error)
                self._deliver(job, len(job.tokens))

    def _deliver(self, job: Completion, had: int) -> None:
        """A stream gets a result for each token, however many a step gave it."""
        with self._changed:
            if (entry := self._entries.get(job)) is None:
                return
            name, end = entry.request_id, len(job.tokens) + (job.finish_reason is None)
            counts = [*(range(had + 1, end) if entry.streaming else ()), *[None] * job.is_finished]
            for result in (output_of(name, job, entry.record_timestamps, count) for count in counts):
                if handler := self._handlers.get(name):
                    with suppress(RuntimeError):  # its loop has closed
                        handler(result)
                else:
                    self._results.setdefault(name, deque()).append(result)
            if job.is_finished:
                self._forget(job)

    def _forget(self, job: Completion) -> None:
        name = self._entries.pop(job).request_id
        del self._jobs[name]
        self._handlers.pop(name, None)
