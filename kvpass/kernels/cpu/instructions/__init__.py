"""From ops to the executor's instructions, with a file for each family in csrc/ops/."""

# ruff: noqa: F401
from kvpass.kernels.cpu.instructions import attention, products, recurrent, rowwise
