"""The attention, mask and experts functions that a model is captured with."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedConfig
from transformers.integrations.moe import ExpertsInterface

from kvpass.compiler.capture.call_trace import traced
from kvpass.compiler.capture.experts import record_experts
from kvpass.compiler.capture.masks import Fills, MaskFunction, Window, window_of
from kvpass.compiler.capture.recorder import Recorder
from kvpass.errors import Unsupported
from kvpass.kernels.ops import changed
from kvpass.passes.captured_ops import CausalAttention

IMPLEMENTATION = "kvpass_capture"
# Arguments that reach attention without bearing on its result. The mask alone decides the window.
_HARMLESS = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "sliding_window"}
# A model that could be served only for shorter texts could not be checked.
_SHORTEST = 8


@dataclass
class _Mask:
    tensor: Tensor
    function: MaskFunction
    local_size: int | None
    window: Window | None = None

    def is_in(self, given: Tensor | None) -> bool:
        """It may come as a view of all of itself."""
        return isinstance(given, Tensor) and given.dtype == torch.bool and given.is_set_to(self.tensor)


@dataclass
class _Capture:
    recorder: Recorder
    original: str | None  # the model's own implementation
    fills: Fills = field(default_factory=Fills)
    masks: list[_Mask] = field(default_factory=list)
    kept: dict[int, dict[int, int]] = field(default_factory=dict)  # by a config's id, and then by layer


_capture: ContextVar[_Capture] = ContextVar("capture")


@contextmanager
def capturing(recorder: Recorder, original: str | None) -> Iterator[None]:
    """Within this, a model whose config names IMPLEMENTATION records its attention and its experts as ops."""
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)
    ExpertsInterface.register(IMPLEMENTATION, _experts)
    token = _capture.set(_Capture(recorder, original))
    try:
        with _capture.get().fills, recorder.recording():
            yield
    finally:
        _capture.reset(token)


def _experts(*args: Any, **kwargs: Any) -> Tensor:
    return record_experts(_capture.get().recorder, *args, **kwargs)


def _mask(
    q_length: int, mask_function: MaskFunction, device: torch.device, local_size: int | None = None, **_: Any
) -> Tensor:
    """A stand-in, by which attention finds the mask function that the model meant for its layer."""
    tensor = torch.ones(1, 1, q_length, q_length, dtype=torch.bool, device=device).tril()
    _capture.get().masks.append(_Mask(tensor, mask_function, local_size))
    return tensor


def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, key_size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,  # [1, tokens, places]: the keys that an indexer has selected
    **others: Any,
) -> tuple[Tensor, None]:
    if dropout:
        raise Unsupported("its attention uses dropout, as it does until model.eval() is called")
    # With a mask, transformers' own implementations follow the mask and not this flag.
    others.pop("is_causal", None)
    for name, argument in others.items():
        if name not in _HARMLESS and argument is not None and argument is not False:
            raise Unsupported(f"its attention takes the argument {name!r}")
    if len(query) != 1 or key.shape[:3] != value.shape[:3] or key.shape[2] != query.shape[2]:
        raise Unsupported("its attention reads other keys than those of its tokens")

    window = _window(attention_mask, query.device) if indices is None else Window(0)
    layer = getattr(module, "layer_idx", None)
    q, k, v = (x.transpose(1, 2).flatten(2) for x in (query, key, value))
    op = CausalAttention(
        q=q,
        k=k,
        v=v,
        kv_heads=key.shape[1],
        scale=float(query.shape[-1] ** -0.5 if scaling is None else scaling),
        window=window.size,
        # transformers' sdpa either ignores the cap or, in newer releases, refuses it.
        softcap=0.0 if _capture.get().original == "sdpa" else float(softcap or 0),
        kv_dtype=torch.promote_types(key.dtype, value.dtype),
        cache_index=layer if isinstance(layer, int) else None,
    )
    if window.chunked:
        op = changed(op, chunked=True)
    if indices is not None:
        op = changed(op, indexed=True, longest=_longest_unselected(indices, attention_mask))
    elif not window.size and (kept := _kept_by_cache(module, op.cache_index)) >= _SHORTEST:
        op = changed(op, window=kept, longest=kept)
    # transformers' sdpa ignores them.
    if s_aux is not None and _capture.get().original != "sdpa":
        op = changed(op, sinks=s_aux)
    return _capture.get().recorder.call_opaque(op).unflatten(2, (query.shape[1], -1)), None


def _longest_unselected(indices: Tensor, mask: Tensor | None) -> int:
    """The length up to which an indexer has places for all keys. The self-check sees that it fills them."""
    with _capture.get().recorder.paused():
        is_causal = mask is not None and torch.equal(
            mask == 0, torch.ones_like(mask, dtype=torch.bool).tril()
        )
    if not is_causal or indices.shape[-1] < _SHORTEST:
        raise Unsupported("its attention reads only the keys that an indexer selects")
    return indices.shape[-1]


def _kept_by_cache(module: nn.Module, layer: int | None) -> int:
    """How many keys the model's own cache gives a query, whatever the mask shows. 0 for all."""
    capture, config = _capture.get(), getattr(module, "config", None)
    if layer is None or not isinstance(config, PreTrainedConfig):
        return 0
    if id(config) not in capture.kept:
        with capture.recorder.paused():
            layers = DynamicCache(config=config).layers
        capture.kept[id(config)] = {i: getattr(own, "sliding_window", 0) for i, own in enumerate(layers)}
    return capture.kept[id(config)].get(layer, 0)


def _window(tensor: Tensor | None, device: torch.device) -> Window:
    capture = _capture.get()
    with capture.recorder.paused():
        mask = next((mask for mask in capture.masks if mask.is_in(tensor)), None)
    if mask is None:
        raise Unsupported("it builds its own attention mask")
    if mask.window is None:
        # On a short text, the original code may never call it.
        with capture.recorder.paused(), traced():
            mask.window = window_of(mask.function, mask.local_size, device, capture.fills)
    return mask.window
