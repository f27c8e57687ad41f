"""How long chunks take to find, and others wait for a repair: `make bench-chunk_overheads`."""

import random
import time
from itertools import pairwise
from statistics import median
from typing import Any

import kvpass
from benchmarks import held_out
from benchmarks.arguments import Parser
from benchmarks.tables import median_ratio, print_header, print_row
from kvpass.kernels.step import blocks_for
from kvpass.runtime.batching.batcher import Job
from kvpass.runtime.cache.index import BlockKey, PrefixIndex
from kvpass.runtime.cache.prefix import Prefix, block_tokens
from kvpass.runtime.chunks.sources import Sources

_CASES = (20, 200)  # of six documents


class _Timed(Job):
    """Notes when each of its tokens came."""

    def __init__(self, prompt: list[int], max_tokens: int, salt: str) -> None:
        super().__init__(prompt, max_tokens, salt, False, salt.encode())
        self.times: list[float] = []

    def score(self, start: int, logits: Any) -> None:
        pass

    def choose(self, logits: Any) -> int | None:
        self.times.append(time.perf_counter())
        return int(logits.argmax()) if len(self.times) < self.max_tokens else None

    def end(self, error: Exception | None) -> None:
        if error:
            raise error


def main() -> None:
    args = Parser(__doc__, rounds=3).start()
    model, tokenizer = kvpass.load(args.model, reuse="chunks", speculate="off", strict=True)
    cases = [tokenizer(held_out.ships(seed, "").seen)["input_ids"] for seed in range(max(_CASES))]
    _time_finding(cases, 10 * args.rounds)

    batcher, pauses = model.generate.batcher(2), {"a prefill": [], "a repair": []}
    for index in range(args.rounds):
        for own, documents in zip(pauses.values(), (cases[index], cases[index][::-1]), strict=True):
            own.append(_longest_pause(batcher, [token for text in documents for token in text], str(index)))
    print_header("a stream's longest pause during", "ms", "against a prefill")
    for name, own in pauses.items():
        print_row(name, f"{1e3 * median(own):.0f}", f"{median_ratio(own, pauses['a prefill']):.2f}x")


def _time_finding(cases: list[list[list[int]]], rounds: int) -> None:
    """Among documents that look alike. It needs no KV."""
    caches = {count: _sources_of([text for case in cases[:count] for text in case]) for count in _CASES}
    seconds, shares = ({count: [] for count in _CASES} for _ in range(2))
    for index in range(rounds):
        prompt = [token for text in random.Random(index).choice(cases[: _CASES[0]])[::-1] for token in text]
        for count, sources in caches.items():
            started = time.perf_counter()
            matches = sources.matches(None, prompt, 0)
            seconds[count].append(time.perf_counter() - started)
            shares[count].append(sum(len(match.positions) for match in matches) / len(prompt))
    print_header("documents in the cache", "ms to find six", "against the fewest", "found")
    for count, own in seconds.items():
        ratio = median_ratio(own, seconds[_CASES[0]])
        print_row(6 * count, f"{1e3 * median(own):.2f}", f"{ratio:.2f}x", f"{median(shares[count]):.0%}")


def _sources_of(texts: list[list[int]]) -> Sources:
    sources = Sources(index := PrefixIndex(), lambda key: False)
    for text in texts:
        keys, parent = [], Prefix.empty(b"", None)
        for block in range(blocks_for(len(text))):
            keys.append(BlockKey(parent, block_tokens(text, block)))
            index.add(keys[-1], [1])
            parent = parent.then(keys[-1].tokens)
        sources.add(None, keys)
    return sources


def _longest_pause(batcher: Any, prompt: list[int], salt: str) -> float:
    """Between two tokens of another client's stream, until the prompt has its first."""
    batcher.waiting.append(stream := _Timed(prompt[:8], 4096, "stream"))
    while not stream.times:
        batcher.advance()
    batcher.waiting.append(job := _Timed(prompt, 1, salt))
    while not job.times:
        batcher.advance()
    times, stream.max_tokens = stream.times.copy(), 0
    while any(batcher.load):
        batcher.advance()
    return max(later - earlier for earlier, later in pairwise(times))


if __name__ == "__main__":
    main()
