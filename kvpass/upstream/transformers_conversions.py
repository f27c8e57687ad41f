"""How transformers turns a checkpoint's tensors into a model's: it renames them, and stacks experts."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


class Destination(NamedTuple):
    name: str  # the model's, which need not exist
    is_converted: bool = False  # the tensor is not taken as it is
    part: int | None = None  # of one expert's matrix: which of that expert's matrices in the stack it is
    parts: int = 1


def as_saved(model: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names and in the pieces that `save_pretrained` would write."""
    return revert_weight_conversion(model, state)


def saved_rows(model: PreTrainedModel, name: str, shape: tuple[int, ...]) -> dict[str, Tensor]:
    """For each tensor that a matrix or a stack of this shape is saved as, the numbers of its rows."""
    numbers = torch.arange(math.prod(shape[:-1]), device="cpu").view(*shape[:-1], 1)
    pieces = as_saved(model, {name: numbers})
    is_by_rows = all(piece.shape[-1] == 1 for piece in pieces.values())
    return {key: piece[..., 0] for key, piece in (pieces if is_by_rows else {name: numbers}).items()}


class Conversions:
    def __init__(self, skeleton: PreTrainedModel) -> None:
        self._prefix, self._expected = skeleton.base_model_prefix, skeleton.state_dict()
        self._transforms = get_model_conversion_mapping(skeleton)
        self._renamings = [t for t in self._transforms if isinstance(t, WeightRenaming)]
        self._converters = [t for t in self._transforms if isinstance(t, WeightConverter)]

    def destinations(self, names: Iterable[str]) -> dict[str, Destination]:
        """In transformers' order, on which some renamings depend."""
        return {name: self._destination(name) for name in sorted(names, key=dot_natural_key)}

    def note_on(self, model: PreTrainedModel) -> None:
        """So that `save_pretrained` undoes them, as if transformers had done them all."""
        model._weight_conversions = [transform for transform in self._transforms if transform.was_used()]

    def _destination(self, name: str) -> Destination:
        own, source = rename_source_key(name, self._renamings, self._converters, self._prefix, self._expected)
        if own not in self._expected and name in self._expected:
            return Destination(name)
        if source is None:
            return Destination(own)
        converter = next(c for c in self._converters if source in c.source_patterns)
        steps = [(type(op), getattr(op, "dim", None)) for op in converter.operations]
        if steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
            return Destination(own, True)
        return Destination(own, True, converter.source_patterns.index(source), len(converter.source_patterns))
