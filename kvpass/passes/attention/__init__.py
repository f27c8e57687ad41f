"""The passes that turn attention into ops on the paged cache."""

from kvpass.passes.attention.absorb_latent import AbsorbLatent
from kvpass.passes.attention.fuse_rotary import FuseRotary
from kvpass.passes.attention.inject_paged_attention import InjectPagedAttention
from kvpass.passes.attention.limit_length import LimitLength
from kvpass.passes.attention.split_complex import SplitComplex
from kvpass.passes.graph import Pass

# For the graph as it was captured, and for the flat one.
CAPTURED: list[type[Pass]] = [SplitComplex, LimitLength]
FLAT: list[type[Pass]] = [AbsorbLatent, InjectPagedAttention, FuseRotary]
