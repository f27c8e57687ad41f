"""The transformers cache that a call returns, or is given to extend.

kvpass cannot run on such a cache's tensors. So it notes on the cache which tokens it holds, and when
it comes back unchanged, finds those in its own.
"""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
)

from kvpass.errors import Unsupported
from kvpass.hf.padding import has_holes
from kvpass.hf.right_padding import RightPadded
from kvpass.kernels.plan import LayerKV
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request
from kvpass.runtime.texts import with_kv
from kvpass.upstream.cache_states import can_hold, states_in, write_state

_RECEIPT = "kvpass_receipt"
_NOT_CONTINUED = "from a call with images, embeddings or right padding"
_MASKED = -1
_WHOLE = DynamicLayer, LinearAttentionAndFullAttentionLayer
_SLIDING = DynamicSlidingWindowLayer, LinearAttentionAndSlidingWindowAttentionLayer


class PassedCache(NamedTuple):
    cache: DynamicCache
    mask_length: int | None  # `generate` drops a mask of ones


def fill_cache(
    cache: Cache,
    engine: Engine,
    requests: Sequence[Request],
    mask: Tensor | None,
    length: int,
    is_continued: bool = True,
) -> None:
    """Appends each request's KV, in the columns of its tokens. Masked columns are zero.

    Recurrent layers get the states after its last token. If it `is_continued`, `generate` can go on from it.
    """
    device, start = engine.decoder.backend.device, int(cache.get_seq_length())
    is_token = torch.ones(len(requests), length, dtype=torch.bool, device=device)
    if mask is not None:
        is_token[:, : mask.shape[1]] = mask.to(device) > 0

    layers: list[list[Tensor]] = []  # keys and values, as [batch, kv_heads, columns, size]
    own_cache, new = engine.decoder.own_cache, is_token[:, start:]
    with torch.inference_mode(False):  # as the caller may write to them
        states = [
            torch.empty(len(requests), *at.shape, dtype=at.dtype, device=device) for at in own_cache.states
        ]
    counts, is_scattered = new.sum(1).tolist(), has_holes(new)
    for row, (request, count) in enumerate(zip(requests, counts, strict=True)):
        columns = new[row] if is_scattered else slice(length - start - count, None)
        with with_kv(engine, request) as own:
            for layer in range(len(engine.decoder.plan.layers)):
                pair = engine.decoder.read_kv(layer, own.tables_of(request), request.computed)
                if not row:
                    with torch.inference_mode(False):  # as the caller may write to them
                        layers.append(
                            [x.new_zeros(len(requests), len(x), length - start, x.shape[2]) for x in pair]
                        )
                for dense, values in zip(layers[layer], pair, strict=True):
                    dense[row][:, columns] = values[:, request.computed - count :]
            if group := own.recurrent:
                for dense, state in zip(states, group.states.read(group.block_of(request)), strict=True):
                    dense[row].view(state.shape).copy_(state)
    for both, index in zip(layers, own_cache.kv, strict=True):
        cache.update(*both, index)
        both.clear()
    for place in own_cache.states:
        write_state(cache, place, states.pop(0), length)
    if any(r.overlay.patches or isinstance(r, RightPadded) for r in requests):
        setattr(cache, _RECEIPT, _NOT_CONTINUED)
    elif is_continued and type(cache) is DynamicCache:
        ids = torch.full(is_token.shape, _MASKED, device="cpu")
        ids[is_token.cpu()] = ids.new_tensor([token for request in requests for token in request.tokens])
        # Plain values, so that a copy of the cache is known too, and a saved one loads without kvpass.
        setattr(cache, _RECEIPT, (engine.name, _digest(cache), ids))


def keeps_whole_text(cache: Cache, decoder: Decoder) -> bool:
    """Whether it would keep KV from behind a layer's window."""
    return any(
        0
        < layer.window
        < (own.sliding_window if type(own) in _SLIDING and not getattr(own, "record_past", 0) else inf)
        for layer, own in _attention_layers(cache, decoder)
    )


def _attention_layers(cache: Cache, decoder: Decoder) -> Iterator[tuple[LayerKV, Any]]:
    """The plan's, each with the cache's. That is None if the cache will make it when it is needed."""
    for layer, index in zip(decoder.plan.layers, decoder.own_cache.kv, strict=False):
        yield layer, cache.layers[index] if index < len(cache.layers) else None


def whole_prompt(passed: PassedCache, engine: Engine, input_ids: Tensor, mask: Tensor | None) -> Tensor:
    """The ids of all columns, those in the cache first. Raises Unsupported if they are not known."""
    cache, length = passed.cache, passed.mask_length or input_ids.shape[1]
    _check_layers(cache, engine)
    past = int(cache.get_seq_length())
    new = input_ids[:, past:] if length == input_ids.shape[1] else input_ids
    if not new.shape[1] or past + new.shape[1] != length:
        raise Unsupported("the call passes past_key_values that do not fit the lengths of its ids and mask")
    if not past:
        return input_ids
    if isinstance(receipt := getattr(cache, _RECEIPT, ("", "", input_ids)), str):
        raise Unsupported(f"the call passes past_key_values {receipt}", remedy="Pass the whole text instead.")
    name, digest, ids = receipt
    if name != engine.name or digest != _digest(cache):
        raise Unsupported("the call passes past_key_values that are not as this optimized model left them")
    is_token = torch.ones(len(new), past, dtype=torch.bool) if mask is None else mask[:, :past] > 0
    if not torch.equal(is_token.cpu(), ids != _MASKED):
        raise Unsupported("the call passes past_key_values that were filled for other rows, or another mask")
    return torch.cat([ids.to(new.device), new], dim=1)


def _check_layers(cache: DynamicCache, engine: Engine) -> None:
    decoder = engine.decoder
    keeps_enough = all(
        own is None
        or type(own) in _WHOLE
        or (type(own) in _SLIDING and 0 < layer.window <= own.sliding_window)
        for layer, own in _attention_layers(cache, decoder)
    )
    holds_states = all(can_hold(cache, place) for place in decoder.own_cache.states)
    if not (keeps_enough and holds_states and decoder.matches_own_cache) or cache.offloading:
        raise Unsupported("the call passes past_key_values with a layout that kvpass cannot fill")


def _digest(cache: DynamicCache) -> str:
    state = xxhash.xxh3_128(seed=int(cache.get_seq_length()))
    kv = (getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values"))
    for tensor in (t for t in (*kv, *states_in(cache).values()) if t is not None):
        state.update(f"{tensor.dtype}{tensor.shape}".encode())
        state.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()
