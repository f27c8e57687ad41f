"""kvpass makes a Hugging Face causal LM generate as fast as a dedicated engine, with the same answers.

Imports point one way: this level -> capture, runtime -> passes -> weights -> kernels.
"""

from importlib.metadata import version

from kvpass.api import cache, optimize, report, restore
from kvpass.cache_handle import CacheHandle, CacheStats
from kvpass.data_parallel import map_prompts, split_prompts
from kvpass.errors import FallbackWarning, KVPassError
from kvpass.loading import load
from kvpass.options import Options
from kvpass.quantizing import quantize
from kvpass.reporting import Report
from kvpass.standalone import KVCache
from kvpass.verification import Verdict, verify

__version__ = version("kvpass")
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
