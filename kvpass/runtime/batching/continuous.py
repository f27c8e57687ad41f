"""Continuous batching: jobs join and leave at every step, and the youngest give way when KV runs out."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from kvpass.errors import OutOfRoom
from kvpass.kernels.cpu.threads import torch_on_the_same_threads
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.batching.batcher import Batcher, Job
from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request
from kvpass.runtime.scheduler import lightest
from kvpass.runtime.speculation.speculator import Speculator

# Of prompts, in a CPU's step, which streams and newcomers wait for. With fewer, memory would bound prefill.
PROMPT_TOKENS_AMONG_STREAMS = 128
# Attention makes a token this much further into its text cost about one first token more.
_DEPTH_PER_COST, _MOST_COST = 2048, 4
_UNREADY_SECONDS = 0.001


class ContinuousBatcher(Batcher):
    def __init__(
        self,
        request_for: Callable[[Job], Request],
        engine: Engine,
        speculator: Speculator | None,
        most_running: int,
    ) -> None:
        super().__init__(most_running, engine.longest_text(), engine.decoder.vocabulary)
        self._request_for, self._engine, self._speculator = request_for, engine, speculator
        self._requests: dict[Job, Request] = {}  # a paused job keeps its own, with no KV
        self._seats = most_running  # fewer from a shortage until a job ends
        with engine.exclusive() as cache:
            self.budget = cache.budget

    @torch_on_the_same_threads()
    def advance(self) -> None:
        for job in self._drop_cancelled():
            self._requests.pop(job, None)
            self._seats = self.most_running
        for job in [job for job in self.running if job.is_cancelled]:
            self._end(job)
        while self.waiting and len(self.running) < self._seats:
            self._seat(self.waiting.popleft())
        self._share_seats()
        # Scoring comes last, so that a newcomer waits for one such step at most.
        self._attempt(self._step)
        self._attempt(self._score_some)

    def _attempt(self, step: Callable[[], list[Job]]) -> None:
        """`step` returns the jobs that may have new logits."""
        try:
            stepped = step()
        except OutOfRoom as error:
            self._make_room(error)
        except Exception as error:
            for job in self.running.copy():
                self._end(job, error)
        else:
            for job in stepped:
                self._hand_out(job)

    def _share_seats(self) -> None:
        """A client that has no seat takes one from the client with the most, if that has several."""
        if not self.waiting:
            return
        seats = Counter(job.client for job in self.running)
        for job in self.waiting.copy():
            if seats and not seats[job.client] and seats[richest := max(seats, key=seats.__getitem__)] > 1:
                self.waiting.remove(job)
                self._pause(next(other for other in reversed(self.running) if other.client == richest))
                self._seat(job)
                seats.update({richest: -1, job.client: 1})

    def _seat(self, job: Job) -> None:
        if job not in self._requests:
            try:
                request = self._request_for(job)
            except Exception as error:
                job.end(error)
                return
            if job.scores_prompt:
                request.is_private, request.seeks_chunks = True, False
            if job.client and not job.salt:
                # Borrowed KV would carry all that stood before it in another client's text.
                request.client, request.seeks_chunks = job.client, False
            self._requests[job] = request
        self.running.append(job)

    def _step(self) -> list[Job]:
        jobs = [job for job in self.running if not self._is_scoring(job) and job.is_ready()]
        if self.running and not (jobs or any(map(self._is_scoring, self.running))):
            time.sleep(_UNREADY_SECONDS)
        requests = [self._requests[job] for job in jobs]
        decoding = sum(bool(r.computed and (r.verified or r.pending == 1)) for r in requests)
        if self._speculator and 0 < decoding == len(requests):
            self._speculator.run(requests)
        elif requests:
            depth = max((request.computed for request in requests if request.pending > 1), default=0)
            room = decoding + _prompt_tokens(depth)
            self._engine.step(requests, room if self._has_short_steps else self._engine.decoder.step_tokens)
        return jobs

    @property
    def _has_short_steps(self) -> bool:
        """Streamed weights take as long to read for few tokens as for many."""
        decoder = self._engine.decoder
        return decoder.kv.device.type == "cpu" and not decoder.streamed.bytes_a_step

    def _is_scoring(self, job: Job) -> bool:
        request = self._requests[job]
        return job.scores_prompt and request.logits is None and request.pending > 1

    def _score_some(self) -> list[Job]:
        if scoring := {self._requests[job]: job for job in self.running if self._is_scoring(job)}:
            # The lightest, so that it waits for no long one, and the oldest, so that none starves.
            for request in dict.fromkeys((lightest(list(scoring)), next(iter(scoring)))):
                self._score(scoring[request])
        return []

    def _score(self, job: Job) -> None:
        request = self._requests[job]
        decoder, start = self._engine.decoder, request.computed
        # With quantised KV there may be room for only one open block.
        most = (
            BLOCK_SIZE - start % BLOCK_SIZE if decoder.kv.block_bytes[True] else PROMPT_TOKENS_AMONG_STREAMS
        )
        if self._has_short_steps:
            most = min(most, _prompt_tokens(start))
        wanted = range(start, start + min(most, decoder.step_tokens, request.pending - 1))
        job.score(wanted.start, self._engine.logits_at([request], wanted))

    def _hand_out(self, job: Job) -> None:
        """Gives the job every token that the step has settled: more than one, where a draft was right."""
        request = self._requests[job]
        if request.pending:
            return
        job.reused_tokens = request.reuse.tokens if request.reuse else 0
        try:
            if len(request.tokens) == len(job.prompt):
                self._publish(request)
            while (
                request.logits is not None
                and (token := job.choose(request.logits[: self.vocabulary])) is not None
            ):
                request.tokens.append(token)
                if not (self._speculator and job.is_ready() and self._speculator.follow([request])):
                    return
            if len(request.tokens) > len(job.prompt):
                self._publish(request)
        except Exception as error:
            self._end(job, error)
        else:
            self._end(job)

    def _publish(self, request: Request) -> None:
        """A whole prompt, and then the whole of it with its reply, is what other clients may find."""
        if request.client:
            with self._engine.exclusive() as cache:
                cache.publish(request)

    def _make_room(self, error: OutOfRoom) -> None:
        if len(self.running) == 1:
            self._end(self.running[0], error)
            return
        self._pause(self.running[-1])
        self._seats = len(self.running)

    def _pause(self, job: Job) -> None:
        """Its KV stays in the cache until the room is needed. What is lost is computed again."""
        self.pauses += self._requests[job].logits is not None
        self._let_go(job)
        self.waiting.appendleft(job)

    def _end(self, job: Job, error: Exception | None = None) -> None:
        self._let_go(job)
        del self._requests[job]
        self._seats = self.most_running
        job.end(error)

    def _let_go(self, job: Job) -> None:
        self.running.remove(job)
        # If the bookkeeping is interrupted, as when the machine has no memory left, the engine rebuilds it.
        with suppress(Exception):
            self._engine.release([self._requests[job]])
        with suppress(Exception):
            if self._speculator:
                self._speculator.finish([self._requests[job]])


def _prompt_tokens(depth: int) -> int:
    """For a step that takes about as long at any depth."""
    return PROMPT_TOKENS_AMONG_STREAMS // min(1 + depth // _DEPTH_PER_COST, _MOST_COST)
