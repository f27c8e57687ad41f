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
from kvpass.runtime.cache.compact.tier import CompactTier
from kvpass.runtime.cache.lookup import Lookup
from kvpass.runtime.cache.numerics import kernels_of
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.tiers.disk import DEFAULT_CAP, DiskTier
from kvpass.runtime.cache.tiers.fingerprint import Fingerprint
from kvpass.runtime.cache.tiers.folder import Folder
from kvpass.runtime.cache.tiers.host import HostTier
from kvpass.runtime.cache.tiers.tier import Tier
from kvpass.runtime.chunks.blending import ChunkLookup
from kvpass.runtime.chunks.repair import DEFAULT_SHARE
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.engine import Engine
from kvpass.runtime.out_of_memory import reporting_memory
from kvpass.runtime.parallel.decoder import ShardedDecoder
from kvpass.runtime.parallel.engine import RankEngine
from kvpass.system.sizes import free_memory, parse_size

_HOST_SHARE_OF_FREE_MEMORY, _HOST_TIMES_BUDGET = 0.25, 4
_log = logging.getLogger(__name__)


Note = Callable[[Unsupported, str], None]  # of a cause, and its consequence


def make_engine(decoder: Decoder, options: Options, note: Note) -> Engine:
    limit, share = (
        parse_size(options.cache_memory),
        DEFAULT_SHARE if options.recompute is None else options.recompute,
    )
    root, tiers = (None, []) if options.reuse == "off" else _tiers(decoder, options, note)
    lookup = Lookup(PrefixCache(decoder.kv, limit, root, tiers))
    if options.reuse == "chunks":
        try:
            # Any part of a text may be borrowed, so windows keep it all.
            borrowing = ChunkLookup(PrefixCache(decoder.kv, limit, root, tiers, slides=False), decoder, share)
        except Unsupported as cause:
            note(cause, 'reuse="chunks" keeps to prefixes')
        else:
            # With every token computed again there is nothing to borrow, and the KV is exact.
            lookup = borrowing if share < 1 else lookup
    return RankEngine(decoder, lookup) if isinstance(decoder, ShardedDecoder) else Engine(decoder, lookup)


def disk_of(engine: Engine | None) -> DiskTier | None:
    tiers = engine.lookup.cache.tiers if engine else ()
    return next((tier for tier in tiers if isinstance(tier, DiskTier)), None)


def _tiers(decoder: Decoder, options: Options, note: Note) -> tuple[bytes, list[Tier]]:
    """With the root of all addresses. They are asked for a block in this order."""
    fingerprint = functools.cache(functools.partial(_fingerprint, decoder))
    codec = None
    if options.cache_codec:
        try:
            codec = _codec(decoder, fingerprint().digest)
        except Unsupported as cause:
            note(cause, f"cache_codec={options.cache_codec!r} was not applied")
    # Without a folder, blocks never leave their engine, which is replaced if the model changes.
    root, disk = b"", None
    if options.cache_dir is not None:
        root = fingerprint().digest + (codec.basis.digest if codec else b"")
        folder = Folder(Path(options.cache_dir), parse_size(options.cache_disk) or DEFAULT_CAP)
        disk = DiskTier(folder, fingerprint(), decoder.kv, codec)
    has_host = _has_own_memory(decoder.kv.device) and not codec
    tiers = [
        HostTier(decoder.kv, _host_limit(parse_size(options.cache_memory))) if has_host else None,
        CompactTier(codec, disk) if codec else None,
        disk,
    ]
    return root, [tier for tier in tiers if tier]


def _fingerprint(decoder: Decoder) -> Fingerprint:
    variant = kernels_of(decoder)
    if isinstance(decoder, ShardedDecoder):
        variant += f", rank {decoder.ranks.rank} of {decoder.ranks.count}"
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
