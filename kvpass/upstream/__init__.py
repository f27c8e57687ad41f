"""All that depends on private names or versions of torch, transformers and accelerate.

Every layer from `kernels` up may import this.
"""
