"""The decoding loop that takes the place of transformers' own. transformers still parses the call."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation.utils import GenerateDecoderOnlyOutput

from kvpass import debug
from kvpass.errors import Unsupported
from kvpass.runtime.cache.reuse import Reuse
from kvpass.runtime.calls import unpadded_prompts
from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request
from kvpass.runtime.returned_cache import fill_cache
from kvpass.runtime.speculation.speculator import Speculator
from kvpass.transformers_private import CACHE_ARGUMENT, DecodingLoop, original_loop, pad_token


@dataclass
class Progress:
    """What one call has done so far."""

    prompt_tokens: int
    new_tokens: int = 0
    rounds: int = 0  # after the first; each gives every row a token
    steps: int = 0
    first_tokens: int = 0
    first_token_at: float = 0.0
    reuse: list[Reuse] = field(default_factory=list)


class EngineLoop(DecodingLoop):
    """Serves one call. `progress` stays None if the call turns out to need the original loop."""

    def __init__(
        self,
        engine: Engine,
        speculator: Speculator | None,
        salt: str | None,
        on_fallback: Callable[[Unsupported], None],
    ) -> None:
        self._engine = engine
        self._speculator = speculator
        self._salt = salt
        self._on_fallback = on_fallback
        self.progress: Progress | None = None

    def __call__(self, model: PreTrainedModel, input_ids: Tensor, **call: Any) -> Any:
        config = call["generation_config"]
        try:
            prompts = unpadded_prompts(input_ids, call.get("attention_mask"), config, self._engine.decoder)
        except Unsupported as reason:
            self._on_fallback(reason)
            call.pop("tokenizer", None)
            return original_loop(model, input_ids, **call)

        growth = config.max_length - input_ids.shape[1] - 1  # the last token is returned but never computed
        requests = [Request(ids, config.prefill_chunk_size, self._salt, len(ids) + growth) for ids in prompts]
        with self._engine.serving(requests), self._speculator or nullcontext():
            output = self._decode(
                requests,
                input_ids,
                config,
                call["logits_processor"],
                call["stopping_criteria"],
                call.get("streamer"),
            )
            if not config.return_dict_in_generate:
                return output["sequences"]
            if (cache := call.get(CACHE_ARGUMENT)) is not None:
                fill_cache(
                    cache,
                    self._engine,
                    requests,
                    call.get("attention_mask"),
                    output["sequences"].shape[1] - 1,
                )
            return GenerateDecoderOnlyOutput(**output, **{CACHE_ARGUMENT: cache})

    def _decode(
        self,
        requests: list[Request],
        input_ids: Tensor,
        config: GenerationConfig,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        streamer: Any,
    ) -> dict[str, Any]:
        """Processors, criteria, the streamer and the generator see the calls that transformers would make."""
        self.progress = progress = Progress(prompt_tokens=sum(len(request.tokens) for request in requests))
        times = (debug.OpTimes(), debug.OpTimes()) if debug.enabled("ops") else (None, None)
        returns_details = config.return_dict_in_generate
        scores: tuple[Tensor, ...] | None = () if returns_details and config.output_scores else None
        raw_logits: tuple[Tensor, ...] | None = () if returns_details and config.output_logits else None
        # With no end id, finished rows go on generating until all have stopped.
        pad = pad_token(config) if any(hasattr(criterion, "eos_token_id") for criterion in criteria) else None
        finished = torch.zeros(len(requests), dtype=torch.bool, device=input_ids.device)
        running, stopped, ranks = requests, [False] * len(requests), self._engine.ranks

        self._engine.run(running, times[0])
        progress.reuse = [request.reuse for request in requests if request.reuse]
        while True:
            # A row that has stopped keeps its last logits: what is drawn from them is thrown away.
            logits = torch.stack([request.logits for request in requests]).to(input_ids.device)  # type: ignore[misc]
            processed = processors(input_ids, logits)
            scores = None if scores is None else (*scores, processed)
            raw_logits = None if raw_logits is None else (*raw_logits, logits)
            tokens = ranks.leaders_tensor("choosing tokens", _choose(processed, config.do_sample))
            if pad is not None:
                tokens = torch.where(finished, pad.to(tokens.device), tokens)
            progress.new_tokens += len(requests) - (0 if pad is None else sum(stopped))
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            finished = ranks.leaders_tensor("deciding to stop", finished | criteria(input_ids, scores))

            # The one wait for a GPU. Until here, all is queued behind the step.
            chosen, stopped = torch.stack([tokens, finished]).tolist()
            if not progress.first_tokens:
                progress.first_tokens, progress.first_token_at = progress.new_tokens, time.perf_counter()
            if streamer is not None:
                streamer.put(torch.tensor(chosen, device="cpu"))
            if all(stopped):
                break

            for request, token in zip(requests, chosen, strict=True):
                if request in running:
                    request.tokens.append(token)
            # Returned scores and caches are real for finished rows too, computed on their pads.
            if pad is not None and not returns_details and any(stopped):
                running = [request for request, done in zip(requests, stopped, strict=True) if not done]
                self._engine.release(
                    [request for request, done in zip(requests, stopped, strict=True) if done]
                )
            progress.rounds += 1
            progress.steps += (self._speculator or self._engine).run(running, times[1])

        if streamer is not None:
            streamer.end()
        for phase, table in zip(("prefill", "decode"), times, strict=True):
            if table is not None:
                debug.show(f"{phase} ops", str(table))
        return {"sequences": input_ids, "scores": scores, "logits": raw_logits}


def _choose(scores: Tensor, sample: bool) -> Tensor:
    if sample:
        return torch.multinomial(F.softmax(scores, dim=-1), num_samples=1).squeeze(1)
    if scores.is_cpu and scores.dtype == torch.float32:
        # The same choice, ties and NaN included, in a tenth of the time.
        return torch.from_numpy(scores.detach().numpy().argmax(axis=-1))
    return scores.argmax(dim=-1)
