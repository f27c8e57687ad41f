"""Runs completions on a model as it is now."""

import functools
import time
from collections.abc import Callable, Iterable

import torch
from transformers import PreTrainedModel

from kvpass.errors import KVPassError, Unsupported
from kvpass.hf.batching.completion import Completion
from kvpass.hf.optimized import OptimizedGenerate
from kvpass.hf.original_batcher import OriginalBatcher
from kvpass.hf.progress import Progress
from kvpass.reporting import Call
from kvpass.runtime.batching.batcher import Batcher
from kvpass.runtime.engine import Engine
from kvpass.runtime.parallel.ranks import ALONE, Ranks
from kvpass.runtime.parallel.setup import ranks_for
from kvpass.weights.dispatched import device_of


def optimized(model: PreTrainedModel) -> OptimizedGenerate | None:
    """As it is now: a manager may outlive `restore`, or another `optimize`."""
    generate = vars(model).get("generate")
    return generate if isinstance(generate, OptimizedGenerate) else None


def ranks_of(model: PreTrainedModel) -> Ranks:
    return ranks_for(generate.options) if (generate := optimized(model)) else ALONE


class Runner:
    """For one thread. It takes few more jobs than run, so that a step's cost does not grow with the rest.

    Several ranks must use theirs within `together`, for the same jobs.
    """

    def __init__(self, model: PreTrainedModel, max_running: int) -> None:
        self._model, self._max_running = model, max_running
        self._generate: OptimizedGenerate | None = None
        self._engine: Engine | None = None
        self._batchers: list[Batcher] = []  # the last runs the original code
        self._jobs: dict[Completion, int] = {}  # how many tokens each had after the latest step
        self._ranks = ranks_of(model)
        self._decode_steps = 0

    @property
    def has_room(self) -> bool:
        return len(self._jobs) < 2 * self._max_running

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs) or any(any(batcher.load) for batcher in self._batchers)

    def run(self, jobs: Iterable[Completion], on_end: Callable[[Completion], object]) -> int:
        """Returns how many steps went on with a reply. Whatever it raises, it leaves no KV held."""
        unstarted = iter(jobs)
        self.follow_model()
        try:
            while True:
                while self.has_room and (job := next(unstarted, None)):
                    self.add(job)
                if not self.is_busy:
                    return self._decode_steps
                for job, _ in self.step():
                    if job.is_finished:
                        on_end(job)
        finally:
            self.withdraw()

    def follow_model(self) -> None:
        """If the model has changed, the jobs go on from their tokens, with none of their KV."""
        generate = optimized(self._model)
        engine = generate.current_engine() if generate else None
        if self._batchers and (generate, engine) == (self._generate, self._engine):
            return
        plain = functools.partial(type(self._model).generate, self._model)
        original = generate.replaced or plain if generate else self._model.generate
        batchers = [generate.batcher(self._max_running)] if generate and engine else []
        # What the engine declines depends on the text's length, which padding would change.
        batchers.append(OriginalBatcher(self._model, original, 1 if engine else self._max_running))
        jobs = self.withdraw()
        self._generate, self._engine, self._batchers = generate, engine, batchers
        for job in jobs:
            self.add(job)

    def add(self, job: Completion) -> None:
        if not job.tokens:
            job.started_at = job.ended_at = time.perf_counter()
        self._jobs[job], job.ranks = len(job.tokens), self._ranks
        try:
            self._batchers[0].check(job.prompt_ids)
        except KVPassError as error:
            job.error = error
        self._enqueue(job, self._batchers[0])

    def cancel(self, job: Completion) -> None:
        job.is_cancelled = True
        self._jobs.pop(job, None)

    def withdraw(self) -> list[Completion]:
        """Lets go of all jobs and their KV, and returns them."""
        jobs = list(self._jobs)
        for job in jobs:
            self.cancel(job)
        while self.is_busy:
            self.step()
        return jobs

    @torch.no_grad()
    def step(self) -> list[tuple[Completion, int]]:
        """The jobs that have new tokens or have finished, each with how many tokens it had before."""
        # transformers runs a batch on a thread of its own, where the caller's autocast does not reach.
        with torch.autocast(device_of(self._model).type, enabled=False):
            for batcher in self._batchers:
                if any(batcher.load):
                    batcher.advance()
        for job in [job for job in self._jobs if isinstance(job.error, Unsupported)]:
            self._fall_back(job)
        news = [(job, had) for job, had in self._jobs.items() if job.is_finished or len(job.tokens) > had]
        self._decode_steps += any(had for _, had in news)
        for job, _ in news:
            job.steps, self._jobs[job] = job.steps + 1, len(job.tokens)
            if job.is_finished:
                del self._jobs[job]
        return news

    def record(self, jobs: list[Completion], started: float, steps: int) -> None:
        """Makes these the report's latest call."""
        if not self._generate:
            return
        prompt_tokens, new = sum(len(job.prompt_ids) for job in jobs), sum(len(job.tokens) for job in jobs)
        if not self._engine:
            self._generate.record(Call.on_original_code(prompt_tokens, new, started))
            return
        firsts = [job.timestamps[0] for job in jobs if job.tokens]
        progress = Progress(jobs, prompt_tokens, new, steps=steps, first_tokens=len(firsts))
        progress.first_token_at = min(firsts, default=time.perf_counter())
        longest = max(jobs, key=lambda job: len(job.tokens))
        self._generate.record(progress.call(started, (len(longest.tokens) - 1) / max(1, longest.steps - 1)))

    def _enqueue(self, job: Completion, batcher: Batcher) -> None:
        if not job.is_finished:
            job.prepare(batcher.longest_text)
            batcher.waiting.append(job)

    def _fall_back(self, job: Completion) -> None:
        assert self._generate
        try:
            self._generate.note_fallback(str(job.error), "that request runs on the original code")
            job.error = None
        except Unsupported as refusal:
            job.error = refusal
        self._enqueue(job, self._batchers[-1])
