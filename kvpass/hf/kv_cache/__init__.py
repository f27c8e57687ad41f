"""`KVCache`, for people who drive a model themselves. It may import `kernels`, for the sealed format."""

from kvpass.hf.kv_cache.kv_cache import KVCache

__all__ = ["KVCache"]
