"""The passes that give kernels to the small ops within a token's row."""

from kvpass.passes.graph import Pass
from kvpass.passes.row_ops.choose_experts import ChooseExperts
from kvpass.passes.row_ops.drop_whole_masks import DropWholeMasks
from kvpass.passes.row_ops.fuse_pointwise import FusePointwise
from kvpass.passes.row_ops.fuse_unit_norms import FuseUnitNorms
from kvpass.passes.row_ops.look_up_first import LookUpFirst
from kvpass.passes.row_ops.unroll_products import UnrollProducts

# For the graph before the fusions, and for the one just before it is flattened.
BEFORE_FUSIONS: list[type[Pass]] = [
    DropWholeMasks,
    LookUpFirst,
    ChooseExperts,
    FuseUnitNorms,
]
AFTER_FUSIONS: list[type[Pass]] = [UnrollProducts]
# For the flat one.
FLAT: list[type[Pass]] = [FusePointwise]
