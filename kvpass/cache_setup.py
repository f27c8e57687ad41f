"""From the options to a decoder's cache and engine."""

from collections.abc import Callable
from pathlib import Path

import torch

from kvpass.errors import Unsupported
from kvpass.options import Options
from kvpass.runtime.cache.disk import DEFAULT_CAP, DiskTier
from kvpass.runtime.cache.fingerprint import Fingerprint
from kvpass.runtime.cache.folder import Folder
from kvpass.runtime.cache.host import HostTier
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.spread_storage import SpreadStorage
from kvpass.runtime.chunks.blending import Blender
from kvpass.runtime.chunks.repair import DEFAULT_SHARE
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.engine import Engine
from kvpass.sizes import free_memory, parse_size

_HOST_SHARE_OF_FREE_MEMORY, _HOST_TIMES_BUDGET = 0.25, 4


def make_engine(decoder: Decoder, options: Options, note: Callable[[Unsupported, str], None]) -> Engine:
    share = DEFAULT_SHARE if options.recompute is None else options.recompute
    blender = None
    if options.reuse == "chunks":
        try:
            blender = Blender(decoder, share)
        except Unsupported as cause:
            note(cause, 'reuse="chunks" keeps to prefixes')
    # With every token computed again there is nothing to borrow, and the KV is exact.
    blender = blender if share < 1 else None
    return Engine(decoder, make_cache(decoder, options, lends_chunks=blender is not None), blender)


def make_cache(decoder: Decoder, options: Options, lends_chunks: bool = False) -> PrefixCache:
    limit = parse_size(options.cache_memory)
    if options.reuse == "off":
        return PrefixCache(decoder.kv, limit, fingerprint=None)
    has_host_tier = _has_own_memory(decoder.kv.device) and not isinstance(decoder.kv, SpreadStorage)
    host = HostTier(decoder.kv, _host_limit(limit)) if has_host_tier else None
    if options.cache_dir is None:
        # These blocks never leave their engine, which is replaced if the model changes.
        return PrefixCache(decoder.kv, limit, fingerprint=b"", host=host, lends_chunks=lends_chunks)
    ranks = decoder.ranks
    variant = decoder.backend.variant + (f", rank {ranks.rank} of {ranks.count}" if ranks.count > 1 else "")
    fingerprint = Fingerprint(decoder.plan, variant, decoder.tensors)
    folder = Folder(Path(options.cache_dir), parse_size(options.cache_disk) or DEFAULT_CAP)
    disk = DiskTier(folder, fingerprint, decoder.kv)
    return PrefixCache(decoder.kv, limit, fingerprint.digest, disk, host, lends_chunks)


def _has_own_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def _host_limit(budget: int | None) -> int:
    share = int(_HOST_SHARE_OF_FREE_MEMORY * free_memory(torch.device("cpu")))
    return min(share, _HOST_TIMES_BUDGET * budget) if budget else share
