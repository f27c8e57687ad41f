"""With this folder on PYTHONPATH, kvpass takes the emulated kernels. pytest imports it before any plugin."""

import sys

from cpus import native

sys.modules[native.__name__] = native
