"""`verify`, its baselines, and what a lossy option costs.

It may import the public functions and all below them.
"""
