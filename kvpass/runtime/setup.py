"""From the options to a decoder's cache and engine."""

import functools
import logging
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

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
from kvpass.runtime.cache.state_lookup import StateLookup
from kvpass.runtime.cache.tiers.disk import DEFAULT_CAP, DiskTier
from kvpass.runtime.cache.tiers.fingerprint import Fingerprint
from kvpass.runtime.cache.tiers.folder import Folder
from kvpass.runtime.cache.tiers.host import HostTier
from kvpass.runtime.cache.tiers.tier import Blocks, Tier
from kvpass.runtime.chunks.lookup import ChunkLookup
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.engine import Engine
from kvpass.runtime.out_of_memory import reporting_memory
from kvpass.runtime.parallel.decoder import ShardedDecoder
from kvpass.runtime.parallel.engine import RankEngine
from kvpass.system.sizes import free_memory, parse_size

_HOST_SHARE_OF_FREE_MEMORY, _HOST_TIMES_BUDGET = 0.25, 4
_RECURRENT = "a recurrent layer's state sums up the whole text before it"
_log = logging.getLogger(__name__)


Note = Callable[[Unsupported, str], None]  # of a cause, and its consequence


class _Tiers(NamedTuple):
    """They are asked for a block in their order."""

    root: bytes | None  # of all addresses
    of_kv: list[Tier]
    of_states: list[Tier]


def make_engine(decoder: Decoder, options: Options, note: Note) -> Engine:
    limit, share = parse_size(options.cache_memory), options.recompute
    tiers = _Tiers(None, [], []) if options.reuse == "off" else _tiers(decoder, options, note)
    decoder.backend.faults.listener = note
    root, cache = (
        tiers.root,
        PrefixCache(decoder.kv, limit, tiers.root, tiers.of_kv, state_tiers=tiers.of_states),
    )
    lookup = StateLookup(cache, cache.recurrent) if cache.recurrent else Lookup(cache)
    if options.kv and not cache.paged:
        note(Unsupported("the model has no attention, and so no KV"), f"kv={options.kv!r} was not applied")
    if options.reuse == "chunks" and cache.recurrent:
        note(Unsupported(_RECURRENT), 'reuse="chunks" keeps to prefixes')
    elif options.reuse == "chunks":
        try:
            # Any part of a text may be borrowed, so windows keep it all.
            borrowing = ChunkLookup(
                PrefixCache(decoder.kv, limit, root, tiers.of_kv, slides=False), decoder, share
            )
        except Unsupported as cause:
            note(cause, 'reuse="chunks" keeps to prefixes')
        else:
            # With every token computed again there is nothing to borrow, and the KV is exact.
            lookup = lookup if share == 1 else borrowing
    return RankEngine(decoder, lookup) if isinstance(decoder, ShardedDecoder) else Engine(decoder, lookup)


def rebind(engine: Engine, tensors: Mapping[str, Tensor], changed: Set[str]) -> None:
    """Gives an engine with a plain decoder and no codec new values for these weights. It loses its KV."""
    with engine.exclusive() as cache:
        engine.scheduler.reset(keep=False)
        engine.rename()
        engine.decoder.rebind(tensors, changed)
        if disk := disk_of(engine):
            disk.fingerprint.read(tensors)
            cache.fingerprint = disk.fingerprint.digest


def disk_of(engine: Engine | None) -> DiskTier | None:
    tiers = engine.lookup.cache.all_tiers if engine else ()
    return next((tier for tier in tiers if isinstance(tier, DiskTier)), None)


def _tiers(decoder: Decoder, options: Options, note: Note) -> _Tiers:
    fingerprint = functools.cache(functools.partial(_fingerprint, decoder))
    codec = None
    if options.cache_codec:
        try:
            if decoder.kv.states:
                raise Unsupported("the codec has no compact form for a recurrent layer's state")
            codec = _codec(decoder, fingerprint().digest)
        except Unsupported as cause:
            note(cause, f"cache_codec={options.cache_codec!r} was not applied")
    # Without a folder, blocks never leave their engine, which is replaced if the model changes.
    root, folder = b"", None
    if options.cache_dir is not None:
        root = fingerprint().digest + (codec.basis.digest if codec else b"")
        folder = Folder(Path(options.cache_dir), parse_size(options.cache_disk) or DEFAULT_CAP)
    storages = [decoder.kv if decoder.kv.windows else None, decoder.kv.states]

    def tiers_for(storage: Blocks | None) -> list[Tier]:
        if storage is None:
            return []
        disk = DiskTier(folder, fingerprint(), storage, codec) if folder else None
        has_host = _has_own_memory(decoder.kv.device) and not codec
        host_limit = has_host and _host_limit(parse_size(options.cache_memory)) // sum(map(bool, storages))
        tiers = [
            HostTier(storage, host_limit) if has_host else None,
            codec and CompactTier(codec, disk),
            disk,
        ]
        return [tier for tier in tiers if tier]

    return _Tiers(root, *map(tiers_for, storages))


def _fingerprint(decoder: Decoder) -> Fingerprint:
    variant = kernels_of(decoder)
    if isinstance(decoder, ShardedDecoder):
        variant += f", rank {decoder.ranks.rank} of {decoder.ranks.count}"
    return Fingerprint(decoder.plan, variant, decoder.tensors, decoder.backend.faults)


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
