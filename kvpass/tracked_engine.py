"""An engine that keeps up with its model."""

from collections.abc import Callable

from transformers import PreTrainedModel

from kvpass import forks
from kvpass.runtime.engine import Engine
from kvpass.runtime.parallel.ranks import ALONE, Ranks
from kvpass.weights.snapshot import Snapshot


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
        self._snapshot: Snapshot | None = None

    @property
    def is_made(self) -> bool:
        return self._snapshot is not None

    def current(self) -> Engine | None:
        with self.lock:
            disk = self.latest and self.latest.disk
            is_stale = disk and disk.fingerprint.is_stale
            is_current = self._snapshot is not None and not is_stale and self._snapshot.is_current()
            if not self._ranks.least("checking its model", int(is_current)):
                self.drop()  # first, as it may be all that keeps the old weights in memory
                self.latest = self._make()
                # After compiling, as a forward pass may itself set attributes.
                self._snapshot = Snapshot(
                    self.model, self.latest.decoder.copied_weights if self.latest else ()
                )
            return self.latest

    def drop(self) -> None:
        with self.lock:
            self._snapshot = self.latest = None
