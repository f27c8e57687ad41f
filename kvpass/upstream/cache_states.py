"""The states of recurrent layers in a transformers cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer


class StatePlace(NamedTuple):
    layer: int
    is_conv: bool
    number: int  # a layer may have several of a kind
    shape: torch.Size  # of one row's
    dtype: torch.dtype


def states_in(cache: Any) -> dict[StatePlace, Tensor]:
    """Those that it has been given, each with its batch. A layer's convolutions come first."""
    return {
        StatePlace(index, is_conv, number, state.shape[1:], state.dtype): state
        for index, layer in enumerate(getattr(cache, "layers", ()))
        for is_conv, name in ((True, "conv_states"), (False, "recurrent_states"))
        for number, state in getattr(layer, name, {}).items()
        if state is not None
    }


def can_hold(cache: Any, place: StatePlace) -> bool:
    layer = cache.layers[place.layer] if place.layer < len(cache.layers) else None
    return isinstance(layer, LinearAttentionLayer) and not layer.record_past


def write_state(cache: Any, place: StatePlace, state: Tensor, columns: int) -> None:
    """That after so many columns of the batch."""
    layer = cache.layers[place.layer]
    if place.is_conv:
        layer.update_conv_state(state, place.number)
        if hasattr(layer, "cumulative_length_linear"):  # older releases do not count them
            layer.cumulative_length_linear.fill_(columns)
    else:
        layer.update_recurrent_state(state, place.number)
