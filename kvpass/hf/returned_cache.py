"""The transformers cache that a call returns, or is given to extend.

kvpass cannot run on such a cache's tensors. So it notes on the cache which tokens it holds, and when
it comes back unchanged, finds those in its own.
"""

from collections.abc import Sequence
from itertools import chain, repeat
from math import inf
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvpass.errors import Unsupported
from kvpass.kernels.plan import Plan
from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request
from kvpass.runtime.texts import with_kv

_RECEIPT = "kvpass_receipt"
_MASKED = -1


class PassedCache(NamedTuple):
    cache: DynamicCache
    mask_length: int | None  # `generate` drops a mask of ones


def fill_cache(
    cache: Cache, engine: Engine, requests: Sequence[Request], mask: Tensor | None, length: int
) -> None:
    """Appends each request's KV, in the columns of its tokens. Masked columns are zero."""
    device, start = engine.decoder.backend.device, int(cache.get_seq_length())
    is_token = torch.ones(len(requests), length, dtype=torch.bool, device=device)
    if mask is not None:
        is_token[:, : mask.shape[1]] = mask.to(device) > 0

    layers: list[list[Tensor]] = []  # keys and values, as [batch, kv_heads, columns, size]
    new = is_token[:, start:]
    counts, has_holes = new.sum(1).tolist(), bool((new[:, :-1] & ~new[:, 1:]).any())
    for row, (request, count) in enumerate(zip(requests, counts, strict=True)):
        columns = new[row] if has_holes else slice(length - start - count, None)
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
    for layer in range(len(layers)):
        cache.update(*layers[layer], layer)
        layers[layer].clear()
    if type(cache) is DynamicCache and requests[0].embeddings is None:
        ids = torch.full(is_token.shape, _MASKED, device="cpu")
        ids[is_token.cpu()] = ids.new_tensor([token for request in requests for token in request.tokens])
        # Plain values, so that a copy of the cache is known too, and a saved one loads without kvpass.
        setattr(cache, _RECEIPT, (engine.name, _digest(cache), ids))


def keeps_whole_text(cache: Cache, plan: Plan) -> bool:
    """Whether it would keep KV from behind a layer's window."""
    kept = [
        own.sliding_window
        if type(own) is DynamicSlidingWindowLayer and not getattr(own, "record_past", 0)
        else inf
        for own in cache.layers
    ]
    return any(
        0 < layer.window < length
        for layer, length in zip(plan.layers, chain(kept, repeat(inf)), strict=False)
    )


def whole_prompt(passed: PassedCache, engine: Engine, input_ids: Tensor, mask: Tensor | None) -> Tensor:
    """The ids of all columns, those in the cache first. Raises Unsupported if they are not known."""
    cache, length = passed.cache, passed.mask_length or input_ids.shape[1]
    _check_layers(cache, engine)
    past = cache.get_seq_length()
    new = input_ids[:, past:] if length == input_ids.shape[1] else input_ids
    if not new.shape[1] or past + new.shape[1] != length:
        raise Unsupported("the call passes past_key_values that do not fit the lengths of its ids and mask")
    if not past:
        return input_ids
    name, digest, ids = getattr(cache, _RECEIPT, ("", "", input_ids))
    if name != engine.name or digest != _digest(cache):
        raise Unsupported("the call passes past_key_values that are not as this optimized model left them")
    is_token = torch.ones(len(new), past, dtype=torch.bool) if mask is None else mask[:, :past] > 0
    if not torch.equal(is_token.cpu(), ids != _MASKED):
        raise Unsupported("the call passes past_key_values that were filled for other rows, or another mask")
    return torch.cat([ids.to(new.device), new], dim=1)


def _check_layers(cache: DynamicCache, engine: Engine) -> None:
    windows = [layer.window for layer in engine.decoder.plan.layers]
    keeps_enough = all(
        type(layer) is DynamicLayer
        or (type(layer) is DynamicSlidingWindowLayer and window and layer.sliding_window >= window)
        for layer, window in zip(cache.layers, windows, strict=False)
    )
    if not keeps_enough or cache.offloading or not engine.decoder.matches_own_cache:
        raise Unsupported("the call passes past_key_values with a layout that kvpass cannot fill")


def _digest(cache: DynamicCache) -> str:
    state = xxhash.xxh3_128(seed=cache.get_seq_length())
    for tensor in (t for layer in cache.layers for t in (layer.keys, layer.values) if t is not None):
        state.update(f"{tensor.dtype}{tensor.shape}".encode())
        state.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()
