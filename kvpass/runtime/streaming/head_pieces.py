"""logits = x @ head  ->  join(x @ piece for each piece of the head's rows)

A head can be many layers large, and would set the size of every buffer in the ring.
"""

import dataclasses

from kvpass.kernels.ops import Join, Linear, changed
from kvpass.kernels.packed import PANEL
from kvpass.kernels.plan import Instruction
from kvpass.runtime.bound_plan import BoundPlan
from kvpass.weights.packed_tensor import file_matrix_of


def split_head(bound: BoundPlan, max_bytes: int, min_rows: int) -> None:
    """Each piece gets a segment of its own. `min_rows` goes before `max_bytes`."""
    segments: list[list[Instruction]] = [[]]
    for instruction in bound.segments.pop():
        pieces = _pieces(bound, instruction, max_bytes, min_rows)
        if len(pieces) < 2:
            segments[-1].append(instruction)
            continue
        joined = dataclasses.replace(instruction, op=Join(sources=[piece.out for piece in pieces]))
        segments += [[piece] for piece in pieces] + [[joined]]
    bound.segments += segments


def _pieces(bound: BoundPlan, product: Instruction, max_bytes: int, min_rows: int) -> list[Instruction]:
    if not isinstance(op := product.op, Linear) or len(op.weights) > 1 or op.residual is not None:
        return []
    head, bias = bound.constants[op.weights[0]], op.bias
    if (matrix := file_matrix_of(head)) is None or head.transposed or bias not in (None, *bound.constants):
        return []
    panels = -(-len(head) // PANEL)
    prefix = 2 * matrix.narrowed(0, PANEL).nbytes - matrix.narrowed(0, 2 * PANEL).nbytes
    each = max(1, (max_bytes - prefix) // (matrix.narrowed(0, PANEL).nbytes - prefix))
    count = max(1, min(-(-panels // each), len(head) // PANEL // -(-min_rows // PANEL)))
    starts = [len(head) // PANEL * index // count * PANEL for index in range(count)]
    pieces = []
    for start, end in zip(starts, [*starts[1:], len(head)], strict=True):
        piece = changed(op, weights=[bound.constant(head[start:end])])
        if bias is not None:
            piece = changed(piece, bias=bound.constant(bound.constants[bias][..., start:end]))
        pieces.append(dataclasses.replace(product, op=piece, out=bound.new_var(), width=end - start))
    return pieces
