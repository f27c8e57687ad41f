"""The last guard for a model that nobody has tried: a new plan against the original code, and the kernels too.

It may import `capture`, `runtime` and what lies below them.
"""
