"""What a `GenerationConfig` and a `ContinuousBatchingConfig` mean for each request, as in transformers."""

import copy
import dataclasses
import itertools
import logging
import math
import operator
import reprlib
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList, PreTrainedModel
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from kvpass.errors import KVPassError, Unsupported
from kvpass.hf.batching.completion import Completion
from kvpass.hf.calls import check_salt
from kvpass.hf.choosing import Chooser
from kvpass.runtime.sampler import generator_for
from kvpass.runtime.stop_matcher import StopMatcher
from kvpass.upstream.transformers_private import logits_processors

RUNNING, MAX_RUNNING = 64, 256
logger = logging.getLogger("kvpass")

_SERVED = "return_logprobs seed max_requests_per_batch per_request_processors drop_unsupported_processors"
# They are about the memory and the speed of transformers' own engine.
_IDLE = """
    page_size block_size num_blocks num_sectors max_batch_tokens max_memory_percent max_blocks_per_request
    allow_block_sharing use_async_batching use_cuda_graph q_padding_interval_size kv_padding_interval_size
    varlen_compile_config decode_compile_config default_compile_level use_default_compile_configs
    max_cached_graphs scheduler_type safety_margin auto_switch_to_flash cpu_offload_space max_queue_size
    cpu_offload_space_safety_threshold disable_nccl_graph_mixing cpu_group_timeout
"""
KNOWN = frozenset(f"{_SERVED} {_IDLE}".split())
_PER_REQUEST = {"temperature", "top_k", "top_p"}


class BatchSettings:
    """Raises Unsupported for those that the engine does not serve."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: GenerationConfig | None,
        batching: ContinuousBatchingConfig | None,
    ) -> None:
        self._model, self._config = model, config
        batching = batching or getattr(self.config, "continuous_batching_config", None)
        self.batching = (
            batching if isinstance(batching, ContinuousBatchingConfig) else ContinuousBatchingConfig()
        )
        for field in dataclasses.fields(self.batching):
            if field.name not in KNOWN and getattr(self.batching, field.name) != field.default:
                raise Unsupported(f"the batch sets {field.name}")
        if self.config.guidance_scale not in (None, 1):
            raise Unsupported("the batch sets guidance_scale")
        self.max_running = max(1, min(self.batching.max_requests_per_batch or RUNNING, MAX_RUNNING))
        seed = self.batching.seed
        self._seed = int(torch.randint(2**32 - 1, (1,), device="cpu")) if seed is None else seed
        self._replies = itertools.count()
        for processor in filter(self._is_dropped, logits_processors(model, self.config, 1)):
            logger.warning(
                "kvpass: %s is left out of batches, as in transformers. To apply it, pass "
                "ContinuousBatchingConfig(drop_unsupported_processors=False).",
                type(processor).__name__,
            )

    @property
    def config(self) -> GenerationConfig:
        return self._config or self._model.generation_config

    def completions(
        self,
        request_id: str,
        input_ids: Any,
        max_new_tokens: int | None = None,
        eos_token_id: int | list[int] | None = None,
        cache_salt: str | None = None,
        **overrides: Any,
    ) -> dict[str, Completion]:
        """One for each of `num_return_sequences`, under transformers' names and in its order."""
        check_salt(cache_salt)
        config, prompt = self.config, _token_ids(input_ids)
        limit = config.max_new_tokens if max_new_tokens is None else max_new_tokens
        ends = config.eos_token_id if eos_token_id is None else eos_token_id
        stops = StopMatcher(
            () if ends is None else set(torch.as_tensor(ends).flatten().tolist()),
            math.inf if limit is None else operator.index(limit),
        )
        children = (f"{request_id}__child#{i}" for i in range((config.num_return_sequences or 1) - 1))
        jobs, wants_logprobs = {}, self.batching.return_logprobs
        for name in (*children, request_id):
            try:
                processors, error = self._processors(len(prompt), overrides), None
            except (ValueError, TypeError) as refusal:
                processors, error = LogitsProcessorList(), refusal
            generator = generator_for(self._seed, next(self._replies)) if config.do_sample else None
            chooser = Chooser(processors, bool(config.do_sample), shows_scores=wants_logprobs)
            jobs[name] = job = Completion(prompt, chooser, stops, generator)
            job.salt, job.error, job.logprobs = cache_salt, error, [] if wants_logprobs else None
        return jobs

    def _processors(self, prompt_length: int, overrides: dict[str, Any]) -> LogitsProcessorList:
        config = self.config
        if overrides:
            if not (
                self.batching.per_request_processors and config.do_sample and overrides.keys() <= _PER_REQUEST
            ):
                raise ValueError(
                    f"The request sets {', '.join(overrides)}. It may set temperature, top_k and top_p, "
                    "given do_sample=True and ContinuousBatchingConfig(per_request_processors=True)."
                )
            vars(config := copy.copy(config)).update(overrides)
        processors = logits_processors(self._model, config, prompt_length)
        return LogitsProcessorList(itertools.filterfalse(self._is_dropped, processors))

    def _is_dropped(self, processor: Any) -> bool:
        is_supported = getattr(processor, "supports_continuous_batching", None)
        return self.batching.drop_unsupported_processors and is_supported is False


def output_of(
    request_id: str, job: Completion, has_timestamps: bool, count: int | None = None
) -> GenerationOutput:
    """Of a job that has finished, or else as it was after so many tokens."""
    error = job.error if count is None else None
    status = (
        RequestStatus.FAILED if error else RequestStatus.FINISHED if count is None else RequestStatus.DECODING
    )
    return GenerationOutput(
        request_id=request_id,
        prompt_ids=job.prompt_ids,
        generated_tokens=job.tokens[:count],
        logprobs=(job.logprobs or [])[:count],
        error=error and (str(error) or repr(error)),
        status=status,
        created_time=job.created_at,
        lifespan=(job.started_at, job.ended_at if count is None else -1),
        timestamps=job.timestamps[:count] if has_timestamps else None,
    )


def _token_ids(given: Any) -> list[int]:
    try:
        return list(map(operator.index, given.tolist() if hasattr(given, "tolist") else given))
    except TypeError:
        raise KVPassError(
            f"Each prompt must be a list of token ids, but one is {reprlib.repr(given)}. "
            'Pass tokenizer(texts)["input_ids"].'
        ) from None
