"""Turns a token's vector into whole numbers, each of which is about as dear to get wrong as any other."""

from dataclasses import dataclass
from functools import cached_property

import torch
import xxhash
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Basis:
    """vector = mean + step * (component @ codes), for each group of channels that follow one another."""

    means: Tensor  # [channels]
    steps: Tensor  # [channels]
    components: list[Tensor]  # for each group [its channels, its codes] in fp16, with orthonormal columns
    order: Tensor  # [codes], from the one that varies most

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        groups = {f"components.{group}": tensor for group, tensor in enumerate(self.components)}
        return {"means": self.means, "steps": self.steps, "order": self.order, **groups}

    @cached_property
    def digest(self) -> bytes:
        state = xxhash.xxh3_128()
        for tensor in self.tensors.values():
            state.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            state.update(tensor.numpy().tobytes())
        return state.digest()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def codes_of(self, vectors: Tensor) -> Tensor:  # [channels, tokens] -> [codes, tokens]
        scaled = (vectors - self.means[:, None]).div_(self.steps[:, None])
        codes = vectors.new_empty(len(self.order), vectors.shape[1])
        for component, channels, own in self._groups(scaled, codes):
            torch.mm(component.T, channels, out=own)
        # To the nearest. A dead zone saves bits, but its errors all point one way, and cost more than those.
        return codes[self.order].round_()

    def vectors_of(self, codes: Tensor) -> Tensor:
        vectors = codes.new_empty(len(self.means), codes.shape[1])
        for component, channels, own in self._groups(
            vectors, torch.empty_like(codes).index_copy_(0, self.order, codes)
        ):
            torch.mm(component, own, out=channels)
        return torch.addcmul(self.means[:, None], vectors, self.steps[:, None], out=vectors)

    def _groups(self, vectors: Tensor, codes: Tensor) -> "zip[tuple[Tensor, Tensor, Tensor]]":
        channels, counts = zip(*(component.shape for component in self.components), strict=True)
        return zip(
            map(Tensor.float, self.components), vectors.split(channels), codes.split(counts), strict=True
        )
