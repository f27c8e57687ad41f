"""A model's tensors: checkpoints in, packed weights out.

`checkpoints` reads them, `conversion` and `awq` quantise them, `on_disk` leaves them in files, `watch`
notices changes, and `binding` gives them to a plan. It may import `kernels`.
"""
