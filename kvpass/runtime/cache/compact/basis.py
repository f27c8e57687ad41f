"""Turns a token's vector into whole numbers, each of which is about as dear to get wrong as any other."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvpass.kernels.cpu.variants import native_backends
from kvpass.kernels.single_ops import native_ops
from kvpass.system.forks import cached_property
from kvpass.weights.digest import digest_of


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
    def _places(self) -> Tensor:
        return self.order.argsort()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def codes_of(self, vectors: Tensor) -> Tensor:  # [channels, tokens] -> [codes, tokens]
        scaled = (vectors - self.means[:, None]).div_(self.steps[:, None])
        codes = vectors.new_empty(len(self.order), vectors.shape[1])
        for component, channels, own in self._groups(scaled, codes, dim=0):
            torch.mm(component.float().T, channels, out=own)
        # To the nearest. A dead zone saves bits, but its errors all point one way, and cost more than those.
        return codes[self.order].round_()

    def write_by_group(self, codes: Tensor, by_group: Tensor) -> None:
        """[codes, tokens] -> [tokens, codes], in the components' order."""
        torch.gather(codes.T, 1, self._places.expand_as(by_group), out=by_group)

    def write_vectors(self, by_group: Tensor, vectors: Tensor) -> None:  # [tokens, channels]
        for component, channels, own in self._groups(vectors, by_group, dim=1):
            if native_backends() and component.numel():
                native_ops().linear(own, component, out=channels)
            else:
                channels.copy_(own @ component.float().T)
        torch.addcmul(self.means, vectors, self.steps, out=vectors)

    def _groups(self, vectors: Tensor, codes: Tensor, dim: int) -> "zip[tuple[Tensor, Tensor, Tensor]]":
        channels, counts = zip(*(component.shape for component in self.components), strict=True)
        return zip(self.components, vectors.split(channels, dim), codes.split(counts, dim), strict=True)
