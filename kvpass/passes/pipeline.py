"""The order of the passes."""

from collections.abc import Callable, Sequence

from torch.fx import GraphModule

from kvpass.passes import attention, row_ops
from kvpass.passes.flatten_tokens import FlattenTokens
from kvpass.passes.fold_positions import FoldPositions
from kvpass.passes.freeze_length import FreezeLength
from kvpass.passes.fuse_epilogues import FuseEpilogues
from kvpass.passes.fuse_expert_gates import FuseExpertGates
from kvpass.passes.fuse_gated_mlp import FuseGatedMLP
from kvpass.passes.fuse_norms import FuseNorms
from kvpass.passes.graph import Pass
from kvpass.passes.inject_states import InjectStates
from kvpass.passes.keep_layouts import KeepLayouts
from kvpass.passes.merge_linears import MergeLinears
from kvpass.passes.recognize_activations import RecognizeActivations
from kvpass.passes.recognize_linears import RecognizeLinears
from kvpass.passes.recognize_routing import RecognizeRouting
from kvpass.passes.remove_noops import RemoveNoops
from kvpass.passes.select_wanted_rows import SelectWantedRows
from kvpass.passes.share_duplicates import ShareDuplicates
from kvpass.passes.split_linears import SplitLinears
from kvpass.passes.spread_constants import SpreadConstants
from kvpass.passes.swap_attention import SwapAttention
from kvpass.passes.unfold_heads import UnfoldHeads
from kvpass.passes.widen_activations import WidenActivations
from kvpass.passes.write_in_place import WriteInPlace
from kvpass.system import debug

_FUSIONS = (FuseNorms, RecognizeActivations, SplitLinears, FuseGatedMLP, FuseEpilogues, MergeLinears)

# From a captured model to the flat step.
DECODER_PASSES: list[type[Pass]] = [
    *attention.CAPTURED,
    RemoveNoops,
    RecognizeLinears,
    WidenActivations,
    FreezeLength,
    ShareDuplicates,
    *row_ops.BEFORE_FUSIONS,
    *_FUSIONS,
    RecognizeRouting,
    FuseExpertGates,
    *row_ops.AFTER_FUSIONS,
    SpreadConstants,
    UnfoldHeads,
    FlattenTokens,
    *attention.FLAT,
    InjectStates,
    ShareDuplicates,
    *row_ops.FLAT,
    SelectWantedRows,
    FoldPositions,
]

# For any graph from `torch.compile`: its inputs, outputs, dtypes and layouts stay as they are.
GRAPH_PASSES: tuple[type[Pass], ...] = (
    KeepLayouts,
    RemoveNoops,
    RecognizeLinears,
    *_FUSIONS,
    SwapAttention,
    WriteInPlace,
)


def run_passes(
    module: GraphModule, passes: Sequence[type[Pass]], on_pass: Callable[[str], None] = lambda name: None
) -> GraphModule:
    """Rewrites `module.graph` in place. The module's code is stale until it is recompiled."""
    _show("captured", module)
    for kind in passes:
        on_pass(kind.__name__)
        module = kind()(module, lint_and_recompile=False)
        _show(f"after {kind.__name__}", module)
    module.graph.lint()
    return module


def _show(title: str, module: GraphModule) -> None:
    if debug.enabled("graphs"):
        lines = (line if len(line) <= 240 else line[:237] + "..." for line in str(module.graph).splitlines())
        debug.show(title, "\n".join(lines))
