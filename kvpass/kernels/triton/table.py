"""The launches for each op."""

from kvpass.kernels.triton import (
    attention,
    expert_linear,
    linear,
    pointwise,
    pools,
    recurrent,
    routing,
    rowwise,
    sealing,
)

_FILES = attention, expert_linear, linear, pointwise, pools, recurrent, routing, rowwise, sealing
KERNELS = {kind: launches for file in _FILES for kind, launches in file.KERNELS.items()}
