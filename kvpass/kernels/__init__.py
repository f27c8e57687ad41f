"""The op set, the plan that strings ops together, and the backends that run a plan.

Kernels know nothing of transformers, and import only `upstream`, `system` and `errors`.
"""
