"""`KVCache`, for people who drive a model themselves. It may import `kernels`, for the sealed format."""

from kvpass.standalone.kv_cache import KVCache

__all__ = ["KVCache"]
