"""Continuous batching: jobs join and leave at every step."""

import functools
import time
from abc import abstractmethod
from collections import Counter
from contextlib import suppress

from torch import Tensor

from kvpass.errors import OutOfRoom
from kvpass.kernels.cpu.threads import torch_on_the_same_threads
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.batching.batcher import Batcher, Job, Load
from kvpass.runtime.batching.fair_share import FairShare
from kvpass.runtime.cache.capacity import longest_text
from kvpass.runtime.draft import Proposer
from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request

_UNREADY_SECONDS = 0.001
# A longer queue is gone through only now and then, so that a step's cost does not grow with it.
_SHORT_QUEUE, _QUEUE_SECONDS = 512, 0.1


class ContinuousBatcher(Batcher):
    def __init__(
        self,
        engine: Engine,
        proposer: Proposer | None,
        max_running: int,
    ) -> None:
        decoder, end = engine.decoder, engine.decoder.positions.end
        # Within `serving`, ranks agree on their limit and their caches.
        with engine.serving([]), engine.exclusive() as cache:
            longest = longest_text(
                cache, end if decoder.plan.serves(end) else decoder.plan.stable_length or end
            )
        super().__init__(max_running, longest, decoder.vocabulary)
        self._engine, self._proposer, self._cache = engine, proposer, cache
        self.budget = cache.budget
        # Streamed weights take as long to read for few tokens as for many.
        self._policy = FairShare(decoder.kv.device.type == "cpu" and not decoder.streamed.bytes_a_step)
        self._requests: dict[Job, Request] = {}  # a paused job keeps its own, with no KV
        self._queue_read_at, self._resets = 0.0, engine.scheduler.resets

    @abstractmethod
    def request_for(self, job: Job) -> Request: ...

    @property
    def load(self) -> Load:
        with_kv = sum(self._requests.get(job) in self._cache.sequences for job in self.running.copy())
        return Load(with_kv, len(self.running) + len(self.waiting) - with_kv)

    @torch_on_the_same_threads()
    def advance(self) -> None:
        for job in [job for job in self.running if job.is_cancelled]:
            self._end(job)
        if (
            reads_queue := len(self.waiting) <= _SHORT_QUEUE
            or time.monotonic() > self._queue_read_at + _QUEUE_SECONDS
        ):
            self._queue_read_at = time.monotonic()
            for job in self._drop_cancelled():
                self._requests.pop(job, None)
        while self.waiting and len(self.running) < self.max_running:
            self.start(self.waiting.popleft())
        if reads_queue and self.waiting:
            self._share_between_clients()
        self._step()
        for job in self.running.copy():
            self._hand_out(job)

    def _step(self) -> None:
        requests, scheduler = [self._requests[job] for job in self.running], self._engine.scheduler
        preemptions = scheduler.preemptions
        try:
            # After a reset the engine requeues only when nothing can run, which arrivals may prevent.
            if self._resets != scheduler.resets:
                self._resets = scheduler.resets
                with self._engine.exclusive():
                    scheduler.requeue(requests)
            has_run = not all(r.is_ready for r in requests) and self._engine.step(requests, self._policy)
            if requests and not has_run:
                time.sleep(_UNREADY_SECONDS)
        except OutOfRoom:
            pass  # it is one request's error
        except Exception as error:
            for job in self.running.copy():
                self._end(job, error)
        self.pauses += scheduler.preemptions - preemptions

    def _share_between_clients(self) -> None:
        """A client with no running job displaces one of the client with the most, if that has several."""
        counts = Counter(job.client for job in self.running)
        for job in self.waiting.copy():
            if counts and not counts[job.client] and counts[most := max(counts, key=counts.__getitem__)] > 1:
                self.waiting.remove(job)
                paused = next(other for other in reversed(self.running) if other.client == most)
                self.pauses += self._requests[paused].logits is not None
                self._remove(paused)
                self.waiting.appendleft(paused)
                self.start(job)
                counts.update({most: -1, job.client: 1})

    def start(self, job: Job) -> None:
        try:
            request = self._requests[job] = self._requests.get(job) or self._new_request(job)
            self._engine.add([request])
            self.running.append(job)
        except Exception as error:
            self._requests.pop(job, None)
            job.end(error)

    def _new_request(self, job: Job) -> Request:
        request = self.request_for(job)
        request.proposer, request.draws = self._proposer, job.draws
        if job.scores_prompt:
            request.shared_tokens, request.allows_chunks = 0, False
            request.logits_from, request.on_logits = 0, functools.partial(_score, job)
        if job.client and not job.salt:
            # Borrowed KV would carry all that stood before it in another client's text.
            request.client, request.allows_chunks = job.client, False
        return request

    def _hand_out(self, job: Job) -> None:
        """Gives the job every token that is settled: more than one, where a draft was right."""
        request = self._requests[job]
        try:
            while request.is_ready and (request.error or job.is_ready()):
                if request.error or request.logits is None:
                    return self._end(job, request.error)
                job.reuse = request.reuse
                if is_prompt := len(request.tokens) == len(job.prompt):
                    self._publish(request)
                if (token := job.choose(request.logits[0, : self.vocabulary])) is None:
                    if not is_prompt:
                        self._publish(request)
                    return self._end(job)
                request.tokens.append(token)
                self._engine.add([request])
                if not (request.is_ready or self._takes_forced_tokens(job, request)):
                    return self._end(job)
        except Exception as error:
            self._end(job, error)
        return None

    def _takes_forced_tokens(self, job: Job, request: Request) -> bool:
        """Drafts that cannot be wrong, so the next step computes them all. False if the text ends."""
        while (logits := job.logits_if_forced()) is not None:
            if (token := job.choose(logits)) is None:
                return False
            request.tokens.append(token)
        return True

    def _publish(self, request: Request) -> None:
        """A whole prompt, and then the whole of it with its reply, is what other clients may find."""
        length = len(request.tokens)
        if (
            request.client
            and self._cache.keeps_parts
            and length % BLOCK_SIZE
            and length <= request.shared_tokens
        ):
            with self._engine.exclusive() as cache:
                cache.keep_draft(request)
                is_shared = not request.pending and cache.parent_of(request, length // BLOCK_SIZE)
                if is_shared and cache.fork(request, copy := request.twin()):
                    cache.release(copy, is_whole=True)

    def _end(self, job: Job, error: Exception | None = None) -> None:
        self._remove(job)
        del self._requests[job]
        job.end(error)

    def _remove(self, job: Job) -> None:
        self.running.remove(job)
        # If the bookkeeping is interrupted, as when the machine has no memory left, the engine rebuilds it.
        with suppress(Exception):
            self._engine.remove([self._requests[job]])


def _score(job: Job, start: int, logits: Tensor, _: Tensor | None) -> None:
    """The prompt's last position goes to `choose`."""
    if (count := len(job.prompt) - 1 - start) > 0:
        job.score(start, logits[:count])
