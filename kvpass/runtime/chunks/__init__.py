"""`reuse="chunks"`: KV that was computed at another place in another text is moved, and partly repaired.

`lookup` is the way in. This package may import the cache, the decoder and the requests.
"""
