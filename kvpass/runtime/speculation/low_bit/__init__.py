"""Drafts from a 4-bit copy of the model's matrices, which reads the model's own KV.

No token depends on the copy, so it is neither checked nor kept up to date with every change.
"""
