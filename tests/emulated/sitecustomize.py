"""With this folder on PYTHONPATH, Python takes the kernels that are in build/$KVPASS_TEST_BUILD."""

import importlib.util
import os
import sys
from pathlib import Path

_NAME = "kvpass.kernels.cpu._native"
(_library,) = (Path(__file__).parents[2] / "build" / os.environ["KVPASS_TEST_BUILD"]).glob("_native*.so")
_spec = importlib.util.spec_from_file_location(_NAME, _library)
sys.modules[_NAME] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_NAME])
