"""The op that marks, in a captured graph, the value that `inputs_embeds` would take the place of."""

from torch import Tensor


def embedded(x: Tensor) -> Tensor:
    return x.clone()
