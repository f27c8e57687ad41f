"""An engine that keeps up with its model."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor
from transformers import PreTrainedModel

from kvpass.compiler.capture.call_trace import Calls, collecting_calls
from kvpass.compiler.capture.guards import Guards
from kvpass.compiler.capture.module_guards import Mode
from kvpass.compiler.capture.obstacles import unsupported_reason
from kvpass.compiler.compile import decoder_for, still_holds_for
from kvpass.errors import Unsupported
from kvpass.runtime.engine import Engine
from kvpass.runtime.idle_engines import share_budget
from kvpass.runtime.parallel.ranks import ALONE, Ranks
from kvpass.runtime.setup import disk_of, rebind
from kvpass.system import forks
from kvpass.system.garbage import collection_paused
from kvpass.weights.adapters import adapters_by_tensor
from kvpass.weights.changes import WeightChanges
from kvpass.weights.dispatched import is_dispatched, offloaded_files, offloaded_values
from kvpass.weights.model_tensors import named_tensors
from kvpass.weights.on_disk import rewrite_cast_weights

MAX_ENGINES = 16


@dataclass(eq=False)
class Made:
    """What came of compiling the model once."""

    engine: Engine | None
    fallbacks: list[str]
    changed: set[str] = field(default_factory=set)  # the weights whose values it has yet to take


class TrackedEngine:
    """Calls `make` when first asked, and again whenever the model has changed on any rank.

    If it `rebinds`, new values for the weights need no new engine, and each mode of the model keeps its own.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        make: Callable[[list[str]], Engine | None],  # it adds what falls back to that list
        ranks: Ranks = ALONE,
        rebinds: bool = False,
    ) -> None:
        self.model = model
        self.lock = forks.new_lock(reentrant=True)
        self.latest = Made(None, [])  # without a look at the model
        self.changes = 0  # that it has seen, of any weight, setting or code
        self._make, self._ranks, self._rebinds = make, ranks, rebinds
        self._kept: list[Made] = []  # the latest to be used comes last
        self.drop()

    @property
    def is_made(self) -> bool:
        return self._guards is not None or self._obstacle is not None

    @property
    def engines(self) -> list[Engine]:
        return [made.engine for made in self._kept if made.engine]

    @property
    def mode(self) -> Mode | None:
        return self._guards.mode if self._guards else None

    def current(self) -> Engine | None:
        with self.lock:
            made = self._find()
            if not self._ranks.least("checking its model", int(made is not None)) or made is None:
                made = None  # it may be all that keeps the old weights in memory
                made = self._compile()
            if made is not self.latest and not self._obstacle:
                self._kept = [*(other for other in self._kept if other is not made), made]
                share_budget(self.engines)
            self.latest = made
            return made.engine

    def is_unchanged_since(self, changes: int) -> bool:
        with self.lock:
            return self._find() is self.latest and self.changes == changes

    def guard_too(self, calls: Calls) -> None:
        """More of the model's code has run."""
        with self.lock:
            if self._guards and not calls.keys() <= self._calls.keys() and self._guards.hold():
                self._guard(calls)

    def drop(self) -> None:
        with self.lock:
            self._guards: Guards | None = None
            self._weights: WeightChanges | None = None
            self._obstacle: str | None = None
            self._tensors: dict[str, Tensor] = {}
            self._calls: Calls = {}
            self._kept = []
            self._modes: dict[Mode, Made] = {}
            self.latest = Made(None, self.latest.fallbacks)
            self.changes += 1

    def _find(self) -> Made | None:
        """What was made earlier, if it holds for the model as it is now."""
        if self._obstacle and unsupported_reason(self.model) == self._obstacle:
            return self.latest
        self._obstacle = None
        if self._weights is None or not self._follow_settings(self._weights):
            return None
        mode = self.mode
        made = None if mode is None else self._modes.get(mode)
        if made and made.engine is None:
            # The original code is never stale, and should not wait for its weights to be read.
            holds = self._weights.have_same_layouts(self._tensors)
        elif not self._follow_weights(self._weights):
            holds = False
        elif (made := made or self._recognize()) is None or self._rebind(made):
            return made
        else:
            self._forget(made)
            return None
        if not holds:
            self.drop()
        return made if holds else None

    def _follow_settings(self, weights: WeightChanges) -> bool:
        """After a change, no mode is known to call the ops that it did. False if nothing can be kept."""
        if self._guards and self._guards.hold():
            return True
        self._guards, self._modes, self._calls = None, {}, {}
        self._kept, self.changes = [made for made in self._kept if made.engine], self.changes + 1
        if unsupported_reason(self.model):
            return False
        for engine in self.engines:
            engine.decoder.probes.clear()
        tensors = self._named_tensors()
        # Before the old one's last look, so that no edit falls between.
        renewed = self._watch(tensors) if tensors.keys() != self._tensors.keys() else weights
        self._tensors = tensors
        if offloaded_files(self.model) != weights.files or not self._follow_weights(weights):
            self.drop()
            return False
        self._weights = renewed
        return True

    def _follow_weights(self, weights: WeightChanges) -> bool:
        if not weights.look(self._tensors):
            return False
        for made in self._kept if weights.changed else ():
            made.changed |= weights.changed
        self.changes += bool(weights.changed)
        weights.changed.clear()
        return True

    def _recognize(self) -> Made | None:
        """By the ops that the model calls in a mode that is not known."""
        with collecting_calls() as calls:
            decoder = decoder_for(self.model, [engine.decoder for engine in self.engines])
        made = next((made for made in self._kept if made.engine and made.engine.decoder is decoder), None)
        if made:
            self._modes[self._guard(calls).mode] = made
        return made

    def _rebind(self, made: Made) -> bool:
        assert made.engine is not None
        decoder, disk = made.engine.decoder, disk_of(made.engine)
        if disk and disk.fingerprint.is_stale:
            made.changed |= decoder.plan.weights.keys()
        if not made.changed:
            return True
        if not (
            self._can_rebind and decoder.is_plain and still_holds_for(decoder, self._tensors, made.changed)
        ):
            return False
        try:
            if not made.changed.isdisjoint(decoder.plan.weights):
                rebind(made.engine, self._tensors, made.changed)
        except Unsupported:
            return False
        made.changed.clear()
        return True

    @property
    def _can_rebind(self) -> bool:
        return self._rebinds and self._ranks.count == 1 and not is_dispatched(self.model)

    def _forget(self, made: Made) -> None:
        self._kept = [other for other in self._kept if other is not made]
        self._modes = {mode: other for mode, other in self._modes.items() if other is not made}
        self.latest = Made(None, self.latest.fallbacks)

    @collection_paused()
    def _compile(self) -> Made:
        obstacle, has_adapters = unsupported_reason(self.model), bool(adapters_by_tensor(self.model))
        # Programs come back from another mode. Of any other change, only a new adapter spares the rest.
        if not (self._can_rebind and self._weights and (has_adapters or self._guards)):
            self.drop()
        elif len(self._kept) >= MAX_ENGINES:
            self._forget(self._kept[0])
        self.latest = made = Made(None, [])
        if obstacle:
            # No guards, which would go through all that a hook collects.
            made.engine, self._obstacle = self._make(made.fallbacks), obstacle
            return made
        if self._weights is None:
            rewrite_cast_weights(self.model)
            # Before anything is read, so that no edit falls between.
            self._tensors = self._named_tensors()
            self._weights = self._watch(self._tensors)
        with collecting_calls() as calls:
            made.engine = self._make(made.fallbacks)
        self._kept.append(made)
        share_budget(self.engines)
        self._modes[self._guard(calls).mode] = made
        return made

    def _named_tensors(self) -> dict[str, Tensor]:
        offloaded = {str(number): values for number, values in enumerate(offloaded_values(self.model))}
        return named_tensors(self.model) | offloaded

    def _watch(self, tensors: dict[str, Tensor]) -> WeightChanges:
        return WeightChanges(tensors, adapters_by_tensor(self.model), offloaded_files(self.model))

    def _guard(self, calls: Calls) -> Guards:
        if self._guards is None or not calls.keys() <= self._calls.keys():
            self._guards, self._calls = None, self._calls | calls  # if this is interrupted, no mode is known
            self._guards = Guards(self.model, self._calls, list(self._tensors.values()))
        return self._guards
