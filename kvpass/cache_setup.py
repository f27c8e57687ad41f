"""From the options to a decoder's cache."""

from pathlib import Path

from transformers import PreTrainedModel

from kvpass.options import Options
from kvpass.runtime.cache.disk import DEFAULT_CAP, DiskTier
from kvpass.runtime.cache.fingerprint import Fingerprint
from kvpass.runtime.cache.folder import Folder
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.decoder import Decoder
from kvpass.sizes import parse_size
from kvpass.weights.model_tensors import named_tensors


def make_cache(model: PreTrainedModel, decoder: Decoder, options: Options) -> PrefixCache:
    limit = parse_size(options.cache_memory)
    if options.cache_dir is None:
        # These blocks never leave their engine, which is replaced if the model changes.
        return PrefixCache(decoder.kv, limit, fingerprint=None if options.reuse == "off" else b"")
    fingerprint = Fingerprint(decoder.backend, named_tensors(model))
    folder = Folder(Path(options.cache_dir), parse_size(options.cache_disk) or DEFAULT_CAP)
    return PrefixCache(decoder.kv, limit, fingerprint.digest, DiskTier(folder, fingerprint, decoder.kv))
