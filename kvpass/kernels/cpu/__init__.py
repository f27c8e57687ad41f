"""The native CPU backend. csrc/ holds the executor and kernels, built as the `_native` module."""
