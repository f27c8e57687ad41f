"""Finds out how a model takes an image's features, and checks that against its original code."""

import functools
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from kvpass.compiler.capture.call_trace import traced
from kvpass.compiler.capture.mixers import run_mixers_on_torch
from kvpass.compiler.capture.recording import plain_forward
from kvpass.compiler.self_check.original import Text
from kvpass.compiler.self_check.plan_on_torch import run_plan
from kvpass.compiler.self_check.upcast import UpcastMode
from kvpass.errors import Unsupported
from kvpass.kernels.interpreter import interpret
from kvpass.kernels.plan import Var
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.image_layout import Image, ImageLayout
from kvpass.upstream.transformers_private import CACHE_ARGUMENT, takes_image_features, with_image_features
from kvpass.weights.model_tensors import replicate

# Two images among text.
_IS_IMAGE = [False] * 2 + [True] * 5 + [False] + [True] * 3 + [False] * 3
_FAR, _TOLERANCE = 1000, 1e-4
_OTHERWISE = "the model takes an image otherwise than as embeddings of some of its tokens"


def checked_layout(
    model: PreTrainedModel, decoder: Decoder, depth: int, axes: int, type_names: Collection[str]
) -> ImageLayout:
    """For features of this depth, positions of so many axes or none, and these token types."""
    plan = decoder.plan
    if not plan.embeddings or not takes_image_features(model):
        raise Unsupported(_OTHERWISE)
    run_mixers_on_torch(original := replicate(model))
    # Features after the first are added to what each of the first layers gives.
    targets = [plan.embeddings, *(segment[-1].out for segment in plan.segments[1:depth])]
    ids = [model.config.image_token_id if is_image else 3 + at for at, is_image in enumerate(_IS_IMAGE)]
    positions = torch.arange(len(ids)).repeat(max(1, axes), 1)
    positions += torch.tensor(_IS_IMAGE) * torch.arange(len(positions))[:, None] * 3
    shape = depth, sum(_IS_IMAGE), decoder.embedding_width or 0
    features = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(model.device)
    images = [Image(b"", own) for own in features.split([5, 3], 1)]
    try:
        with torch.inference_mode(), UpcastMode(torch.float32):
            with traced():
                table, columns = _axis_of_each_column(original, decoder, axes) if axes else (None, None)
                expected = _original_logits(
                    original, ids, positions if axes else positions[0], images, type_names
                )
            for is_bidirectional, only_in_windows in ((False, False), (True, False), (True, True)):
                layout = ImageLayout(targets, is_bidirectional, only_in_windows, table, columns)
                overlay = layout.overlay(decoder, _IS_IMAGE, images, positions if axes else None)
                text = Text(
                    [0 if is_image else t for t, is_image in zip(ids, _IS_IMAGE, strict=True)],
                    list(range(len(ids))),
                )
                ours = run_plan(plan, decoder.tensors, model.device, text, range(len(ids)), overlay).logits
                usable = expected.abs() < 1e4
                if (ours - expected)[usable].norm() <= _TOLERANCE * expected[usable].norm():
                    return layout
    except Unsupported:
        raise
    except Exception as error:  # the original may still work on real inputs
        raise Unsupported(_OTHERWISE, detail=repr(error)) from error
    raise Unsupported(_OTHERWISE, detail="the logits differ in the self-check")


def _original_logits(
    model: PreTrainedModel,
    ids: list[int],
    positions: Tensor,
    images: Sequence[Image],
    type_names: Collection[str],
) -> Tensor:
    device = model.device
    types = dict.fromkeys(type_names, torch.tensor([_IS_IMAGE], device=device).long())
    rows = torch.cat([image.features for image in images], 1)

    def logits(first: Any, deeper: list[Any]) -> Tensor:
        given = ModelOutput(pooler_output=first, deepstack_features=deeper)
        arguments = {**with_image_features(model, given), "use_cache": False, **types}
        tokens = torch.tensor([ids], device=device)
        return plain_forward(model, tokens, positions[..., None, :].to(device), **arguments).logits[0]

    # Some models want a list of images, and others a batch. Older ones want the deeper features joined.
    for deeper in ([[own] for own in rows[1:]], list(rows[1:])):
        with suppress(AttributeError, TypeError):
            return logits([rows[0]], deeper)
    return logits(rows[0][None], list(rows[1:, None]))


def _axis_of_each_column(model: PreTrainedModel, decoder: Decoder, axes: int) -> tuple[Var, Tensor]:
    """The lookup in the position table, and the axis that each of its columns follows, as the keys show."""
    plan, device = decoder.plan, model.device
    [lookup] = (i for i in plan.instructions() if plan.reads_position_table(i.op))
    positions = _FAR * torch.eye(axes, axes + 1, dtype=torch.long, device=device)[..., None]
    ids = torch.full((axes + 1, 1), 3, device=device)
    layers = plain_forward(model, ids, positions, use_cache=True)[CACHE_ARGUMENT].layers
    columns: dict[Var, Any] = {lookup.out: torch.arange(lookup.width)[None]}
    for instruction in plan.instructions():
        if instruction.inputs and all(var in columns for var in instruction.inputs):
            interpret([instruction], columns, torch.device("cpu"))
    changes = torch.zeros(axes, lookup.width, device="cpu")
    for index, op in zip(decoder.own_cache.kv, plan.first_readers(), strict=True):
        keys = layers[index].keys[:, :, 0].cpu()
        change = (keys[:-1] - keys[-1]).abs().sum(1)
        for var in filter(None, (op.cos, op.sin)):
            changes.index_add_(1, columns[var][0], change.float())
    is_used = changes.amax(1, keepdim=True) > 1e-3 * changes.max()
    return lookup.out, changes.where(is_used, -1).argmax(0)


def check_ignores_types(model: PreTrainedModel, decoder: Decoder, name: str) -> None:
    """Processors pass zeros with a text that has no image."""
    if not decoder.probe(_ignores_types, name, run=functools.partial(_ignores_types, model, decoder, name)):
        raise Unsupported(f"the call passes {name}")


@torch.no_grad()
def _ignores_types(model: PreTrainedModel, decoder: Decoder, name: str) -> bool:
    run_mixers_on_torch(original := replicate(model))
    ids = torch.arange(3, 7, device=model.device)[None] % decoder.vocabulary
    forward = functools.partial(plain_forward, original, ids, torch.arange(4, device=ids.device)[None])
    with torch.inference_mode(), UpcastMode(torch.float32):
        given, expected = (forward(use_cache=False, **own).logits for own in ({name: ids * 0}, {}))
    return torch.allclose(given, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
