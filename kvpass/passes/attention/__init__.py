"""The passes that turn attention into ops on the paged cache."""

from kvpass.passes.attention.fuse_rotary import FuseRotary
from kvpass.passes.attention.inject_paged_attention import InjectPagedAttention
from kvpass.passes.graph import Pass

# For the graph as it was captured, and for the flat one.
CAPTURED: list[type[Pass]] = []
FLAT: list[type[Pass]] = [InjectPagedAttention, FuseRotary]
