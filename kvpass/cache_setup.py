"""From the options to a decoder's cache."""

from pathlib import Path

import torch

from kvpass.options import Options
from kvpass.runtime.cache.disk import DEFAULT_CAP, DiskTier
from kvpass.runtime.cache.fingerprint import Fingerprint
from kvpass.runtime.cache.folder import Folder
from kvpass.runtime.cache.host import HostTier
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.spread_storage import SpreadStorage
from kvpass.runtime.decoder import Decoder
from kvpass.sizes import free_memory, parse_size

_HOST_SHARE_OF_FREE_MEMORY, _HOST_TIMES_BUDGET = 0.25, 4


def make_cache(decoder: Decoder, options: Options) -> PrefixCache:
    limit = parse_size(options.cache_memory)
    if options.reuse == "off":
        return PrefixCache(decoder.kv, limit, fingerprint=None)
    has_host_tier = _has_own_memory(decoder.kv.device) and not isinstance(decoder.kv, SpreadStorage)
    host = HostTier(decoder.kv, _host_limit(limit)) if has_host_tier else None
    if options.cache_dir is None:
        # These blocks never leave their engine, which is replaced if the model changes.
        return PrefixCache(decoder.kv, limit, fingerprint=b"", host=host)
    ranks = decoder.ranks
    variant = decoder.backend.variant + (f", rank {ranks.rank} of {ranks.count}" if ranks.count > 1 else "")
    fingerprint = Fingerprint(decoder.plan, variant, decoder.tensors)
    folder = Folder(Path(options.cache_dir), parse_size(options.cache_disk) or DEFAULT_CAP)
    return PrefixCache(decoder.kv, limit, fingerprint.digest, DiskTier(folder, fingerprint, decoder.kv), host)


def _has_own_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def _host_limit(budget: int | None) -> int:
    share = int(_HOST_SHARE_OF_FREE_MEMORY * free_memory(torch.device("cpu")))
    return min(share, _HOST_TIMES_BUDGET * budget) if budget else share
