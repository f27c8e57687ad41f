"""Where blocks go beside the cache's own memory. `tier` has the interface, `runtime/setup.py` the list."""
