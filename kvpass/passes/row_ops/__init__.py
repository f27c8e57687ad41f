"""The passes that give kernels to the small ops within a token's row."""

from kvpass.passes.graph import Pass

# For the graph before the fusions, and for the one just before it is flattened.
BEFORE_FUSIONS: list[type[Pass]] = []
AFTER_FUSIONS: list[type[Pass]] = []
