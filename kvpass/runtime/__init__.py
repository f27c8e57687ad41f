"""Serves requests from a plan: the engine, its KV pool, and the adapter for `generate`.

It may import `weights` and `kernels`.
"""
