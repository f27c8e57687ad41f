"""Turns a token's vector into whole numbers, each of which is about as dear to get wrong as any other."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvpass.kernels.cpu.variants import native_backends
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.single_ops import native_ops
from kvpass.system.forks import cached_property
from kvpass.weights.digest import digest_of
from kvpass.weights.pages import new_pages
from kvpass.weights.rounding import FORMATS, round_into

# A group that keeps more of its components has a step so fine that 8 bits would not do.
_MAX_PACKED_SHARE = 0.7


@dataclass(frozen=True, eq=False)
class Basis:
    """vector = mean + step * (component @ codes), for each group of channels that follow one another."""

    means: Tensor  # [channels]
    steps: Tensor  # [channels]
    components: list[Tensor]  # for each group [its channels, its codes] in bf16, with orthonormal columns
    order: Tensor  # [codes], from the one that varies most

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        groups = {f"components.{group}": tensor for group, tensor in enumerate(self.components)}
        return {"means": self.means, "steps": self.steps, "order": self.order, **groups}

    @cached_property
    def digest(self) -> bytes:
        return digest_of(self.tensors.values())

    @cached_property
    def packed(self) -> list[PackedMatrix | None]:
        """The components at 8 bits, whose product is faster. Its error is far below the codes' own."""
        return [
            _packed(own) if native_backends() and 0 < own.shape[1] <= _MAX_PACKED_SHARE * len(own) else None
            for own in self.components
        ]

    @cached_property
    def _places(self) -> np.ndarray:
        return self.order.argsort().numpy()

    @property
    def nbytes(self) -> int:
        packed = (own.data for own in self.packed if own is not None)
        return sum(tensor.nbytes for tensor in (*self.tensors.values(), *packed))

    def codes_of(self, vectors: Tensor) -> Tensor:  # [channels, tokens] -> [codes, tokens]
        scaled = (vectors - self.means[:, None]).div_(self.steps[:, None])
        codes = vectors.new_empty(len(self.order), vectors.shape[1])
        for component, channels, own in self._groups(scaled, codes, dim=0):
            torch.mm(component.float().T, channels, out=own)
        # To the nearest. A dead zone saves bits, but its errors all point one way, and cost more than those.
        return codes[self.order].round_()

    def write_by_group(self, codes: np.ndarray, by_group: np.ndarray) -> None:
        """[codes, tokens] -> [tokens, codes], in the components' order."""
        np.copyto(by_group, codes.take(self._places, 0).T)

    def write_vectors(self, by_group: Tensor, vectors: Tensor) -> None:  # [tokens, channels]
        groups = self._groups(vectors, by_group, dim=1)
        for packed, (component, channels, own) in zip(self.packed, groups, strict=True):
            if native_backends() and component.numel():
                native_ops().linear(own, component if packed is None else packed, out=channels)
            else:
                channels.copy_(own @ component.float().T)
        torch.addcmul(self.means, vectors, self.steps, out=vectors)

    def _groups(self, vectors: Tensor, codes: Tensor, dim: int) -> "zip[tuple[Tensor, Tensor, Tensor]]":
        channels, counts = zip(*(component.shape for component in self.components), strict=True)
        return zip(self.components, vectors.split(channels, dim), codes.split(counts, dim), strict=True)


def _packed(component: Tensor) -> PackedMatrix:
    form, (rows, columns) = FORMATS["int8"][0], component.shape
    packed = PackedMatrix(new_pages(form.nbytes(rows, columns)), form, (rows, columns))
    round_into(packed, component, None, lambda: None, "the codec's basis")
    return packed
