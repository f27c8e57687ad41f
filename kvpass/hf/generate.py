"""The decoding loop that takes the place of transformers' own. transformers still parses the call."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from kvpass.errors import Unsupported
from kvpass.hf.beams import beam_search
from kvpass.hf.decoding import Decoding
from kvpass.hf.progress import Progress
from kvpass.hf.returned_cache import PassedCache, fill_cache, keeps_whole_text, whole_prompt
from kvpass.hf.right_padding import read_pads
from kvpass.hf.rows import requests_for
from kvpass.hf.settings import BEAM_MODES
from kvpass.runtime.draft import Proposer
from kvpass.runtime.engine import Engine
from kvpass.runtime.overlay import Overlay
from kvpass.runtime.parallel.ranks import Ranks
from kvpass.upstream.transformers_private import CACHE_ARGUMENT, DecodingLoop

# From the ids and the other inputs of a call's prompts.
Overlays = Callable[[Tensor, dict[str, Any]], list[Overlay]]
_OF_EACH_ROW = ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")


class Declined(Exception):
    """The call needs the original code. All that has happened is that a streamer has its prompt."""

    def __init__(self, cause: Unsupported) -> None:
        self.cause = cause


class EngineLoop(DecodingLoop):
    """Serves one call, or raises Declined."""

    def __init__(
        self,
        engine: Engine,
        ranks: Ranks,
        proposer: Proposer | None,
        salt: str | None,
        passed: PassedCache | None,
        images: Overlays | None,
    ) -> None:
        self._engine, self._ranks, self._proposer = engine, ranks, proposer
        self._salt, self._passed, self._images = salt, passed, images
        self.progress: Progress | None = None

    def __call__(self, model: PreTrainedModel, input_ids: Tensor, **call: Any) -> Any:
        config, mask, engine = call["generation_config"], call.get("attention_mask"), self._engine
        has_beams = config.get_generation_mode() in BEAM_MODES
        growth = config.max_length - input_ids.shape[1] - 1  # the last token is returned but never computed
        try:
            columns = input_ids if (embeddings := call.get("inputs_embeds")) is None else embeddings
            if self._passed:
                columns = whole_prompt(self._passed, engine, columns, mask)
            overlays = self._images and _for_repeated_rows(self._images, input_ids, call)
            requests = requests_for(model, engine.decoder, columns, growth, self._salt, call, overlays)
        except Unsupported as cause:
            raise Declined(cause) from None

        requests = requests[:: config.num_beams if has_beams else 1]
        self.progress = progress = Progress(requests.copy(), sum(len(request.tokens) for request in requests))
        cache = call.get(CACHE_ARGUMENT) if self._passed or config.return_dict_in_generate else None
        keeps_all_kv = cache is not None and keeps_whole_text(cache, engine.decoder)
        for request in requests:
            request.proposer, request.keeps_all_kv = None if has_beams else self._proposer, keeps_all_kv
        read_pads(engine, requests)
        with engine.serving(requests):
            if has_beams:
                output, rows = beam_search(model, engine, self._ranks, requests, input_ids, call, progress)
            else:
                # Returned scores and caches are real for finished rows too, computed on their pads.
                computes_pads = bool(self._passed or config.return_dict_in_generate)
                decoding = Decoding(engine, self._ranks, requests, input_ids, call, progress, computes_pads)
                output, rows = decoding.run(), requests
            if cache is not None:
                fill_cache(cache, engine, rows, mask, columns.shape[1] + progress.rounds)
            return output


def _for_repeated_rows(images: Overlays, input_ids: Tensor, call: dict[str, Any]) -> list[Overlay]:
    """transformers has repeated each row for its beams or its samples, but not its images."""
    times = max(call["generation_config"].num_beams, call["generation_config"].num_return_sequences)
    once = {name: call[name][..., ::times, :] for name in _OF_EACH_ROW if call.get(name) is not None}
    return [overlay for overlay in images(input_ids[::times], once) for _ in range(times)]
