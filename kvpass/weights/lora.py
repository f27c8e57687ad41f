"""A model with several LoRA adapters, as one model whose adapter can be given any of their values."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvpass.errors import Unsupported
from kvpass.weights.adapters import adapter_parts
from kvpass.weights.model_tensors import replicate

_REMEDY = "Only plain LoRA on linears shares steps."


class _Adapted(nn.Module):
    def __init__(self, base: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.base, self.down, self.up = base, nn.Parameter(down, False), nn.Parameter(up, False)

    @property
    def weight(self) -> Any:
        return self.base.weight

    def forward(self, x: Tensor) -> Tensor:
        # The base's product comes last, so that it is the one to take the other as its residual.
        change = nn.functional.linear(nn.functional.linear(x.float(), self.down), self.up)
        return ((result := self.base(x)) + change).to(result.dtype)


def with_one_adapter(
    model: PreTrainedModel, names: list[str]
) -> tuple[PreTrainedModel, list[dict[str, Tensor]]]:
    """A replica with zeros in the place of each layer's adapters, and each adapter's values for those.

    They have one rank, with zeros to fill, and their scale is in their second matrix.
    """
    twin, values = replicate(model), [dict[str, Tensor]() for _ in names]
    for place, layer in list(twin.named_modules()):
        if not hasattr(type(layer), "adapter_layer_names"):
            continue
        own = [name for name in names if name in getattr(layer, "lora_A", ())]
        parts = [part for part in adapter_parts(layer) if any(True for _ in part.parameters())]
        is_plain = type(layer).__name__ == "Linear" and len(parts) == 2 and own and not layer.lora_variant
        if not is_plain or layer.merged or any(layer.lora_B[name].bias is not None for name in own):
            raise Unsupported(
                f"an adapter changes {place} otherwise than by a product of two matrices", remedy=_REMEDY
            )
        rank, first = max(layer.r[name] for name in own), layer.lora_A[own[0]].weight
        down = torch.zeros(rank, layer.in_features, device=first.device)
        up = torch.zeros(layer.out_features, rank, device=first.device)
        twin.set_submodule(place, _Adapted(layer.base_layer, down, up))
        for name, tensors in zip(names, values, strict=True):
            tensors |= {f"{place}.down": (a := down.clone()), f"{place}.up": (b := up.clone())}
            if name in own:
                a[: layer.r[name]] = layer.lora_A[name].weight.detach()
                b[:, : layer.r[name]] = layer.lora_B[name].weight.detach().float() * layer.scaling[name]
    return twin, values
