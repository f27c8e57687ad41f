"""From a transformers model to an ATen graph of one forward pass, with attention as one opaque op.

It may import `passes` and `kernels`.
"""
