"""The compiled module. A package that was installed without a compiler has none."""

import importlib
from typing import Any

from kvpass.system import forks

native: Any = None
OBSTACLE: str | None = None
try:
    native = importlib.import_module("kvpass.kernels.cpu._native")
except ImportError as error:
    OBSTACLE = (
        f"kvpass's CPU kernels are missing ({error}): install a C++17 compiler and Python's headers, "
        "then kvpass again with pip's --no-cache-dir"
    )
else:
    forks.around_fork(before=lambda: native.end_idle_threads())
