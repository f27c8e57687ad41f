"""The one loop under every caller: admit requests, build a flat step, run it, hand out the logits."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from kvpass.debug import OpTimes
from kvpass.errors import KVPassError
from kvpass.kernels.step import BLOCK_SIZE, blocks_for
from kvpass.runtime.cache.pool import BlockPool
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.position_table import MOST_POSITIONS
from kvpass.runtime.request import Request
from kvpass.runtime.scheduler import Scheduler
from kvpass.sizes import format_size, free_memory
from kvpass.torch_private import is_out_of_memory

_SHARE_OF_FREE_MEMORY = 0.5


class Engine:
    """Safe for several threads. No user code runs while its lock is held."""

    def __init__(self, decoder: Decoder, cache_memory: int | None) -> None:
        self.decoder = decoder
        self._cache_memory = cache_memory
        self._block_bytes = BLOCK_SIZE * decoder.kv.bytes_per_token
        self.pool = BlockPool((cache_memory or 0) // self._block_bytes)
        self._scheduler = Scheduler()
        self._lock = threading.Lock()

    @contextmanager
    def serving(self, requests: Sequence[Request]) -> Iterator[None]:
        """However the block ends, the requests' KV is freed."""
        try:
            yield
        finally:
            self.release(requests)

    def run(self, requests: Sequence[Request], times: OpTimes | None = None) -> int:
        """Computes the requests' pending tokens and sets their logits. Returns the steps that it ran."""
        for request in requests:
            self._check(request)
        # Always inference mode, as tensors made in it cannot be written outside it.
        with self._lock, torch.inference_mode(), reporting_memory():
            self._admit(requests)
        steps = 0
        while True:
            with self._lock, torch.inference_mode(), reporting_memory():
                # Another thread's step may have done the work.
                if not any(request.pending for request in requests):
                    for request in requests:
                        self._scheduler.remove(request)
                    return steps
                self._step(times)
                steps += 1

    def release(self, requests: Sequence[Request]) -> None:
        with self._lock:
            for request in requests:
                self._scheduler.remove(request)
                blocks, request.blocks, request.computed = request.blocks, [], 0
                self.pool.release(blocks)

    def read_kv(self, request: Request, layer: int) -> tuple[Tensor, Tensor]:
        with self._lock:
            return self.decoder.kv.read(layer, request.blocks, request.computed)

    def _step(self, times: OpTimes | None) -> None:
        batch = self._scheduler.next_batch()
        logits = self.decoder(batch.step, times)
        for request, row in zip(batch.finishing, logits, strict=True):
            request.logits = row
        # Last, so that a step that was interrupted counts for nothing.
        for request, end in batch.ends:
            request.computed = end

    def _admit(self, requests: Sequence[Request]) -> None:
        missing = [blocks_for(len(request.tokens)) - len(request.blocks) for request in requests]
        needed = self.pool.used + sum(missing)
        if needed > self.pool.limit and self._cache_memory is None:
            # Read when it matters: what was free at `optimize` says little about now.
            available = free_memory(self.decoder.backend.device) // self._block_bytes + self.pool.extent
            self.pool.limit = max(self.pool.limit, int(_SHARE_OF_FREE_MEMORY * available))
        if needed > self.pool.limit:
            raise KVPassError(self._shortage(requests, needed))
        self.decoder.kv.reserve(needed, self.pool.limit)
        for request, count in zip(requests, missing, strict=True):
            request.blocks += self.pool.allocate(count)
            self._scheduler.admit(request)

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
            owner = "kvpass serves" if end == MOST_POSITIONS else "the model's position table holds"
            raise KVPassError(
                f"The text has reached {len(request.tokens)} tokens, but {owner} only {end} positions. "
                "Shorten the prompt, or lower max_new_tokens."
            )

    def _shortage(self, requests: Sequence[Request], needed: int) -> str:
        own = sum(blocks_for(len(request.tokens)) for request in requests)
        tokens = sum(len(request.tokens) for request in requests)
        need = f"This call's {tokens} tokens need {format_size(own * self._block_bytes)} of KV cache"
        if needed > own:
            need += f", beside {format_size((needed - own) * self._block_bytes)} that other calls hold"
        limit = format_size(self._cache_memory or self.pool.limit * self._block_bytes)
        origin = "" if self._cache_memory else " (by default, half of the free memory)"
        remedy = "Raise cache_memory, or use fewer or shorter prompts."
        return f"{need}, but cache_memory is {limit}{origin}. {remedy}"


@contextmanager
def reporting_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise KVPassError(
            "The machine ran out of memory. Free some, use fewer or shorter prompts, or lower cache_memory."
        ) from error
