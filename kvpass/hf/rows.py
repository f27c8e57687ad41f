"""From the rows of a `generate` call to requests. Raises Unsupported where the answer would change."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel

from kvpass.compiler.self_check.padding import check_ignores_pads
from kvpass.errors import KVPassError, Unsupported
from kvpass.hf.padding import ShiftedRequest, has_holes, shifts_for
from kvpass.kernels.ops import Attend
from kvpass.kernels.ops.recurrent import Mixer
from kvpass.kernels.plan import Plan
from kvpass.runtime.batching.batcher import Job
from kvpass.runtime.cache.prefix import Salt, refined
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.longrope import request_for
from kvpass.runtime.request import Request
from kvpass.upstream.transformers_private import CACHE_ARGUMENT

_PLAIN_CALL = {"generation_config": GenerationConfig(use_cache=True)}


def requests_for(
    model: PreTrainedModel,
    decoder: Decoder,
    columns: Tensor,  # [batch, length] ids, or [batch, length, width] embeddings
    growth: int,  # how many more tokens may be computed
    salt: str | None,
    call: dict[str, Any],
) -> list[Request]:
    """One for each row, with its real tokens alone."""
    config, plan, mask = call["generation_config"], decoder.plan, call.get("attention_mask")
    rows = _unpadded(columns, mask, plan)
    shifts = [0] * len(rows) if mask is None else shifts_for(decoder, mask.bool(), growth)
    if decoder.kv.states and any(len(row) < columns.shape[1] for row in rows):
        check_ignores_pads(model, decoder)
    if config.return_dict_in_generate and config.use_cache and not decoder.matches_own_cache:
        raise Unsupported("return_dict_in_generate returns a cache, and this model's has a layout of its own")

    lengths, switches = list(map(len, rows)), [dict[str, Any]()] * len(rows)
    if plan.stable_length and not plan.rescales and columns.shape[1] + growth > plan.stable_length:
        raise Unsupported(
            f"the text may pass {plan.stable_length} tokens, the most that the model is served for",
            remedy="Lower max_new_tokens, or shorten the prompt.",
        )
    if plan.stable_length is not None and max(lengths) + growth > plan.stable_length:
        switches = _switches(model, plan, lengths, columns, call)
    requests = []
    for row, switch, shift in zip(rows, switches, shifts, strict=True):
        fields = {"max_length": len(row) + growth, "max_step_tokens": config.prefill_chunk_size, **switch}
        own: Salt = salt
        make: Callable[..., Request] = functools.partial(request_for, plan)
        if shift:
            own = refined(salt, f"after {shift} pads".encode())
            make = functools.partial(ShiftedRequest, pads=shift)
        if row.dim() == 1:
            requests.append(make(row.tolist(), salt=own, allows_chunks=not shift, **fields))
        else:
            own = refined(own, row.detach().float().contiguous().cpu().numpy().data)
            requests.append(make([0] * len(row), salt=own, embeddings=row.detach(), **fields))
    return requests


def request_for_job(model: PreTrainedModel, decoder: Decoder, job: Job) -> Request:
    ids, growth = torch.tensor([job.prompt], device="cpu"), max(0, job.max_tokens - 1)
    return requests_for(model, decoder, ids, growth, job.salt, _PLAIN_CALL)[0]


def _unpadded(columns: Tensor, mask: Tensor | None, plan: Plan) -> list[Tensor]:
    if mask is None:
        return list(columns)
    if mask.shape != columns.shape[:2] or not ((mask == 0) | (mask == 1)).all():
        raise Unsupported("the attention mask is not a 0 or 1 for each token")
    kept = mask.bool()
    if not kept.any(1).all():
        raise KVPassError("A prompt in the batch is empty: its attention mask is all zeros. Leave it out.")
    if not kept[:, -1].all():
        raise Unsupported("the prompts are padded on the right (set the tokenizer's padding_side to 'left')")
    if has_holes(kept):
        _check_ignores_holes(plan)
    return [row[keep] for row, keep in zip(columns, kept.to(columns.device), strict=True)]


def _check_ignores_holes(plan: Plan) -> None:
    if any(op.slopes for op in plan.ops(Attend)):
        raise Unsupported("the attention mask has holes, which the model's ALiBi may count as distance")
    if any(layer.window for layer in plan.layers):  # it counts columns, masked or not
        raise Unsupported("the attention mask has holes, and the model has a sliding window")
    if plan.ops(Mixer):
        raise Unsupported("the attention mask has holes, which the model's recurrent layers count as tokens")


def _switches(
    model: PreTrainedModel, plan: Plan, lengths: list[int], columns: Tensor, call: dict[str, Any]
) -> list[dict[str, Any]]:
    """All rows switch in the step in which the longest passes the stable length."""
    config, cache = call["generation_config"], call.get(CACHE_ARGUMENT)
    left = (plan.stable_length or 0) - max(lengths)
    # In these the original has parts of the prompt, or of the reply, from before the switch.
    is_in_parts = config.prefill_chunk_size or (cache is not None and cache.get_seq_length())
    if not plan.last_position or is_in_parts or (left >= 0 and columns.dim() == 3):
        raise Unsupported(
            f"the text may pass {plan.stable_length} tokens, where the model rescales its positions"
        )
    starts_over = left < 0 or not config.use_cache or _drops_cache(model, columns.shape[1] + left + 1)
    return [{"switch": max(0, length + left), "starts_over": starts_over} for length in lengths]


def _drops_cache(model: PreTrainedModel, columns: int) -> bool:
    """Whether the model's own `generate` computes all again, in the step that has so many columns."""
    if type(model).prepare_inputs_for_generation is GenerationMixin.prepare_inputs_for_generation:
        return False
    cache, past = DynamicCache(), torch.zeros(1, 1, columns - 1, 1)
    cache.update(past, past, 0)
    ids = torch.zeros(1, columns, dtype=torch.long, device=model.device)
    inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **{CACHE_ARGUMENT: cache})
    if (drops := inputs.get(CACHE_ARGUMENT) is None) != (inputs["input_ids"].shape[1] == columns):
        raise Unsupported("the text may pass the length at which the model forgets it")
    return drops
