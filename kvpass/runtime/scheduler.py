"""Decides what goes into each step, and takes its results. When KV runs out, the youngest give way."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence

from torch import Tensor

from kvpass.kernels.step import BLOCK_SIZE, blocks_for
from kvpass.runtime.batch import Batch, first_wanted
from kvpass.runtime.cache.budget import Shortage
from kvpass.runtime.cache.capacity import fits_alone, out_of_room
from kvpass.runtime.cache.lookup import Lookup
from kvpass.runtime.draft import Draft, VerifiedDraft
from kvpass.runtime.policy import Policy
from kvpass.runtime.request import Request


class Scheduler:
    """A request is queued from its arrival until it is ready. It keeps its KV until it is removed."""

    def __init__(self, lookup: Lookup, step_tokens: int) -> None:
        self.arrivals: deque[Request] = deque()  # any thread may append
        self.preemptions = self.resets = 0
        self._lookup, self._cache, self._step_tokens = lookup, lookup.cache, step_tokens
        self._waiting: OrderedDict[Request, None] = OrderedDict()  # with no KV
        self._running: dict[Request, None] = {}
        self._is_full = False  # from a shortage until a request leaves
        self._drafts_overflowed = False

    def __contains__(self, request: Request) -> bool:
        return request in self._running or request in self._waiting

    @property
    def is_empty(self) -> bool:
        return not (self._cache.sequences or self._waiting)

    def schedule(self, policy: Policy) -> Batch:
        batch = Batch({})
        if self._take_arrivals():
            if self._waiting:
                self._admit(policy)
            for request, count in list(policy.shares(self._running, self._step_tokens)):
                if request.prefill:
                    batch.prefills[request] = request.prefill.schedule(count)
                elif request in self._running:
                    self._add_tokens(batch, request, count)
            if batch.ends and not (batch.prefills or self._drafts_overflowed):
                self._add_drafts(batch)
        return batch

    def commit(self, batch: Batch, logits: Tensor) -> None:
        """The logits may be overwritten afterwards."""
        # A draft token whose KV overflows can spoil its neighbours' sums, so the step is repeated without.
        rows, row = logits.shape[0], 0
        self._drafts_overflowed = bool(batch.drafts and rows > len(batch.ends) and logits[:, 0].isnan().any())
        if self._drafts_overflowed:
            for request in batch.ends if self._cache.recurrent else ():  # their states have gone on
                self._preempt(request)
            return
        for request, end in batch.ends.items():
            start, draft = first_wanted(request, end), batch.drafts.get(request)
            if request.on_logits and max(start, request.logits_from) < end:
                scored = slice(row, row + end - start)
                request.on_logits(start, logits[scored], batch.hidden[0][scored] if batch.hidden else None)
                request.logits_from = end
            row += end - start
            self._cache.advance(request, end)
            if end < len(request.tokens):
                continue
            nodes = len(draft.tokens) if draft else 1
            own = (logits if nodes == rows else logits[row - 1 : row - 1 + nodes]).clone()
            request.hidden = batch.hidden[0][row - 1 : row - 1 + nodes] if batch.hidden else None
            request.steps += request.logits is not None
            request.logits, row = own if nodes == 1 else own[:1], row + nodes - 1
            request.verified = VerifiedDraft(draft, end - 1, own) if draft else None
            del self._running[request]
        for request, own_rows in batch.prefills.items():
            assert request.prefill
            request.prefill.commit(own_rows)
        for proposer, requests in batch.proposers.items():
            proposer.observe(requests, was_alone=len(requests) == len(batch.ends))
        # Last, as their owners then go on with them.
        for request in batch.ends:
            request.is_ready = request not in self._running

    def remove(self, requests: Iterable[Request], keep: bool = True) -> None:
        self._take_arrivals()
        for request in requests:
            self._running.pop(request, None)
            self._waiting.pop(request, None)
            self._cache.release(request, keep)
        self._is_full = False

    def _preempt(self, request: Request) -> None:
        """Its KV stays cached until the room is needed. What is lost is computed again."""
        self.preemptions += request.logits is not None
        self._cache.release(request)
        if request in self._running:
            del self._running[request]
            self._waiting[request] = None
            self._waiting.move_to_end(request, last=False)

    def make_room(self, requests: Sequence[Request]) -> None:
        """Ends all drafts. With none, it preempts an eighth of these: the ready and the youngest first."""
        has_drafts = any(request.verified for request in self._cache.sequences)
        self._end_drafts()
        ranked = (
            [] if has_drafts else sorted(requests, key=lambda request: (request.is_ready, request.arrival))
        )
        for request in ranked[len(ranked) * 7 // 8 :]:
            self._preempt(request)
        self._is_full = False

    def reset(self, keep: bool) -> None:
        """Resets the cache too. Whoever still waits for logits has to `requeue`."""
        self._running, self._waiting, self._is_full = {}, OrderedDict(), False
        self.resets += 1
        self._cache.reset(keep)
        if not keep:
            self._lookup.forget()

    def requeue(self, requests: Iterable[Request]) -> bool:
        """Those that a reset has dropped. Returns whether there were any."""
        self.arrivals.extend(lost := [r for r in requests if not (r.is_ready or r in self)])
        return bool(lost)

    def _take_arrivals(self) -> bool:
        """False if one is refused, so that its owner hears of that before any work is done."""
        is_sound = True
        while self.arrivals:
            request = self.arrivals.popleft()
            self._cache.keep_draft(request)
            request.before_scheduling(self._cache)
            if not request.pending:
                request.is_ready = True
            elif request in self._cache.sequences:
                self._running[request] = None
            elif fits_alone(self._cache, request, len(request.tokens)):
                self._waiting[request] = None
            else:
                self._refuse(request)
                is_sound = False
        return is_sound

    def _admit(self, policy: Policy) -> None:
        cache, room = self._cache, self._step_tokens - sum(request.pending for request in self._running)
        admitted: list[Request] = []
        for seen, request in enumerate(self._waiting):
            if (self._is_full and cache.sequences) or (room <= 0 and not policy.admits_eagerly):
                break
            if seen - len(admitted) >= self._step_tokens:  # so many had better wait
                break
            if self._had_better_wait(request):
                continue
            try:
                self._lookup.attach(request)
            except Shortage:
                cache.release(request, keep=False)
                self._is_full = True
                if cache.sequences:
                    break
                self._refuse(request)
            else:
                self._running[request], self._is_full = None, False
                room -= request.pending
            admitted.append(request)
        for request in admitted:
            del self._waiting[request]

    def _had_better_wait(self, request: Request) -> bool:
        if not (self._running and request.shared_tokens) or self._cache.fingerprint is None:
            return False
        return self._lookup.had_better_wait(request, self._running)

    def _allocate(self, request: Request, end: int) -> None:
        try:
            self._cache.allocate(request, end, len(request.tokens))
        except Shortage:
            self._end_drafts()
            self._cache.allocate(request, end, len(request.tokens))

    def _end_drafts(self) -> None:
        """Their room goes first. Their requests compute again what they lose."""
        for request in self._cache.sequences:
            self._cache.keep_draft(request)
            for group in self._cache.groups:
                group.shrink(request)

    def _add_tokens(self, batch: Batch, request: Request, count: int) -> None:
        """As many as have room. If none has, it waits for the older requests, or preempts the youngest."""
        cache, start = self._cache, request.computed
        end = request.overlay.step_end(start, start + count)
        while request not in batch.ends:
            try:
                self._allocate(request, end)
                batch.ends[request] = end
            except Shortage:
                if (
                    start
                    < (fewer := request.overlay.step_end(start, (end - 1) // BLOCK_SIZE * BLOCK_SIZE))
                    < end
                ):
                    end = fewer
                    continue
                self._is_full = True
                others = (other for other in cache.sequences if other is not request)
                youngest = max(others, key=lambda other: other.arrival, default=None)
                if youngest is None or not fits_alone(cache, request, len(request.tokens)):
                    return self._refuse(request)
                if youngest.arrival < request.arrival:
                    return None
                self._preempt(youngest)
                batch.ends.pop(youngest, None)
                batch.prefills.pop(youngest, None)
        return None

    def _refuse(self, request: Request) -> None:
        self._running.pop(request, None)
        self._cache.release(request)
        request.error, request.is_ready = out_of_room(self._cache, [request]), True

    def _add_drafts(self, batch: Batch) -> None:
        for request in batch.ends:
            # A step with a prompt in it is bound by arithmetic, so draft tokens would not come cheap.
            if request.logits is None or request.pending > 1:
                batch.proposers.clear()
                return
            if request.proposer:
                batch.proposers.setdefault(request.proposer, []).append(request)
        for proposer, requests in batch.proposers.items():
            for request, draft in zip(requests, proposer.propose(requests), strict=False):
                batch.drafts[request] = self._with_room(request, draft)

    def _with_room(self, request: Request, draft: Draft) -> Draft:
        """A draft's KV evicts nothing. Short of its block's last slot it needs no more room."""
        length, nodes = len(request.tokens), len(draft.tokens)
        try:
            self._cache.allocate(request, length - 1 + nodes, evicts=False)
        except Shortage:
            nodes = max(1, min(nodes, blocks_for(length) * BLOCK_SIZE - length))
        for group in self._cache.groups:
            nodes = group.fit_draft(request, nodes)
        return draft.cut(nodes)
