"""What a `generate` call can do if its rows do not fit in `cache_memory` together."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import LogitsProcessorList

from kvpass.runtime.cache.capacity import bytes_needed, out_of_room
from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request

# transformers' processors and criteria that look at each row alone, and keep nothing between steps.
_ROW_WISE = """
    EosTokenCriteria MaxLengthCriteria StopStringCriteria
    EpsilonLogitsWarper EtaLogitsWarper MinPLogitsWarper TemperatureLogitsWarper TopHLogitsWarper
    TopKLogitsWarper TopPLogitsWarper TypicalLogitsWarper ExponentialDecayLengthPenalty LogitNormalization
    ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor InfNanRemoveLogitsProcessor
    MinLengthLogitsProcessor MinNewTokensLengthLogitsProcessor NoBadWordsLogitsProcessor
    NoRepeatNGramLogitsProcessor RepetitionPenaltyLogitsProcessor SequenceBiasLogitsProcessor
    SuppressTokensAtBeginLogitsProcessor SuppressTokensLogitsProcessor WatermarkLogitsProcessor
""".split()  # noqa: SIM905


class Overflow:
    """Independent rows go on in turns. Else each token's rows take turns, and compute again what they lose.

    That can take many times as long, so it is refused where the caller can help it.
    """

    def __init__(self, engine: Engine, call: dict[str, Any]) -> None:
        self._engine = engine
        kinds = [type(hook) for hook in (*call["logits_processor"], *call["stopping_criteria"])]
        stock = [kind.__name__ for kind in kinds if kind.__module__.startswith("transformers.")]
        self._has_callbacks = (
            len(stock) < len(kinds)
            or "PrefixConstrainedLogitsProcessor" in stock
            or call.get("streamer") is not None
        )
        self.rows_are_independent = not self._has_callbacks and all(name in _ROW_WISE for name in stock)
        # The repetition penalty knows each row's padding, so the call gets a copy that can be narrowed.
        self._paddings: list[tuple[Any, Tensor]] = []
        for index, processor in enumerate(call["logits_processor"] if self.rows_are_independent else ()):
            if isinstance(padding := getattr(processor, "prompt_ignore_length", None), Tensor):
                call["logits_processor"] = LogitsProcessorList(call["logits_processor"])
                call["logits_processor"][index] = own = copy.copy(processor)
                self._paddings.append((own, padding))

    def narrow_to(self, rows: list[int] | slice) -> None:
        """From now on the call's processors get only these rows."""
        for processor, padding in self._paddings:
            processor.prompt_ignore_length = padding[rows]

    def check(self, requests: Sequence[Request]) -> bool:
        """Raises if they would have to take turns, and may not."""
        if not self._has_callbacks or len(requests) == 1:
            return True
        with self._engine.exclusive() as cache:
            fits = bytes_needed(cache, requests) <= cache.budget.limit()
            remedy = "pass fewer rows. They would take turns, but this call's own callbacks need all at once"
            error = None if fits else out_of_room(cache, requests, remedy)
        if error:
            raise error
        return True
