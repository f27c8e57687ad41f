"""What /metrics tells Prometheus. Nothing here waits for the engine."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.batching.batcher import Batcher
from kvpass.serve.choice import Choice

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


class Metrics(Collector):
    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"kvpass_{name}", meaning, labels, registry=registry)

        self.responses = counter("responses", "Responses to requests for text.", "status")
        self._cancelled = counter("cancelled_choices", "Choices whose client left.")
        self._prompt = counter("prompt_tokens", "Tokens in the prompts of choices that began.")
        self._cached = counter(
            "cached_tokens", "Those of them whose KV was reused; without a salt, in whole blocks."
        )
        self._new = counter("completion_tokens", "Tokens generated.")
        self._first_token = Histogram(
            "kvpass_time_to_first_token_seconds",
            "From a request's arrival.",
            buckets=_SECONDS,
            registry=registry,
        )

    def count(self, arrived_at: float, choice: Choice) -> None:
        """Once it has ended."""
        self._cancelled.inc(choice.is_cancelled)
        if choice.first_token_at is not None:
            self._first_token.observe(choice.first_token_at - arrived_at)
            self._prompt.inc(len(choice.prompt))
            # The rest would show which of a client's own texts another client's prompt begins with.
            self._cached.inc(choice.reused_tokens - (0 if choice.salt else choice.reused_tokens % BLOCK_SIZE))
            self._new.inc(choice.new_tokens)

    def collect(self) -> Iterator[Metric]:
        load, budget = self._batcher.load, self._batcher.budget
        yield GaugeMetricFamily("kvpass_running_choices", "Choices that take part in steps.", load.running)
        yield GaugeMetricFamily("kvpass_waiting_choices", "Choices that are queued or paused.", load.waiting)
        yield CounterMetricFamily(
            "kvpass_pauses",
            "Replies paused for want of KV memory, or for another client.",
            self._batcher.pauses,
        )
        if budget:
            yield GaugeMetricFamily("kvpass_kv_held_bytes", "KV of running choices.", budget.held_bytes)
            yield GaugeMetricFamily("kvpass_kv_used_bytes", "That, and KV kept for reuse.", budget.used_bytes)
            yield GaugeMetricFamily("kvpass_kv_limit_bytes", "The most that it may be.", budget.limit_bytes)
