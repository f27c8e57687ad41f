"""Notices, cheaply enough for every call, that a model is no longer the one that was compiled."""

import math
import operator
from collections import defaultdict
from collections.abc import Collection
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from kvpass.torch_private import version_of
from kvpass.weights.model_tensors import NOT_READ_BY_FORWARD, configs_of, named_tensors

# Tensors up to this size, such as norm weights, are compared whole. Larger ones are sampled.
_SMALL = 1 << 14
_SAMPLES = 64


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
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

        self._tensors = [t for t in named_tensors(model).values() if _has_plain_storage(t)]
        self._headers = self._current_headers()
        # These views keep each storage alive, so no other tensor can turn up at its address.
        self._views: defaultdict[object, list[Tensor]] = defaultdict(list)
        for tensor in self._tensors:
            self._views[tensor.dtype, tensor.device].append(_spread_view(tensor))
        self._samples = self._current_samples()

    def is_current(self) -> bool:
        objects = self._current_objects()
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and self._current_headers() == self._headers
            and all(map(torch.equal, self._current_samples(), self._samples))
        )

    def _current_objects(self) -> list[Any]:
        own = (value for name, value in vars(self._model).items() if name not in NOT_READ_BY_FORWARD)
        return [*own, *chain.from_iterable(self._collections), *(kind.forward for kind in self._classes)]

    def _current_headers(self) -> list[tuple[object, ...]]:
        return [(t.data_ptr(), t.dtype, t.shape, t.stride(), version_of(t)) for t in self._tensors]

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


def _spread_view(tensor: Tensor) -> Tensor:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    step = 1
    if extent > _SMALL:
        step = extent // _SAMPLES
        # Else every sample could fall in the same few columns.
        while math.gcd(step, extent) > 1:
            step += 1
    return tensor.detach().as_strided([(extent - 1) // step + 1], [step])
