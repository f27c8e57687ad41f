"""Python runs this first in the processes that tests start, as `conftest` puts this folder on their path.

The cycle collector would walk through all of torch and transformers as they are imported, and again at exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
