"""A model's tensors: reading them, quantising them, noticing changes, and putting them in the kernels' form.

It may import `kernels`.
"""
