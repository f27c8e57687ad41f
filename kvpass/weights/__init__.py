"""A model's tensors: finding them, noticing when they change, and putting them in the kernels' form.

It may import `kernels`.
"""
