"""Notices, cheaply enough for every call, that a model is no longer the one that was compiled."""

import math
import operator
from collections import defaultdict
from collections.abc import Collection
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from kvpass.accelerate_private import NOTES
from kvpass.torch_private import version_of
from kvpass.transformers_private import GENERATION_STATE
from kvpass.weights.model_tensors import configs_of, named_tensors
from kvpass.weights.packed_tensor import PackedTensor, place_of

# Tensors up to this size, such as norm weights, are compared whole. Larger ones are sampled.
_SMALL = 1 << 14
_SAMPLES = 64
_UNREAD = GENERATION_STATE | NOTES


class Snapshot:
    def __init__(self, model: nn.Module, copied: Collection[str] = ()) -> None:
        """`copied` names the tensors that are not read in place. They are sampled more closely."""
        self._model = model
        self._classes = list({type(module) for module in model.modules()})
        namespaces = [vars(owner) for owner in (*model.modules(), *configs_of(model))]
        # One level down are parameters, submodules, hooks, and settings such as the active adapters.
        inner = [
            value for names in namespaces for value in names.values() if isinstance(value, dict | list | set)
        ]
        self._collections: list[Collection[Any]] = [
            collection.values() if isinstance(collection, dict) else collection
            for collection in (*namespaces[1:], *inner)
        ]
        self._objects = self._current_objects()

        tensors = named_tensors(model)
        named = {name: t for name, t in tensors.items() if _has_plain_storage(t)}
        # Their contents never change, but `model.to` swaps them for others.
        self._packed = [t for t in tensors.values() if isinstance(t, PackedTensor)]
        self._tensors = list(named.values())
        self._headers = self._current_headers()
        # These views keep each storage alive, so no other tensor can turn up at its address.
        self._views: defaultdict[object, list[Tensor]] = defaultdict(list)
        for name, tensor in named.items():
            self._views[tensor.dtype, tensor.device].append(spread_view(tensor, every_row=name in copied))
        self._samples = self._current_samples()

    def is_current(self) -> bool:
        objects = self._current_objects()
        return (
            len(objects) == len(self._objects)
            and (all(map(operator.is_, objects, self._objects)) or all(map(_is_same, objects, self._objects)))
            and self._current_headers() == self._headers
            and all(map(torch.equal, self._current_samples(), self._samples))
        )

    def _current_objects(self) -> list[Any]:
        own = (value for name, value in vars(self._model).items() if name not in _UNREAD)
        return [*own, *chain.from_iterable(self._collections), *(kind.forward for kind in self._classes)]

    def _current_headers(self) -> list[tuple[object, ...]]:
        # Some forward passes write a small buffer back unchanged, so small tensors go by their values.
        return [
            (t.data_ptr(), t.dtype, t.shape, t.stride(), t.numel() > _SMALL and version_of(t))
            for t in self._tensors
        ] + [(place_of(t), t.dtype, t.shape, t.device) for t in self._packed]

    def _current_samples(self) -> list[Tensor]:
        # As bytes, since a NaN equals nothing.
        return [torch.cat(views).view(torch.uint8) for views in self._views.values()]


def _has_plain_storage(tensor: Tensor) -> bool:
    return (
        type(tensor.data) is Tensor
        and tensor.layout == torch.strided
        and not tensor.is_meta
        and tensor.numel() > 0
    )


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor) and first.is_meta and second.is_meta:
        # accelerate makes new ones after each forward pass of an offloaded module.
        return (first.shape, first.dtype) == (second.shape, second.dtype)
    return first is second or (
        type(first) is type(second) and type(first) in (int, float, str) and first == second
    )


def spread_view(tensor: Tensor, every_row: bool) -> Tensor:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    step = 1
    if extent > _SMALL and every_row:
        step = max(1, tensor.shape[-1] - 1)  # a diagonal, which crosses each row and walks over the columns
    elif extent > _SMALL:
        step = extent // _SAMPLES
        # Else every sample could fall in the same few columns.
        while math.gcd(step, extent) > 1:
            step += 1
    return tensor.detach().as_strided([(extent - 1) // step + 1], [step])
