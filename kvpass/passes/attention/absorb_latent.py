from typing import NamedTuple

import numpy as np
import torch
from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.attention.columns import Origins, origins_of
from kvpass.passes.captured_ops import CausalAttention
from kvpass.passes.graph import Pass, aten, insert, insert_literal, match, replace, shaped, val
from kvpass.passes.layouts import width


class _Expansion(NamedTuple):
    """Each head's columns come from the same run of its own share of a linear's weight."""

    linear: ops.Linear
    weight: Node
    run: range


class AbsorbLatent(Pass):
    """attention(q, [K c, r], V c)  ->  V attention([K' q, q], keys=r, values=c)

    Where all heads' keys and values are linear in one narrow value c, but for columns r that the heads share,
    only c and r need be cached. c then serves as a key too.
    """

    def rewrite(self, node: Node) -> None:
        op = match(node, CausalAttention)
        if op is None or (heads := op.kv_heads) == 1 or width(op.q) != width(op.k):
            return
        keys, values = origins_of(op.k), origins_of(op.v)
        numbers = keys.columns.reshape(heads, -1)
        is_shared = (numbers == numbers[0]).all(0)
        if is_shared.all() or not is_shared.any():
            return
        of_keys = _expansion(keys.sources, numbers[:, ~is_shared])
        of_values = _expansion(values.sources, values.columns.reshape(heads, -1))
        if not of_keys or not of_values or (latent := of_keys.linear.x) is not of_values.linear.x:
            return
        if width(latent) + is_shared.sum() >= width(op.k) + width(op.v):
            return

        tokens, queries = len(val(node)), origins_of(op.q)
        by_head = queries.columns.reshape(heads, -1)
        own, shared = (
            Origins(queries.sources, by_head[:, part].flatten()) for part in (~is_shared, is_shared)
        )
        # The latent is a source only so that there is a row for each token.
        numbering = insert_literal(node, torch.arange(heads, dtype=torch.float32, device="cpu")[None])
        in_order = ops.Gather(sources=[numbering, latent], columns=list(range(heads)))
        chosen = insert(node, shaped([tokens, heads]), in_order)

        def product(x: Node, expansion: _Expansion, transposed: bool) -> ops.HeadLinear:
            stack, rounds = _stack(node, expansion, heads, transposed), expansion.linear.round_inputs
            return ops.HeadLinear(x=x, weights=[stack], round_inputs=rounds, chosen=chosen, experts=heads)

        wide = shaped([tokens, heads * width(latent)])
        value_q = insert(node, wide, product(own.insert(node), of_keys, transposed=True))
        k = Origins(keys.sources, numbers[0, is_shared]).insert(node)
        attention = ops.changed(op, q=shared.insert(node), value_q=value_q, k=k, v=latent, kv_heads=1)
        replace(node, product(insert(node, wide, attention), of_values, transposed=False))


def _expansion(sources: list[Node], numbers: np.ndarray) -> _Expansion | None:
    """`numbers` are [heads, size] columns of the sources side by side."""
    used, rows = Origins(sources, numbers).trimmed()
    linear = match(used[0], ops.Linear) if len(used) == 1 else None
    if linear is None or linear.activation != "identity" or linear.bias or linear.residual:
        return None
    for weight in linear.weights:
        share, rest = divmod(len(val(weight)), len(rows))
        run = range(rows[0, 0], rows[0, 0] + rows.shape[1])
        is_regular = np.array_equal(rows, np.arange(len(rows))[:, None] * share + np.array(run))
        if is_regular and not rest and 0 <= run.start < run.stop <= share:
            return _Expansion(linear, weight, run)
        rows = rows - len(val(weight))
    return None


def _stack(before: Node, expansion: _Expansion, heads: int, transposed: bool) -> Node:
    """A matrix for each head. These are all views, so the weight keeps its dtype."""
    _, weight, run = expansion
    (rows, size), dtype = val(weight).shape, val(weight).dtype
    shape = [heads, rows // heads, size]
    stack = insert(before, shaped(shape, dtype), aten.view.default, weight, shape)
    like = shaped([heads, len(run), size], dtype)
    stack = insert(before, like, aten.slice.Tensor, stack, 1, int(run.start), int(run.stop))
    return insert(before, like.mT, aten.permute.default, stack, [0, 2, 1]) if transposed else stack
