"""FX graph in, FX graph out; one pass a file. `pipeline` gives their order, and `lower` makes the plan.

Passes match what a graph computes, never a class or attribute name. They may import `weights`
and `kernels`.
"""
