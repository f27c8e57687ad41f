"""Serves requests from a plan: the engine, its KV cache, the sampler, and a folder for each feature.

It may import `weights` and `kernels`.
"""
