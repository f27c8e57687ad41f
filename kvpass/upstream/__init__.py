"""All that depends on private names or versions of torch, transformers and accelerate.

Every layer may import this.
"""
