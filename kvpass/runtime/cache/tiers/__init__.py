"""Where blocks go beside the cache's own memory. `tier` has the interface, and `cache/setup.py` the list."""
