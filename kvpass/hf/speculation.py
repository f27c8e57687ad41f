"""From the options and a call's arguments to that call's speculator."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from kvpass.errors import KVPassError
from kvpass.hf.causal_lm import causal_lm_in
from kvpass.hf.draft_models import CompiledDraft
from kvpass.hf.prediction_layers import CompiledPrediction, prediction_of
from kvpass.options import Options
from kvpass.runtime.engine import Engine
from kvpass.runtime.speculation.draft_model import DraftModel
from kvpass.runtime.speculation.drafter import Drafter
from kvpass.runtime.speculation.low_bit.drafter import LowBitDrafter
from kvpass.runtime.speculation.low_bit.upkeep import Upkeep
from kvpass.runtime.speculation.speculator import DraftHistory, Speculator, default_drafters
from kvpass.system import forks
from kvpass.system.sizes import parse_size
from kvpass.weights.origin import Origin


class Speculation:
    """What an optimized model keeps for drafting."""

    def __init__(self, model: PreTrainedModel, options: Options) -> None:
        self._model = model
        self._options = options
        self._lock = forks.new_lock()
        self._draft: CompiledDraft | None = None  # of the option
        self._assistant: CompiledDraft | None = None  # the latest that a call has passed
        self._prediction: CompiledPrediction | None = None
        self.upkeep = Upkeep(parse_size(options.weight_memory))
        self._turns = forks.new_lock()  # for each history, as they share the upkeep
        self.start_afresh()

    @property
    def nbytes(self) -> int:
        """Of the default drafters' own weights."""
        return self.upkeep.nbytes + self.upkeep.others_bytes

    def close(self) -> None:
        self._keep_prediction(None)
        self.upkeep.release()

    def note_change(self) -> None:
        """The model is compiled again."""
        self.start_afresh()
        with self._turns:
            self.upkeep.note_change()

    def start_afresh(self) -> None:
        drafters = [] if self._options.speculate == "off" else default_drafters()
        self._history = DraftHistory(drafters, lock=self._turns)

    def forget_texts(self) -> None:
        self.start_afresh()
        for draft in filter(None, (self._draft, self._assistant)):
            draft.clear()

    def prepare(self) -> None:
        """Raises if a draft model that the options name cannot draft."""
        if self._options.speculate != "self" and (draft := self._own_draft()) and draft.engine() is None:
            raise _refusal(draft, "speculate")

    def prepare_own(self, engines: list[Engine], origin: Origin) -> None:
        """Once the model is compiled: loads its prediction layer, or makes the copy for "self"."""
        # Weights that were made or changed in this process are not written down.
        self.upkeep.stored_for = {engine.name for engine in engines if self._model.name_or_path}
        if self._options.speculate == "auto":
            self._keep_prediction(prediction_of(self._model, engines[-1].decoder, self._options))
        elif self._options.speculate == "self":
            # The model reads those pages of the checkpoint, so they stay.
            origin = origin._replace(release=Origin().release)
            self._draft = CompiledDraft("self", self._model, self._options, origin)
            self._draft.engine()

    def for_call(
        self, engine: Engine, arguments: dict[str, Any], note: Callable[..., None], in_lockstep: bool = True
    ) -> Speculator | None:
        if (assistant := arguments.get("assistant_model")) is None:
            draft = self._own_draft()
        else:
            draft = self._compiled_assistant(assistant)
            # With a second tokenizer, transformers would translate between the two.
            if draft.mismatch and arguments.get("assistant_tokenizer") is None:
                raise _refusal(draft, "assistant_model")
        draft_engine = draft.engine() if draft else None
        if draft and draft_engine is None:
            note(draft.obstacle, "the call goes on without it")
        if draft_engine is None and not self._history.drafters:
            return None
        more_drafters: list[Drafter] = [DraftModel(draft_engine)] if draft_engine else []
        if draft is None and self._options.speculate == "auto":
            more_drafters += filter(
                None, [self._prediction_layer(engine), LowBitDrafter(engine, self.upkeep)]
            )
        return Speculator(engine.decoder, self._history, more_drafters, in_lockstep)

    def _prediction_layer(self, engine: Engine) -> Drafter | None:
        if (prediction := self._prediction) and prediction.shares_weights_with(self._model):
            return prediction.drafter(engine.decoder)
        self._keep_prediction(None)  # or it would keep the old embedding in memory
        return None

    def _keep_prediction(self, prediction: CompiledPrediction | None) -> None:
        self._prediction, self.upkeep.others_bytes = prediction, prediction.nbytes if prediction else 0

    def _own_draft(self) -> CompiledDraft | None:
        with self._lock:
            if self._draft is None and self._options.speculate not in ("auto", "ngram", "off"):
                self._draft = CompiledDraft(self._options.speculate, self._model, self._options, Origin())
            return self._draft

    def _compiled_assistant(self, assistant: Any) -> CompiledDraft:
        causal_lm_in(assistant, "assistant_model")
        with self._lock:
            kept = (draft for draft in (self._draft, self._assistant) if draft and draft.source is assistant)
            self._assistant = next(kept, None) or CompiledDraft(
                assistant, self._model, self._options, Origin()
            )
            return self._assistant


def _refusal(draft: CompiledDraft, argument: str) -> KVPassError:
    return KVPassError(
        f"kvpass cannot draft with this model: {draft.obstacle}. "
        f"Give {argument} a smaller model of the same family, or leave it out."
    )
