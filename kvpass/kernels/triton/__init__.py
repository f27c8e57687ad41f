"""The op set for NVIDIA GPUs. Only `target` may be imported where Triton is not installed.

Each op is a kernel, and beside it a function of the op's name that says how to launch it.
"""
