"""With this folder on PYTHONPATH, Python takes the kernels of `make test-avx512` for the installed ones."""

import importlib.util
import sys
from pathlib import Path

_NAME = "kvpass.kernels.cpu._native"
(_library,) = (Path(__file__).parents[2] / "build" / "emulated").glob("_native*.so")
_spec = importlib.util.spec_from_file_location(_NAME, _library)
sys.modules[_NAME] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_NAME])
