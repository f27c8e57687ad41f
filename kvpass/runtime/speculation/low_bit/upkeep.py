"""Makes the copy where it is likely to pay, in time that drafts have saved, and lets it go if it does not."""

import logging
import time

import torch

from kvpass.errors import KVPassError
from kvpass.runtime.engine import Engine
from kvpass.runtime.speculation.drafter import Outcome
from kvpass.runtime.speculation.low_bit.copy import Copy
from kvpass.runtime.speculation.low_bit.copy_decoder import CopyDecoder
from kvpass.runtime.speculation.low_bit.matrices import originals_of, sample_of
from kvpass.runtime.speculation.room import can_draft_beside, check_free_memory, fits_beside
from kvpass.runtime.speculation.step_costs import StepCosts
from kvpass.system.sizes import free_memory

LEAST_BYTES = 128 << 20  # of matrices. A smaller model's step is mostly other work.
# What is assumed before it is made: its step's cost against the model's, and how often it is right.
_COST, _ACCEPTANCE, _LEAST_GAIN = 0.33, 0.88, 1.1
# In steps at which it would have paid. A short program so keeps all that the other drafters save.
STEPS_BEFORE_LOADING, STEPS_BEFORE_ROUNDING = 8, 48
# It goes unless a tenth of a review's steps use it, and gain by it. Each next one waits twice as long.
STEPS_OF_A_REVIEW, _LEAST_USE, STEPS_AFTER_A_DROP = 256, 0.1, 2048
_REVIEWS_IF_STALE = 32  # for which it outlasts a change of the weights, if it still pays
# Rounding takes this share of what drafts save, and of each step. It saves up for a few steps at most.
_SHARE_OF_SAVINGS, _SHARE_OF_A_STEP, _MOST_CREDIT = 0.9, 0.015, 2.0

_log = logging.getLogger(__name__)


class Upkeep:
    """One model's, for all its engines. Its callers take turns."""

    def __init__(self, weight_memory: int | None) -> None:
        self.stored_for: set[str] = set()  # the names of the engines whose copy may be kept on disk
        self.others_bytes = 0  # of the other drafters' weights
        self._weight_memory = weight_memory
        self._tokens = self._cost = 1.0  # running means of a step, the second in plain steps
        self._drops = 0
        self._unfit: set[str] = set()  # engines that can have none
        self.release()

    @property
    def nbytes(self) -> int:
        return self._copy.nbytes if (self._copy and self._copy.memory is not None) else 0

    def release(self, for_steps: int = 0) -> None:
        self._copy: Copy | None = None
        self._made_for: str | None = None
        self._hopeful_steps, self._credit = -for_steps, 0.0
        self._steps = self._uses = self._stale_reviews = 0
        self._gain = 0.0  # in tokens, of the steps that have used it since the last review
        self._was_used = False

    def note_change(self) -> None:
        """Of the model. Rounding keeps its weights alive, and has to read one set of them."""
        self._unfit.clear()
        if self._copy and not self._copy.is_whole:
            self.release()

    def note_use(self) -> None:
        self._was_used = True

    def step(self, engine: Engine, last: Outcome | None) -> CopyDecoder | None:
        """Once before each step. `last` is the one before it, if that was of a single request."""
        if last and self._was_used:
            self._gain += last.tokens - last.cost * self._speed_before
        elif last and not (self._copy and self._copy.is_whole):
            self._tokens += 0.03 * (last.tokens - self._tokens)
            self._cost += 0.03 * (last.cost - self._cost)
        try:
            if self._copy and self._copy.is_whole:
                self._review(engine, self._copy)
            elif last and engine.name not in self._unfit and self._would_pay(last.costs):
                self._prepare(engine, last)
        except KVPassError as error:  # too little memory, or weights that are not finite
            _log.debug("No copy to draft with: %s", error)
            self._drop()
        is_ready = self._copy and self._copy.is_whole and can_draft_beside(engine.decoder)
        return self._copy.decoder_for(engine.decoder) if self._copy and is_ready else None

    def _would_pay(self, costs: StepCosts) -> bool:
        plain = costs.seconds(1)
        speeds = (
            (1 - _ACCEPTANCE ** (k + 1)) / (1 - _ACCEPTANCE) / (k * _COST + costs.seconds(k + 1) / plain)
            for k in (2, 4)
        )
        return max(speeds) > _LEAST_GAIN * self._speed_before

    @property
    def _speed_before(self) -> float:
        """With the other drafters alone, against plain decoding."""
        return max(1, self._tokens / self._cost)

    def _prepare(self, engine: Engine, last: Outcome) -> None:
        self._hopeful_steps += 1
        if self._hopeful_steps < STEPS_BEFORE_LOADING:
            return
        if self._made_for != engine.name:
            self._copy, self._made_for = self._new_copy(engine), engine.name
        if self._copy is None or not self._copy.load() or self._copy.is_whole:
            return
        if self._hopeful_steps >= STEPS_BEFORE_ROUNDING:
            earned = _SHARE_OF_SAVINGS * (last.tokens - last.cost) + _SHARE_OF_A_STEP * last.tokens
            self._credit, plain = min(self._credit + earned, _MOST_CREDIT), last.costs.plain_seconds
            if self._credit > 0:
                started = time.perf_counter()
                self._copy.round(engine.decoder, self._credit * plain)
                self._credit -= (time.perf_counter() - started) / plain

    def _new_copy(self, engine: Engine) -> Copy | None:
        decoder = engine.decoder
        originals = originals_of(decoder) if can_draft_beside(decoder) else {}
        size = sum(matrix.nbytes for matrix in originals.values())
        # What is not copied is read whole at each of its steps.
        if size >= max(LEAST_BYTES, decoder.weight_bytes / 2):
            copy = Copy(originals, is_stored=engine.name in self.stored_for)
            if fits_beside(decoder, copy.nbytes + self.others_bytes, self._weight_memory):
                check_free_memory(copy.nbytes)
                return copy
        self._unfit = {engine.name}
        return None

    def _review(self, engine: Engine, copy: Copy) -> None:
        self._steps, self._uses, self._was_used = self._steps + 1, self._uses + self._was_used, False
        if self._steps < STEPS_OF_A_REVIEW:
            return
        is_idle = self._uses < _LEAST_USE * self._steps or self._gain < 0
        self._steps, self._uses, self._gain = 0, 0, 0.0
        has_changed = (
            engine.name != self._made_for
            and can_draft_beside(engine.decoder)
            and copy.decoder_for(engine.decoder) is not None
        )
        self._stale_reviews += has_changed and sample_of(originals_of(engine.decoder)) != copy.sample
        if self._stale_reviews >= (1 if is_idle else _REVIEWS_IF_STALE):
            self.release()
        elif is_idle or free_memory(torch.device("cpu")) < copy.nbytes:
            self._drop()

    def _drop(self) -> None:
        self.release(for_steps=STEPS_AFTER_A_DROP << self._drops)
        self._drops += 1
