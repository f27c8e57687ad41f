"""The one loop. Every caller adds requests, and steps until they have their logits."""

import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from kvpass.errors import KVPassError
from kvpass.kernels.cpu.threads import torch_on_the_same_threads
from kvpass.runtime.cache.lookup import Lookup
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.out_of_memory import explain_if_out_of_memory, reporting_memory
from kvpass.runtime.overlay import NO_OVERLAY
from kvpass.runtime.policy import FIRST_COME, Policy
from kvpass.runtime.position_table import MAX_POSITIONS
from kvpass.runtime.request import Request
from kvpass.runtime.scheduler import Scheduler
from kvpass.system import forks
from kvpass.upstream.torch_private import InferenceMode

_POLL_SECONDS = 0.01


class Engine:
    """Safe for several threads, whose requests share steps. No user code runs while its lock is held."""

    # An older call that has not stepped for this long may be waiting for the younger one, in a callback.
    patience_seconds = 1.0

    def __init__(self, decoder: Decoder, lookup: Lookup) -> None:
        self.decoder, self.lookup = decoder, lookup
        self.scheduler = Scheduler(lookup, decoder.step_tokens)
        self.rename()
        self._cache, self._device = lookup.cache, lookup.cache.storage.device.type
        self._lock, self._order = forks.new_lock(), lookup.cache.storage.order
        # Ctrl-C can land on any line of the bookkeeping, which is then rebuilt from the index.
        self._needs_repair = False
        self._stepped_at = time.monotonic()
        forks.repair_in_child(self, Engine._forget_other_threads)

    def rename(self) -> None:
        """No other engine has its name, nor had it with other weights. A fork's copy is the same one."""
        self.name = secrets.token_hex(16)

    def add(self, requests: Sequence[Request]) -> None:
        """They have new tokens. If each one's was in its verified draft, they are ready with no step."""
        if _follow_drafts(requests):
            return
        thread = threading.get_ident()
        for request in requests:
            self._check(request)
            request.is_ready, request.thread = False, thread
            if request.logits is None and request.overlay is not NO_OVERLAY:
                self._order.finish_own()
        self.scheduler.arrivals.extend(requests)

    def step(self, own: Collection[Request], policy: Policy = FIRST_COME) -> bool:
        """Runs a step, or waits a little for room. Raises the error of one of the caller's `own` requests.

        False if nothing can run until the caller goes on with those of them that are ready, or removes them.
        """
        if torch.is_autocast_enabled(self._device):
            with self._without_autocast():
                return Engine.step(self, own, policy)
        # Not through `exclusive`, which would add a percent to a small model's step.
        with self._lock, InferenceMode(True):
            try:
                self._begin()
                if (batch := self.scheduler.schedule(policy)).ends or batch.prefills:
                    step = batch.step(self._cache.groups)
                    # A step that is interrupted has changed nothing, unless it overwrites states.
                    self._needs_repair = bool(step.visits)
                    logits = self.decoder(step) if step.token_ids else torch.empty(0, 0)
                    self._needs_repair = True
                    self.scheduler.commit(batch, logits)
                    self._needs_repair, self._stepped_at = False, time.monotonic()
                    return True
                goes_on = self._unblock(own)
                self._needs_repair = False
            except (MemoryError, RuntimeError) as error:
                explain_if_out_of_memory(error)
                raise
        for request in own:
            if request.error:
                raise request.error
        if goes_on is None:
            time.sleep(_POLL_SECONDS)
        return goes_on is not False

    def run(self, requests: Sequence[Request], may_take_turns: Callable[[], bool] = lambda: True) -> bool:
        """Gives the requests their logits. If they do not fit together, the ready ones give up their KV.

        Before that it asks `may_take_turns`, and if they may not, returns False.
        """
        self.add(requests)
        takes_turns = False
        for request in requests:
            while not request.is_ready:
                # To a step for one request, the rest are other calls of its thread, and so give way.
                if not (
                    self.step([request] if takes_turns else requests) or (takes_turns := may_take_turns())
                ):
                    return False
            if request.error:
                raise request.error
        self._order.catch_up()  # another thread may have computed them, on a stream of its own
        return True

    def remove(self, requests: Sequence[Request], keep: bool = True) -> None:
        """With `keep`, their KV stays cached. They may be added again."""
        try:
            with self.exclusive():
                self.scheduler.remove(requests, keep)
        finally:
            for proposer in {request.proposer for request in requests if request.proposer}:
                proposer.finish(requests)

    @contextmanager
    def serving(self, requests: Sequence[Request]) -> Iterator[None]:
        """Around all that one call does with its requests. However it ends, they are removed."""
        with torch_on_the_same_threads():
            try:
                yield
            finally:
                self.remove(requests)

    @contextmanager
    def exclusive(self) -> Iterator[PrefixCache]:
        """The cache, in good order, for the caller alone."""
        # Always inference mode, as tensors made in it cannot be written outside it.
        with self._lock, torch.inference_mode(), reporting_memory(), torch_on_the_same_threads():
            self._begin()
            with self._without_autocast():
                yield self._cache
            self._needs_repair = False

    def _without_autocast(self) -> AbstractContextManager[Any]:
        """It would round what torch computes here, so that KV depended on who had asked first."""
        return (
            torch.autocast(self._device, enabled=False)
            if torch.is_autocast_enabled(self._device)
            else nullcontext()
        )

    def _begin(self) -> None:
        if self._needs_repair:
            self.scheduler.reset(keep=True)
        self._needs_repair, self._cache.budget.is_current = True, False
        self._order.take_turn()

    def _forget_other_threads(self) -> None:
        """Their requests would hold blocks for ever. Those that go on compute again what they lose."""
        self._needs_repair |= not self.scheduler.is_empty
        self.scheduler.arrivals.clear()

    def _unblock(self, own: Collection[Request]) -> bool | None:
        """When nothing could run. True if something now may, and None if an older call has the room."""
        if self.scheduler.requeue(own) or all(r.is_ready for r in own) or any(r.error for r in own):
            return True
        if not (others := self._cache.sequences.keys() - own):
            return False
        oldest, thread = min(request.arrival for request in own), threading.get_ident()
        is_overdue = time.monotonic() - self._stepped_at >= self.patience_seconds
        yielding = [
            other for other in others if other.arrival > oldest or other.thread == thread or is_overdue
        ]
        if yielding:
            self.scheduler.make_room(yielding)
        return True if yielding else None

    def _check(self, request: Request) -> None:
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
            owner = "kvpass serves" if end == MAX_POSITIONS else "the model's position table holds"
            raise KVPassError(
                f"The text has reached {len(request.tokens)} tokens, but {owner} only {end} positions. "
                "Shorten the prompt, or lower max_new_tokens."
            )


def _follow_drafts(requests: Sequence[Request]) -> bool:
    moves = []
    for request in requests:
        if (verified := request.verified) is None or (node := verified.next_node(request.tokens)) is None:
            return False
        moves.append((request, verified, node))
    for request, verified, node in moves:
        verified.path.append(node)
        request.logits = verified.logits[node : node + 1]
    return True
