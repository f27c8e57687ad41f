"""Python runs this first in the processes that tests start, as `conftest` puts this folder on their path.

The cycle collector would walk through all of torch and transformers as they are imported, and again at exit.
"""

import atexit
import gc
import sys

gc.set_threshold(200_000)
# The commands do this for themselves.
atexit.register(lambda: "kvpass.cli" in sys.modules or gc.freeze())
