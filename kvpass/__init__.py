"""kvpass makes a Hugging Face causal LM generate as fast as a dedicated engine, with the same answers.

Imports point one way: this level -> capture, runtime -> passes, weights -> kernels.
"""

from importlib.metadata import version

from kvpass.api import optimize, report, restore
from kvpass.errors import FallbackWarning, KVPassError
from kvpass.options import Options
from kvpass.reporting import Report
from kvpass.verification import Verdict, verify

__version__ = version("kvpass")
__all__ = [
    "FallbackWarning",
    "KVPassError",
    "Options",
    "Report",
    "Verdict",
    "optimize",
    "report",
    "restore",
    "verify",
]
