"""What kvpass raises and warns. Every layer may import this."""


class KVPassError(Exception):
    """The base of every error that kvpass raises on purpose."""


class Unsupported(KVPassError):
    """kvpass cannot serve this model or call. The original code runs instead, unless `strict=True`."""


class OutOfRoom(KVPassError):
    """The requests' KV does not fit in `cache_memory` together."""


class FallbackWarning(UserWarning):
    """Something runs on the original code, or on torch, instead of kvpass's kernels."""
