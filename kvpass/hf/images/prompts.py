"""A call's images, and their places in its prompts."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpass.compiler.capture.call_trace import collecting_calls
from kvpass.compiler.self_check.images import checked_layout
from kvpass.errors import Unsupported
from kvpass.hf.images.inputs import TOKEN_TYPES, Pixels, one_by_one
from kvpass.hf.images.tower import Tower
from kvpass.hf.tracked_engine import TrackedEngine
from kvpass.runtime.cache.prefix import Salt
from kvpass.runtime.engine import Engine
from kvpass.runtime.image_layout import Image
from kvpass.runtime.overlay import NO_OVERLAY, Overlay

_MISMATCH = "the images' features do not match the prompts' placeholders in number"


class ImagePrompts:
    """For one engine."""

    def __init__(self, tracked: TrackedEngine, engine: Engine, follows_model: bool = True) -> None:
        self._tracked, self._engine, self._follows_model = tracked, engine, follows_model
        self._model: PreTrainedModel = tracked.model
        self._changes = tracked.changes
        # In another mode, such as with another adapter, the tower may compute something else.
        towers = engine.decoder.probe(Tower, run=dict[object, Tower])
        for key in [key for key in towers if key[0] != self._changes]:  # type: ignore[index]
            del towers[key]
        key = self._changes, tracked.mode
        self._tower = towers.get(key) or towers.setdefault(key, Tower(self._model, engine))

    def overlays(
        self,
        pixels: Pixels,
        ids: Tensor,  # [batch, length]
        call: Mapping[str, Any],  # with the mask, the positions and the token types of those rows
        salt: Salt,
    ) -> list[Overlay]:
        """One for each row, without its padding. Raises Unsupported where the answer would change."""
        decoder, mask, positions = self._engine.decoder, call.get("attention_mask"), call.get("position_ids")
        is_image = (ids == self._model.config.image_token_id).cpu()
        kept = torch.ones_like(is_image) if mask is None else mask.cpu() != 0
        if (is_image & ~kept).any():
            raise Unsupported("the attention mask hides a part of an image")
        taken = inspect.signature(self._model.forward).parameters
        types = {name: call[name] for name in TOKEN_TYPES if name in taken and call.get(name) is not None}
        axes = len(positions) if positions is not None and positions.dim() == 3 else 0
        with collecting_calls() as calls:
            images, computed = self._tower.encode(one_by_one(pixels), salt)
            if not images or {image.features.shape[2] for image in images} != {decoder.embedding_width}:
                raise Unsupported(_MISMATCH)
            question = len(images[0].features), axes, tuple(types)
            check = functools.partial(checked_layout, self._model, decoder, *question)
            layout = decoder.probe(checked_layout, *question, run=check)
        if self._follows_model and calls:
            self._tracked.guard_too(calls)
        if self._follows_model and computed and not self._tracked.is_unchanged_since(self._changes):
            images = self._tower.disown(images)
        else:
            self._tower.store(computed)
        if layout.is_bidirectional and not all(
            torch.equal(own.cpu() == 1, is_image) for own in types.values()
        ):
            raise Unsupported("the call's token types mark other tokens than the images' placeholders")
        overlays = []
        for row, own in enumerate(_by_row(images, is_image.sum(1).tolist())):
            at = positions.expand(-1, len(ids), -1)[:, row].cpu()[:, kept[row]] if axes else None  # type: ignore[union-attr]
            overlays.append(
                layout.overlay(decoder, is_image[row, kept[row]].tolist(), own, at) if own else NO_OVERLAY
            )
        return overlays


def _by_row(images: Sequence[Image], counts: list[int]) -> list[list[Image]]:
    rows, pending = [list[Image]() for _ in counts], [*reversed(images)]
    for row, count in zip(rows, counts, strict=True):
        while count > 0 and pending:
            row.append(pending.pop())
            count -= row[-1].features.shape[1]
        if count:
            raise Unsupported(_MISMATCH)
    if pending:
        raise Unsupported(_MISMATCH)
    return rows
