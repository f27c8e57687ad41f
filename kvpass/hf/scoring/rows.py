"""From the rows of a forward pass to requests. Raises Unsupported where the answer would change."""

import sys
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from kvpass.compiler.self_check.padding import check_ignores_pads
from kvpass.errors import Unsupported
from kvpass.hf.padding import salt_after, shifts_for
from kvpass.hf.scoring.probes import numbering_of
from kvpass.runtime.cache.prefix import Salt
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.longrope import request_for
from kvpass.runtime.overlay import NO_OVERLAY, Overlay
from kvpass.runtime.request import Request


class Row(NamedTuple):
    request: Request
    columns: range  # of its tokens
    length: int  # with its pads


def rows_of(
    model: PreTrainedModel, decoder: Decoder, given: dict[str, Any], salt: Salt, shares: bool
) -> list[Row]:
    ids, plan = given["input_ids"].cpu(), decoder.plan
    length, columns = ids.shape[1], _columns(given.get("attention_mask", torch.ones_like(ids)).cpu())
    is_padded = any(len(own) < length for own in columns)
    shifts = _shifts(model, decoder, given, columns)
    # The longest row decides how all are rotated.
    if not plan.serves(length) or (
        (is_padded or any(shifts)) and length + max(shifts) > (plan.stable_length or sys.maxsize)
    ):
        raise Unsupported(f"a forward pass is given more than {plan.stable_length} tokens in a row")
    if length + max(shifts) > decoder.positions.end and (is_padded or any(shifts)):
        raise Unsupported(f"a padded row may pass the model's {decoder.positions.end} positions")
    if decoder.kv.states and any(own.start for own in columns):
        check_ignores_pads(model, decoder)
    if (
        decoder.kv.states
        and any(own.stop < length for own in columns)
        and given.get("use_cache") is not False
    ):
        cause = "the rows are padded on the right, which would change a returned recurrent state"
        raise Unsupported(cause, remedy="Pass use_cache=False.")
    rows = []
    for row, own, shift in zip(ids, columns, shifts, strict=True):
        request = request_for(
            plan,
            row[own.start : own.stop].tolist(),
            salt=salt_after(shift, salt),
            overlay=Overlay(table_rows=[shift]) if shift else NO_OVERLAY,
            shared_tokens=sys.maxsize if shares else 0,
        )
        rows.append(Row(request, own, length))
    return rows


def _columns(mask: torch.Tensor) -> list[range]:
    kept = mask == 1
    starts, counts = kept.int().argmax(1).tolist(), kept.sum(1).tolist()
    columns = [range(start, start + count) for start, count in zip(starts, counts, strict=True)]
    is_whole = all(own and row[own.start : own.stop].all() for row, own in zip(kept, columns, strict=True))
    if not is_whole or not (kept | (mask == 0)).all():
        raise Unsupported("a forward pass is given a mask with holes, with an empty row, or not of 0 and 1")
    return columns


def _shifts(
    model: PreTrainedModel, decoder: Decoder, given: dict[str, Any], columns: list[range]
) -> list[int]:
    """The row of the position table that each row's first token reads."""
    firsts, length = [own.start for own in columns], given["input_ids"].shape[1]
    # For what a model reads from a token's column, whatever its position is.
    by_column = shifts_for(decoder, torch.arange(length) >= torch.tensor(firsts)[:, None], 0)
    if (positions := given.get("position_ids")) is not None:
        firsts = []
        for row, own in zip(positions.expand(len(columns), -1).tolist(), columns, strict=True):
            firsts.append(first := row[own.start])
            if first < 0 or row[own.start : own.stop] != list(range(first, first + len(own))):
                raise Unsupported("a forward pass is given position_ids that do not count up by one")
    if any(by_column) or not any(firsts):
        return by_column
    numbering = numbering_of(model, decoder)
    if numbering.is_relative or (positions is None and not numbering.counts_pads):
        return [0] * len(columns)
    if not numbering.can_shift:
        raise Unsupported(
            "a row's first token has a position other than 0, which the model reads in an unknown way"
        )
    return firsts
