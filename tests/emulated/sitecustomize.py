"""With this folder on PYTHONPATH, Python takes the kernels that are in build/$KVPASS_TEST_BUILD."""

import importlib.util
import os
import sys
from pathlib import Path


class _OtherBuild:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "kvpass.kernels.cpu._native":
            return None
        (library,) = (Path(__file__).parents[2] / "build" / os.environ["KVPASS_TEST_BUILD"]).glob(
            "_native*.so"
        )
        return importlib.util.spec_from_file_location(name, library)


sys.meta_path.insert(0, _OtherBuild)
