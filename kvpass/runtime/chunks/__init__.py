"""`reuse="chunks"`: KV that was computed at another place in another text is moved, and partly repaired.

`sources` finds the known text. This package may import the cache, the decoder and the requests.
"""
