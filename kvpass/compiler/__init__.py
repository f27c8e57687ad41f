"""A model in, a checked decoder out: capture, guards, the self-check, stored plans, and `torch.compile`.

It may import `runtime`, `passes`, `weights` and `kernels`.
"""
