"""kvpass makes a Hugging Face causal LM generate as fast as a dedicated engine, with the same answers.

Imports point one way: cli -> serve -> this level -> hf -> compiler -> runtime, passes -> weights -> kernels.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from kvpass.errors import FallbackWarning, KVPassError
from kvpass.options import Options

if TYPE_CHECKING:
    from kvpass.api import cache, optimize, report, restore
    from kvpass.hf.cache_handle import CacheHandle, CacheStats
    from kvpass.hf.kv_cache import KVCache
    from kvpass.loading import load
    from kvpass.quality.verification import Verdict, verify
    from kvpass.quantizing import quantize
    from kvpass.reporting import Report
    from kvpass.runtime.parallel.data_parallel import map_prompts, split_prompts

# These import torch and transformers, which takes seconds that `kvpass --help` should not wait.
_HOMES = {
    "api": ("cache", "optimize", "report", "restore"),
    "hf.cache_handle": ("CacheHandle", "CacheStats"),
    "runtime.parallel.data_parallel": ("map_prompts", "split_prompts"),
    "loading": ("load",),
    "quantizing": ("quantize",),
    "reporting": ("Report",),
    "hf.kv_cache": ("KVCache",),
    "quality.verification": ("Verdict", "verify"),
}
__all__ = [
    "CacheHandle",
    "CacheStats",
    "FallbackWarning",
    "KVCache",
    "KVPassError",
    "Options",
    "Report",
    "Verdict",
    "cache",
    "load",
    "map_prompts",
    "optimize",
    "quantize",
    "report",
    "restore",
    "split_prompts",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("kvpass")
    if name in __all__:
        # All at once, so that no later call stops to import.
        with importlib.import_module("kvpass.system.garbage").collection_paused():
            importlib.import_module("kvpass.upstream.versions").check_transformers()
            for home, names in _HOMES.items():
                module = importlib.import_module(f"kvpass.{home}")
                globals().update({own: globals().get(own) or getattr(module, own) for own in names})
        return globals()[name]
    if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"kvpass.{name}"):
        return importlib.import_module(f"kvpass.{name}")
    raise AttributeError(f"module 'kvpass' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
