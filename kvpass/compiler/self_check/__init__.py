"""The last guard for a model that nobody has tried: its plan and its kernels against the original code.

It may import `capture`, `runtime` and what lies below them.
"""
