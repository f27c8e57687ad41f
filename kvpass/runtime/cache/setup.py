"""From the options to a decoder's cache and engine."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

import torch

from kvpass.errors import Unsupported
from kvpass.options import Options
from kvpass.runtime.cache.compact import basis_file
from kvpass.runtime.cache.compact.channels import Channels
from kvpass.runtime.cache.compact.codec import Codec
from kvpass.runtime.cache.compact.fitting import Fit
from kvpass.runtime.cache.compact.sampling import sample_kv
from kvpass.runtime.cache.disk import DEFAULT_CAP, DiskTier
from kvpass.runtime.cache.fingerprint import Fingerprint
from kvpass.runtime.cache.folder import Folder
from kvpass.runtime.cache.host import HostTier
from kvpass.runtime.cache.numerics import kernels_of
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.spread_storage import SpreadStorage
from kvpass.runtime.chunks.blending import Blender
from kvpass.runtime.chunks.repair import DEFAULT_SHARE
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.engine import Engine
from kvpass.runtime.out_of_memory import reporting_memory
from kvpass.system.sizes import free_memory, parse_size

_HOST_SHARE_OF_FREE_MEMORY, _HOST_TIMES_BUDGET = 0.25, 4
_log = logging.getLogger(__name__)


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
    return Engine(decoder, make_cache(decoder, options, note, lends_chunks=blender is not None), blender)


def make_cache(
    decoder: Decoder,
    options: Options,
    note: Callable[[Unsupported, str], None] = lambda cause, consequence: None,
    lends_chunks: bool = False,
) -> PrefixCache:
    limit = parse_size(options.cache_memory)
    if options.reuse == "off":
        return PrefixCache(decoder.kv, limit, fingerprint=None)
    fingerprint = functools.cache(functools.partial(_fingerprint, decoder))
    codec = None
    if options.cache_codec:
        try:
            codec = _codec(decoder, fingerprint().digest)
        except Unsupported as cause:
            note(cause, f"cache_codec={options.cache_codec!r} was not applied")
    has_host_tier = _has_own_memory(decoder.kv.device) and not isinstance(decoder.kv, SpreadStorage)
    host = HostTier(decoder.kv, _host_limit(limit)) if has_host_tier and not codec else None
    # Without a folder, blocks never leave their engine, which is replaced if the model changes.
    root, disk = b"", None
    if options.cache_dir is not None:
        root = fingerprint().digest + (codec.basis.digest if codec else b"")
        folder = Folder(Path(options.cache_dir), parse_size(options.cache_disk) or DEFAULT_CAP)
        disk = DiskTier(folder, fingerprint(), decoder.kv, codec)
    return PrefixCache(decoder.kv, limit, root, disk, host, lends_chunks, codec)


def _fingerprint(decoder: Decoder) -> Fingerprint:
    ranks = decoder.ranks
    variant = kernels_of(decoder) + (f", rank {ranks.rank} of {ranks.count}" if ranks.count > 1 else "")
    return Fingerprint(decoder.plan, variant, decoder.tensors)


def _codec(decoder: Decoder, fingerprint: bytes) -> Codec:
    channels = Channels(decoder)
    if (basis := basis_file.load(fingerprint, channels.count)) is None:
        _log.warning("kvpass is fitting cache_codec to this model, once. That may take some minutes.")
        with reporting_memory(), torch.autocast("cpu", enabled=False):
            basis = Fit(sample_kv(decoder, channels)).basis()
        basis_file.store(fingerprint, basis)
    return Codec(decoder.kv, channels, basis)


def _has_own_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def _host_limit(budget: int | None) -> int:
    share = int(_HOST_SHARE_OF_FREE_MEMORY * free_memory(torch.device("cpu")))
    return min(share, _HOST_TIMES_BUDGET * budget) if budget else share
