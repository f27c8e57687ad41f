"""The loop under every caller: admit requests, build a flat step, run it, hand out the logits.

Only scoring chooses its own steps, as it wants logits that no token is chosen from.
"""

import dataclasses
import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, product

import torch
from torch import Tensor

from kvpass.errors import KVPassError, OutOfRoom
from kvpass.kernels.cpu.threads import torch_on_the_same_threads
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache import lookup
from kvpass.runtime.cache.budget import Shortage
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.shortage import explain_shortage
from kvpass.runtime.chunks.blending import Blender
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.draft import Draft, Verified
from kvpass.runtime.out_of_memory import reporting_memory
from kvpass.runtime.parallel.drafts import leaders_drafts
from kvpass.runtime.position_table import MOST_POSITIONS
from kvpass.runtime.request import Request
from kvpass.runtime.scheduler import Batch, Scheduler
from kvpass.system import forks
from kvpass.system.debug import OpTimes


class Engine:
    """Safe for several threads. No user code runs while its lock is held."""

    def __init__(self, decoder: Decoder, cache: PrefixCache, blender: Blender | None = None) -> None:
        self.decoder = decoder
        self.name = secrets.token_hex(16)  # that no other engine has; a fork's copy is the same one
        self.ranks = decoder.ranks
        self.disk = cache.disk
        self._cache = cache
        self._blender = blender
        self._scheduler = Scheduler(decoder.step_tokens)
        self._lock = forks.new_lock()
        self._torn = False  # the bookkeeping was interrupted, perhaps half done
        forks.repair_in_child(self, Engine._forget_other_threads)

    def _forget_other_threads(self) -> None:
        """Their requests would hold blocks for ever. Those that go on compute again what they lose."""
        self._torn |= bool(self._cache.requests)

    @contextmanager
    def exclusive(self) -> Iterator[PrefixCache]:
        """The cache, in good order, for the caller alone."""
        # Always inference mode, as tensors made in it cannot be written outside it.
        with self._lock, torch.inference_mode(), reporting_memory(), torch_on_the_same_threads():
            if self._torn:
                self._scheduler.clear()
                self._cache.repair()
            self._torn = True
            self._cache.storage.order.take_turn()
            self._cache.budget.forget_free_memory()
            yield self._cache
            self._torn = False

    @contextmanager
    def serving(self, requests: Sequence[Request]) -> Iterator[None]:
        """However the block ends, the requests let go of their KV."""
        prompts = [(r.tokens, r.chunk, r.embeddings is not None and r.salt) for r in requests]
        with self.ranks.together("serving prompts", prompts), torch_on_the_same_threads():
            try:
                if self.ranks.count > 1:
                    self._line_up()
                yield
            finally:
                self.release(requests)

    def run(
        self,
        requests: Sequence[Request],
        times: OpTimes | None = None,
        drafts: Mapping[Request, Draft] | None = None,
    ) -> int:
        """Computes the requests' pending tokens and sets their logits. Returns the steps that it ran.

        A draft is verified in the same step if its request has one pending token, as far as memory has room.
        """
        for request in requests:
            self.check(request)
        if self.ranks.count > 1:
            drafts = leaders_drafts(self.ranks, requests, drafts or {})
        steps = 0
        # Another thread's step may have done the work.
        while self._advance(requests, times, None if steps else drafts, is_first=not steps):
            steps += 1
            if not any(request.pending for request in requests):
                break
        return steps

    def step(self, requests: Sequence[Request], room: int) -> None:
        """One step of so many tokens, for checked requests of different users. Some may then have logits."""
        self._advance(requests, None, None, is_first=True, open_room=room)

    def _advance(
        self,
        requests: Sequence[Request],
        times: OpTimes | None,
        drafts: Mapping[Request, Draft] | None,
        is_first: bool,
        open_room: int | None = None,  # as for the scheduler; without it, the requests stand or fall together
    ) -> bool:
        """Runs a step, unless nothing is pending."""
        with self.exclusive() as cache:
            for request in requests if is_first else ():
                cache.settle(request)
                _pass_switch(cache, request)
            while any(request.pending for request in requests):
                try:
                    if is_first and not open_room and not any(request.computed for request in requests):
                        cache.check_room(requests)
                    self._admit(requests, math.inf if open_room else self._scheduler.step_tokens)
                except Shortage as shortage:
                    # Drafts give way. Their requests compute again what they lose.
                    if drafting := [request for request in cache.requests if request.verified]:
                        for request in drafting:
                            cache.settle(request)
                    elif not self._give_up_chunks(requests):
                        self._torn = False
                        raise OutOfRoom(explain_shortage(cache, requests, shortage)) from None
                else:
                    self._run_batch(times, self._with_room(drafts) if drafts else {}, open_room)
                    return True
            return False

    @staticmethod
    def follow(requests: Sequence[Request]) -> bool:
        """If every request's new token was in its verified draft, sets their logits with no step."""
        moves = []
        for request in requests:
            if (verified := request.verified) is None or (node := verified.next_node(request.tokens)) is None:
                return False
            moves.append((request, verified, node))
        for request, verified, node in moves:
            verified.path.append(node)
            request.logits = verified.logits[node]
        return True

    def rewind(self, request: Request, length: int) -> None:
        """Afterwards the request's tokens from `length` on may be changed."""
        with self.exclusive() as cache:
            # A listed block is never written to, so the request has to be looked up again.
            if length < len(request.entries) * BLOCK_SIZE:
                cache.release(request)
            request.computed = min(request.computed, length)

    def fork(self, parent: Request, child: Request) -> None:
        """Gives a new request the KV of one with the same tokens. If there is no room, `run` will say so."""
        child.reuse = parent.reuse  # it is no new prompt
        with self.exclusive() as cache:
            if parent in cache.requests and not parent.pending:
                cache.fork(parent, child)

    def release(self, requests: Sequence[Request], keep: bool = True) -> None:
        with self.exclusive() as cache:
            for request in requests:
                self._scheduler.remove(request)
                cache.release(request, keep=keep)

    def request_for(self, tokens: list[int], salt: str | None = None, is_private: bool = False) -> Request:
        """For a text that will not grow."""
        request, plan = Request(tokens, salt=salt, is_private=is_private), self.decoder.plan
        return (
            request.make_long() if plan.last_position and len(tokens) > (plan.stable_length or 0) else request
        )

    def longest_text(self) -> int:
        """The most tokens that a request can have, if it has the cache to itself."""
        plan, end = self.decoder.plan, self.decoder.positions.end
        with self.exclusive() as cache:
            fitting = cache.most_tokens()
        return min(end, fitting, end if plan.serves(end) else plan.stable_length or end)

    def warm(self, request: Request, pin: bool) -> None:
        with self.serving([request]):
            self.run([request])
            with self.exclusive() as cache:
                cache.release(request, warmed=True)
                if pin:
                    cache.pin(request.tokens, request.salt)

    def score(self, tokens: list[int]) -> Tensor:
        """The logits after every token, with the bits that `run` would give one by one. Nothing is cached."""
        with self.serving(requests := [self.request_for(tokens, is_private=True)]):
            return self.all_logits(requests, len(tokens), torch.float32)[0]

    def all_logits(self, requests: Sequence[Request], count: int, dtype: torch.dtype) -> Tensor:
        """[requests, count, vocabulary], after the last tokens of private requests of one length."""
        for request in requests:
            self.check(request)
        length, most, logits = len(requests[0].tokens), self._scheduler.step_tokens, None
        together, first = max(1, most // length), length - count
        for row, start in product(range(0, len(requests), together), range(0, length, most)):
            group, end = requests[row : row + together], min(start + most, length)
            wanted = range(min(max(start, first), end), end)
            with self.exclusive() as cache:
                part = self._score_step(cache, group, wanted)
                if wanted:
                    part = part.unflatten(0, (len(group), len(wanted)))
                    if logits is None:
                        with torch.inference_mode(False):  # as the caller may write to them
                            logits = part.new_empty(len(requests), count, part.shape[-1], dtype=dtype)
                    logits[row : row + together, wanted.start - first : end - first] = part
        assert logits is not None
        return logits

    def logits_at(self, requests: Sequence[Request], wanted: range) -> Tensor:
        """One step, which takes each request from where it is to the end of these positions."""
        with self.exclusive() as cache:
            return self._score_step(cache, requests, wanted).clone()

    def _score_step(self, cache: PrefixCache, requests: Sequence[Request], wanted: range) -> Tensor:
        """The next step may overwrite these logits."""
        try:
            for request in requests:
                if request not in cache.requests:
                    cache.attach(request)
                cache.reserve(request, len(request.tokens))
                cache.open_up_to(request, wanted.stop)
        except Shortage as shortage:
            self._torn = False
            raise OutOfRoom(explain_shortage(cache, requests, shortage)) from None
        # From the start again, if the cache was cleared under it.
        step = Batch([(request, wanted.stop) for request in requests], {}).step()
        rows = [row for end in accumulate(step.lengths) for row in range(end - len(wanted), end)]
        logits = self.decoder(dataclasses.replace(step, wanted=rows), None, True)  # in place
        for request in requests:
            cache.advance(request, wanted.stop)
        return logits

    def clear(self) -> None:
        """Requests that are running compute their KV again."""
        with self.exclusive() as cache:
            self._scheduler.clear()
            cache.clear()

    def read_kv(self, requests: Sequence[Request], layer: int) -> list[tuple[Tensor, Tensor]]:
        while True:
            with self.exclusive() as cache:
                for request in requests:
                    cache.settle(request)
                if not any(request.pending for request in requests):
                    return [self.decoder.read_kv(layer, *r.tables(r.computed), r.computed) for r in requests]
            self.run(requests)  # the cache was cleared under them

    def _line_up(self) -> None:
        with self.exclusive() as cache:
            cache.budget.agreed_limit = self.ranks.least(
                "setting its cache's limit", cache.budget.own_limit()
            )
            if not self.ranks.agree("comparing caches", cache.contents_digest()):
                self._scheduler.clear()
                cache.clear()

    def _run_batch(
        self, times: OpTimes | None, drafts: Mapping[Request, Draft], open_room: int | None
    ) -> None:
        batch = self._scheduler.next_batch(self._cache.budget.spare_blocks, drafts, open_room)
        for request, end in batch.ends:
            self._cache.open_up_to(request, end)
        # A step that is interrupted counts for nothing, and leaves nothing to repair.
        self._torn = False
        logits = self.decoder(step := batch.step(), times)
        self._scheduler.was_long = step.is_long
        self._torn = True
        finishing = batch.finishing
        # A draft token whose KV overflows can spoil its neighbours' sums, so the next step goes without.
        if len(step.wanted) > len(finishing) and logits[:, 0].isnan().any():
            return
        for (request, nodes), row in zip(
            finishing.items(), accumulate(finishing.values(), initial=0), strict=False
        ):
            request.logits = logits[row]
            if draft := batch.drafts.get(request):
                request.verified = Verified(draft, len(request.tokens) - 1, logits[row : row + nodes])
            self._scheduler.remove(request)
        for request, end in batch.ends:
            self._cache.advance(request, end)

    def _with_room(self, drafts: Mapping[Request, Draft]) -> dict[Request, Draft]:
        return {
            request: draft.cut(self._cache.reserve_draft(request, len(draft.tokens)))
            for request, draft in drafts.items()
            if request in self._scheduler and request.pending == 1
        }

    def _admit(self, requests: Sequence[Request], most_queued: float) -> None:
        """A new request is looked up as late as possible, to find what those before it have computed."""
        cache, scheduler = self._cache, self._scheduler
        queued = scheduler.pending
        for request in requests:
            if not request.pending or request in scheduler:
                continue
            if request.seeks_chunks:
                self._share_a_blend(request)
            if request not in cache.requests:
                if queued >= most_queued or (queued and self._had_better_wait(request)):
                    continue
                reuse = lookup.reuse(cache, request, self.ranks)
                if request.reuse is None:
                    cache.count(request, reuse)
                if self._blender and request.seeks_chunks:
                    request.seeks_chunks = False
                    self._blender.blend(cache, request)
            cache.reserve(request, len(request.tokens))
            scheduler.admit(request)
            queued += request.pending

    def _share_a_blend(self, request: Request) -> None:
        """No look-up finds approximate KV, so rows with one prompt take it from each other."""
        for other in self._cache.requests if self._blender else ():
            if (
                other.borrowed
                and other.pending == 1
                and (other.tokens, other.salt) == (request.tokens, request.salt)
            ):
                request.seeks_chunks = False
                self._cache.fork(other, request)
                if request.borrowed and (reuse := other.reuse):
                    self._cache.count(request, dataclasses.replace(reuse, disk_tokens=0))
                return

    def _give_up_chunks(self, requests: Sequence[Request]) -> bool:
        """Exact prefixes are shared between rows, and so may fit where their own copies do not."""
        borrowers = [request for request in requests if request.borrowed]
        for request in requests:
            request.seeks_chunks = False
        for request in borrowers:
            self._scheduler.remove(request)
            self._cache.release(request, keep=False)
            self._cache.count_approximate(request, recomputed=0)
        return bool(borrowers)

    def _had_better_wait(self, request: Request) -> bool:
        if not self._cache.reuses:
            return False
        return self._scheduler.will_compute_more_of(request, lookup.tokens_in_memory(self._cache, request))

    def check(self, request: Request) -> None:
        if not request.tokens:
            raise KVPassError("A prompt is empty. Give it at least one token, such as the tokenizer's BOS.")
        vocabulary, end = self.decoder.vocabulary, self.decoder.positions.end
        for token in request.tokens[request.computed :]:
            if not 0 <= token < vocabulary:
                raise KVPassError(
                    f"The token id {token} is outside the model's vocabulary of {vocabulary} (ids 0 to "
                    f"{vocabulary - 1}). Use the model's own tokenizer, or call resize_token_embeddings."
                )
        if len(request.tokens) > end:
            owner = "kvpass serves" if end == MOST_POSITIONS else "the model's position table holds"
            raise KVPassError(
                f"The text has reached {len(request.tokens)} tokens, but {owner} only {end} positions. "
                "Shorten the prompt, or lower max_new_tokens."
            )


def _pass_switch(cache: PrefixCache, request: Request) -> None:
    if request.switch and 0 < request.switch.position < len(request.tokens):
        if request.switch.starts_over:
            cache.release(request)
            request.make_long()
        else:
            request.is_private = True  # no prompt would ever have KV from both tables
