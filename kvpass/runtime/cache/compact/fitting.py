"""From a sample of KV to a basis: principal components, and the step that gives a wanted size."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from kvpass.runtime.cache.compact import entropy
from kvpass.runtime.cache.compact.basis import Basis
from kvpass.runtime.cache.compact.sampling import Sample

RATIO = 13.0  # against 16 bits, on texts of the sample that the components were not fitted to
# Larger groups compress better, but take longer to fit and to apply.
# A layer's keys and values follow from the same input, so a group grows up to twice this to hold them both.
LARGEST_GROUP = 2048
_HELD_OUT_TEXTS = 2
# A component that varies less than this, in steps, would nearly always round to 0, and is left out.
_MIN_SPREAD = 0.3
_MIN_HARM = 1e-12  # of the greatest
_BISECTIONS = 10


def principal_components(centred: Tensor) -> tuple[Tensor, Tensor]:
    """Of [channels, tokens]: each one's variance, and the components as columns."""
    variances, components = torch.linalg.eigh(centred @ centred.T / centred.shape[1])
    return variances, components


class Fit:
    """Channels are scaled by their harm, so that one step size suits all components."""

    def __init__(
        self, sample: Sample, transform: Callable[[Tensor], tuple[Tensor, Tensor]] = principal_components
    ) -> None:
        self._scales = sample.harm.clamp(min=_MIN_HARM * (float(sample.harm.max()) or 1)).sqrt()
        count = len(self._scales)
        size = min(max(LARGEST_GROUP, sample.layer_channels), 2 * LARGEST_GROUP)
        means, spreads, held_out, self._components = [], [], [], []
        for group in torch.arange(count, device="cpu").tensor_split(math.ceil(count / size)):
            vectors = torch.cat([text[group] for text in sample.texts], 1).float()
            means.append(vectors.mean(1))
            vectors.sub_(means[-1][:, None]).mul_(self._scales[group, None])
            tokens = _HELD_OUT_TEXTS * sample.texts[0].shape[1]
            variances, components = transform(vectors[:, tokens:])
            spreads.append(variances.clamp(min=0).sqrt())
            held_out.append(components.T @ vectors[:, :tokens])
            self._components.append(components.bfloat16())
        self._means, self._spreads = torch.cat(means), torch.cat(spreads)
        self._held_out = torch.cat(held_out)[self._spreads.argsort(descending=True, stable=True)]

    def basis(self, ratio: float = RATIO) -> Basis:
        step = self._step_for(ratio)
        kept = self._spreads > _MIN_SPREAD * step
        groups = kept.split([len(components) for components in self._components])
        components = [every[:, own].contiguous() for every, own in zip(self._components, groups, strict=True)]
        order = self._spreads[kept].argsort(descending=True, stable=True)
        return Basis(self._means, step / self._scales, components, order)

    def _step_for(self, ratio: float) -> float:
        coarse = 4 * float(self._spreads.max()) or 1.0
        fine, allowed = coarse / 1e6, 2 * self._held_out.numel() / ratio
        for _ in range(_BISECTIONS):
            step = math.sqrt(fine * coarse)
            codes = (self._held_out[: int((self._spreads > _MIN_SPREAD * step).sum())] / step).round_()
            fits = len(entropy.encode(codes.numpy())) <= allowed
            fine, coarse = (fine, step) if fits else (step, coarse)
        return coarse
