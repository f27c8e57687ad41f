"""The op set. Each op is one class, with its arguments, its shape rule and its torch reference.

In a plan, activations are fp32 and `[tokens, width]`. Ops that act on the last dimension take any
shape and float dtype, so that they also fit graphs that are not flat.
"""

# ruff: noqa: F401
from kvpass.kernels.ops.attention import Attend, HeadLinear, PagedOp, RotaryOp, SealKV, StoreKV
from kvpass.kernels.ops.base import Op, Operand, changed, map_leaves
from kvpass.kernels.ops.placement import Callback, Join
from kvpass.kernels.ops.pointwise import Pointwise
from kvpass.kernels.ops.products import ExpertLinear, GatedLinear, Linear, Product
from kvpass.kernels.ops.routing import LookUp, Mix, Softmax, SumRuns, Take, TopPlaces
from kvpass.kernels.ops.rowwise import Activate, Arithmetic, Embedding, Gather, Narrow, Norm, SelectRows
