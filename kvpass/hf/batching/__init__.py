"""transformers' `generate_batch` and its manager, on the engine.

`methods` puts them on a model. The call's `settings` make a `completion` of each request, and the `runner`
runs those: on the caller's thread for `generate_batch`, and on one of its own for the `manager`.
"""
