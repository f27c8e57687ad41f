"""An engine that keeps up with its model."""

import threading
from collections.abc import Callable

from transformers import PreTrainedModel

from kvpass.runtime.engine import Engine
from kvpass.weights.snapshot import Snapshot


class TrackedEngine:
    """Calls `make` when first asked, and again whenever the model has changed."""

    def __init__(self, model: PreTrainedModel, make: Callable[[], Engine | None]) -> None:
        self.model = model
        self.lock = threading.RLock()
        self.latest: Engine | None = None  # without a look at the model
        self._make = make
        self._snapshot: Snapshot | None = None

    @property
    def is_made(self) -> bool:
        return self._snapshot is not None

    def current(self) -> Engine | None:
        with self.lock:
            disk = self.latest and self.latest.disk
            if (
                self._snapshot is None
                or (disk and disk.fingerprint.is_stale)
                or not self._snapshot.is_current()
            ):
                # Dropped first: they may be all that keeps the old weights in memory.
                self._snapshot = self.latest = None
                self.latest = self._make()
                # After compiling, as a forward pass may itself set attributes.
                self._snapshot = Snapshot(
                    self.model, self.latest.decoder.copied_weights if self.latest else ()
                )
            return self.latest
