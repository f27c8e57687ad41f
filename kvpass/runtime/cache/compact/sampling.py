"""The KV of text that the model writes itself, and how much an error in each channel would matter."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpass.errors import Unsupported
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.batch import Batch
from kvpass.runtime.cache.budget import Shortage
from kvpass.runtime.cache.compact.channels import Channels
from kvpass.runtime.cache.index import Place
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.chunks.sources import SINK_TOKENS
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.queries import Queries
from kvpass.runtime.request import Request
from kvpass.runtime.rotation import Rotation

TEXTS, LENGTH = 24, 256
_TOGETHER = 12
_WATCHED_TEXTS = 4  # of each such batch
# A head that rests on these texts may work on others, so each counts for this share of the average one too.
_IDLE_SHARE = 0.1


class Sample(NamedTuple):
    texts: list[Tensor]  # each [channels, tokens] in bf16, without its sink
    harm: Tensor  # [channels]: of an error, per square of its size
    layer_channels: int  # in the widest


@torch.inference_mode()
def sample_kv(decoder: Decoder, channels: Channels) -> Sample:
    """No other cache may be using the decoder's storage."""
    longest = min(LENGTH, decoder.positions.end, decoder.plan.stable_length or LENGTH)
    if (length := longest // BLOCK_SIZE * BLOCK_SIZE) == 0:
        raise Unsupported(f"the model's texts are shorter than a block of {BLOCK_SIZE} tokens")
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(TEXTS, length, generator=generator, dtype=torch.float32, device="cpu")
    cache, texts, harms = PrefixCache(decoder.kv, slides=False), [], []
    try:
        for batch in draws.split(min(_TOGETHER, decoder.step_tokens)):
            requests, steps = _write(decoder, cache, batch)
            for row, request in enumerate(requests):
                texts.append(_vectors_of(request, cache, channels))
                if row < _WATCHED_TEXTS:
                    harms.append(_harm_in(request, _queries_of(row, steps), cache, channels))
                cache.release(request)
    except Shortage:
        raise MemoryError from None
    finally:
        cache.reset(keep=False)
    return Sample(texts, torch.stack(harms).nan_to_num(0, 0, 0).mean(0), channels.in_widest_layer)


def _write(decoder: Decoder, cache: PrefixCache, draws: Tensor) -> tuple[list[Request], list[list[Queries]]]:
    """Texts from random first tokens on, and each layer's queries in the steps of their last quarter.

    Their last eighth repeats an earlier passage, which sets the heads to work that look things up.
    """
    length, vocabulary = draws.shape[1], decoder.vocabulary
    requests = [Request([int(draw * vocabulary) % vocabulary], shared_tokens=0) for draw in draws[:, 0]]
    steps = []
    for request in requests:
        cache.attach(request)
    for end in range(1, length + 1):
        for request in requests:
            cache.allocate(request, end)
        layers = range(len(decoder.plan.layers) if end > length * 3 // 4 else 0)
        logits, queries = decoder.watch(Batch(dict.fromkeys(requests, end)).step(cache.groups), layers)
        steps += [queries] if queries else []
        totals = logits[:, :vocabulary].cpu().softmax(-1).cumsum(-1)
        drawn = torch.searchsorted(totals, draws[:, end % length, None].contiguous()).clamp(
            max=vocabulary - 1
        )
        for request, token in zip(requests, drawn[:, 0].tolist(), strict=True):
            cache.advance(request, end)
            request.tokens.append(token if end < length * 7 // 8 else request.tokens[end - length * 5 // 8])
    return requests, steps


def _vectors_of(request: Request, cache: PrefixCache, channels: Channels) -> Tensor:
    vectors = []
    for index, start in enumerate(range(0, request.computed, BLOCK_SIZE)):
        sealed = cache.is_sealed(index)
        packed = cache.storage.pack(cache.blocks_of(request, index, sealed), sealed, BLOCK_SIZE)
        vectors.append(channels.of(torch.from_numpy(packed), sealed, Place(start, start)))
    return torch.cat(vectors, 1)[:, SINK_TOKENS:].nan_to_num_(0, 0, 0).bfloat16()


def _queries_of(row: int, steps: Sequence[Sequence[Queries]]) -> list[Queries]:
    return [
        parts[0]._replace(rotated=torch.stack([part.rotated[row] for part in parts]).cpu())
        for parts in zip(*steps, strict=True)
    ]


def _harm_in(request: Request, queries: Sequence[Queries], cache: PrefixCache, channels: Channels) -> Tensor:
    harms = []
    for layer, (own, rotation) in enumerate(zip(queries, channels.rotations, strict=True)):
        kv = cache.storage.read(layer, cache.tables_of(request), request.computed)
        harms += _harm_to_attention(own, kv[0].cpu(), kv[1].cpu().float(), rotation)
    return torch.cat(harms)


def _harm_to_attention(
    queries: Queries, keys: Tensor, values: Tensor, rotation: Rotation | None
) -> list[Tensor]:
    """Of keys and of values, to first order, and relative to what the layer takes from the same tokens.

    An error in a value reaches the result times its share of attention. One in a key moves that share, by its
    product with the query, and so moves the result towards that token's value.
    """
    shares = queries.shares_of(queries.keys_among(keys, values))  # [kv_heads, group, queries, length]
    earlier = slice(SINK_TOKENS, keys.shape[1] - len(queries.rotated))
    weights, theirs = shares[..., earlier].square(), values[:, None, earlier]
    distances = torch.cdist(shares @ values[:, None], theirs).square()
    reach, pull = (x + _IDLE_SHARE * x.mean() for x in (weights.sum(-1), (weights * distances).sum(-1)))

    squares, latent = queries.grouped(len(keys)).square().tensor_split([keys.shape[-1]], -1)
    if rotation:  # which mixes two columns, by an angle that depends on the distance
        squares = (squares + squares[..., rotation.partners()]) / 2
    of_keys = torch.einsum("hgt,thgd->hd", pull, squares)
    of_values = reach.sum((1, 2))[:, None].expand(-1, values.shape[-1])
    taken = (of_values * theirs[:, 0].var(1)).sum()
    if latent.numel():
        of_values = of_values + torch.einsum("hgt,thgd->hd", pull, latent)
    return [(of_keys / taken).flatten(), (of_values / taken).flatten()]
