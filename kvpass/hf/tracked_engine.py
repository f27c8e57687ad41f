"""An engine that keeps up with its model."""

from collections.abc import Callable

from torch import Tensor
from transformers import PreTrainedModel

from kvpass.compiler.capture.call_trace import Calls, collecting_calls
from kvpass.compiler.capture.guards import Guards
from kvpass.compiler.capture.obstacles import unsupported_reason
from kvpass.compiler.compile import runs_as_compiled
from kvpass.runtime.engine import Engine
from kvpass.runtime.parallel.ranks import ALONE, Ranks
from kvpass.runtime.setup import disk_of
from kvpass.system import forks
from kvpass.system.garbage import collection_paused
from kvpass.weights.dispatched import offloaded_files, offloaded_values
from kvpass.weights.model_tensors import named_tensors
from kvpass.weights.on_disk import rewrite_cast_weights
from kvpass.weights.watch import Watch


class TrackedEngine:
    """Calls `make` when first asked, and again whenever the model has changed on any rank."""

    def __init__(
        self, model: PreTrainedModel, make: Callable[[], Engine | None], ranks: Ranks = ALONE
    ) -> None:
        self.model = model
        self.lock = forks.new_lock(reentrant=True)
        self.latest: Engine | None = None  # without a look at the model
        self._make = make
        self._ranks = ranks
        self._weights: list[Tensor] = []
        self._watch: Watch | None = None
        self._guards: Guards | None = None
        self._obstacle: str | None = None

    @property
    def is_made(self) -> bool:
        return self._guards is not None or self._obstacle is not None

    def current(self) -> Engine | None:
        with self.lock:
            if not self._ranks.least("checking its model", int(self._is_current())):
                self._start_afresh()
            return self.latest

    def unchanged(self) -> Engine | None:
        """The latest engine, if the model needs no second look."""
        with self.lock:
            is_same = self.latest and self._guards and self._guards.hold()
            return self.latest if is_same and self._has_weights(self._weights) else None

    def drop(self) -> None:
        with self.lock:
            self._guards = self._watch = self._obstacle = self.latest = None
            self._weights = []

    @collection_paused()
    def _start_afresh(self) -> None:
        self.drop()  # first, as it may be all that keeps the old weights in memory
        rewrite_cast_weights(self.model)
        if obstacle := unsupported_reason(self.model):
            # No guards, which would go through all that a hook collects.
            self.latest = self._make()
            self._obstacle = obstacle
            return
        # Before anything is read, so that no edit falls between.
        weights = self._find_weights()
        watch = Watch(weights, offloaded_files(self.model))
        with collecting_calls() as calls:
            self.latest = self._make()
        self._watch = watch
        self._guard(weights, calls)

    def _is_current(self) -> bool:
        if self._obstacle:
            return unsupported_reason(self.model) == self._obstacle
        if self._guards is None or self._watch is None:
            return False
        if self.latest is None:
            # The original code is never stale, and should not wait for its weights to be read.
            return self._guards.hold() and self._watch.has_same_headers(self._weights)
        if self._guards.hold():
            return self._has_weights(self._weights)
        weights = self._find_weights()
        if not self._has_weights(weights) or offloaded_files(self.model) != self._watch.files:
            return False
        with collecting_calls() as calls:
            if not runs_as_compiled(self.model, self.latest.decoder):
                return False
        self.latest.decoder.probes.clear()
        self._guard(weights, calls)
        return True

    def _has_weights(self, weights: list[Tensor]) -> bool:
        if (disk := disk_of(self.latest)) and disk.fingerprint.is_stale:
            return False
        return self._watch is not None and self._watch.holds(weights)

    def _find_weights(self) -> list[Tensor]:
        return [*named_tensors(self.model).values(), *offloaded_values(self.model)]

    def _guard(self, weights: list[Tensor], calls: Calls) -> None:
        self._guards = None  # if this is interrupted, the next call starts afresh
        self._weights = weights
        self._guards = Guards(self.model, calls, weights)
