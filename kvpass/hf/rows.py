"""From the rows of a `generate` call to requests. Raises Unsupported where the answer would change."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel

from kvpass.compiler.self_check.padding import check_ignores_pads
from kvpass.errors import KVPassError, Unsupported
from kvpass.hf.padding import has_holes, salt_after, shifts_for
from kvpass.hf.right_padding import right_padded
from kvpass.kernels.ops import Attend
from kvpass.kernels.ops.recurrent import Mixer
from kvpass.kernels.plan import Plan
from kvpass.kernels.step import Patch
from kvpass.runtime.batching.batcher import Job
from kvpass.runtime.cache.prefix import refined
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.longrope import request_for
from kvpass.runtime.overlay import NO_OVERLAY, Overlay
from kvpass.runtime.request import Request
from kvpass.upstream.transformers_private import CACHE_ARGUMENT

_PAD_LEFT = "Set the tokenizer's padding_side to 'left', and mask nothing else."
_PLAIN_CALL = {"generation_config": GenerationConfig(use_cache=True)}


def requests_for(
    model: PreTrainedModel,
    decoder: Decoder,
    columns: Tensor,  # [batch, length] ids, or [batch, length, width] embeddings
    growth: int,  # how many more tokens may be computed
    salt: str | None,
    call: dict[str, Any],
    images: list[Overlay] | None = None,  # for each row
) -> list[Request]:
    """One for each row, with its real tokens alone."""
    config, plan, mask = call["generation_config"], decoder.plan, call.get("attention_mask")
    rows = unpadded(columns, mask)
    if mask is not None and has_holes(mask.bool()):
        _check_ignores_holes(plan, columns.shape[1] + growth)
    ends_in_pad = [False] * len(rows) if mask is None else (mask[:, -1] == 0).tolist()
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
    overlays = images or [NO_OVERLAY] * len(rows)
    is_renumbered = any(ends_in_pad) or any(overlay.table_rows for overlay in overlays)
    if is_renumbered and any(switches):
        raise Unsupported("the call has images or right padding, and the model may rescale its positions")
    if (images or any(ends_in_pad)) and _has_filled_cache(call):
        raise Unsupported("the call has images or right padding, and passes a filled cache")
    if any(ends_in_pad) and (any(shifts) or call.get("position_ids") is None):
        raise Unsupported(
            "the prompts are padded on the right, and the model numbers tokens itself", remedy=_PAD_LEFT
        )
    if config.prefill_chunk_size and any(overlay.spans for overlay in overlays):
        raise Unsupported("prefill_chunk_size may cut an image whose tokens see each other")
    requests = []
    for index, (row, switch, shift, overlay) in enumerate(zip(rows, switches, shifts, overlays, strict=True)):
        own = salt_after(shift, salt)
        overlay = replace(overlay, table_rows=[shift]) if shift else overlay
        if row.dim() == 2 and plan.embeddings:
            own = refined(own, row.detach().float().contiguous().cpu().numpy().data)
            overlay = replace(overlay, patches=[Patch(plan.embeddings, 0, row.detach())])
        tokens = row.tolist() if row.dim() == 1 else [0] * len(row)
        for _, start, values, _ in (patch for patch in overlay.patches if patch.var == plan.embeddings):
            tokens[start : start + len(values)] = [0] * len(values)  # a placeholder may have no embedding
        fields = {"max_length": len(row) + growth, "max_step_tokens": config.prefill_chunk_size, **switch}
        request = request_for(
            plan, tokens, salt=own, overlay=overlay, allows_chunks=overlay is NO_OVERLAY, **fields
        )
        if ends_in_pad[index]:
            request = right_padded(
                plan, request, columns[index, -1], _position_of_pad(call["position_ids"], index)
            )
        requests.append(request)
    return requests


def _has_filled_cache(call: dict[str, Any]) -> bool:
    return (cache := call.get(CACHE_ARGUMENT)) is not None and bool(cache.get_seq_length())


def _position_of_pad(positions: Tensor, row: int) -> int:
    """In the last column. They may have several axes."""
    if len(found := set(positions[..., row, -1].flatten().tolist())) > 1:
        raise Unsupported(
            "the prompts are padded on the right, at positions of several axes", remedy=_PAD_LEFT
        )
    return found.pop()


def request_for_job(model: PreTrainedModel, decoder: Decoder, job: Job) -> Request:
    ids, growth = torch.tensor([job.prompt], device="cpu"), max(0, job.max_tokens - 1)
    return requests_for(
        model, decoder, ids, growth, job.salt, _PLAIN_CALL, [job.overlay] if job.overlay else None
    )[0]


def unpadded(columns: Tensor, mask: Tensor | None) -> list[Tensor]:
    if mask is None:
        return list(columns)
    if mask.shape != columns.shape[:2] or not ((mask == 0) | (mask == 1)).all():
        raise Unsupported("the attention mask is not a 0 or 1 for each token")
    kept = mask.bool()
    if not kept.any(1).all():
        raise KVPassError("A prompt in the batch is empty: its attention mask is all zeros. Leave it out.")
    return [row[keep] for row, keep in zip(columns, kept.to(columns.device), strict=True)]


def _check_ignores_holes(plan: Plan, columns: int) -> None:
    """Pads on the right are holes too, once the reply follows them."""
    cause = "the attention mask has holes or right padding"
    if any(op.slopes for op in plan.ops(Attend)):
        raise Unsupported(f"{cause}, which the model's ALiBi may count as distance", remedy=_PAD_LEFT)
    if any(0 < layer.window < columns for layer in plan.layers):  # it counts columns, masked or not
        raise Unsupported(f"{cause}, and the text may pass the model's sliding window", remedy=_PAD_LEFT)
    if plan.ops(Mixer):
        raise Unsupported(f"{cause}, which the model's recurrent layers count as tokens", remedy=_PAD_LEFT)


def _switches(
    model: PreTrainedModel, plan: Plan, lengths: list[int], columns: Tensor, call: dict[str, Any]
) -> list[dict[str, Any]]:
    """All rows switch in the step in which the longest passes the stable length."""
    config = call["generation_config"]
    left = (plan.stable_length or 0) - max(lengths)
    # In these the original has parts of the prompt, or of the reply, from before the switch.
    is_in_parts = config.prefill_chunk_size or _has_filled_cache(call)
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
