"""What the passes that combine linears have in common."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.graph import ancestors, aten, insert, match, op_of, shaped, val
from kvpass.weights.read_only import contents_of


def plain_linear(value: Any) -> ops.Linear | None:
    """With one weight, and nothing fused in after the bias."""
    op = match(value, ops.Linear)
    return op if op and len(op.weights) == 1 and op.activation == "identity" and op.residual is None else None


def combination_key(linear: Node) -> tuple[object, ...]:
    """Plain linears with equal keys can run as one."""
    op: ops.Linear = op_of(linear)
    sources = ancestors(op.weights)
    stored = {contents_of(val(n)).dtype for n in sources if n.op == "placeholder"}
    # A weight that is computed, not viewed, is fp32 once bound.
    is_view = all(n.op == "placeholder" or getattr(n.target, "is_view", False) for n in sources)
    return op.x, op.bias is None, op.round_inputs, frozenset(stored), is_view


def combined(linears: Sequence[Node], before: Node) -> ops.Linear:
    """One linear, to be placed at `before`, that yields the results of all side by side."""
    parts: list[ops.Linear] = list(map(op_of, linears))
    weights = [part.weights[0] for part in parts]
    biases = [part.bias for part in parts if part.bias is not None]
    for node in sorted(ancestors(weights + biases)):
        if node > before:
            before.prepend(node)
    bias = None
    if biases:
        joined = shaped([sum(len(val(part)) for part in biases)], val(biases[0]).dtype)
        bias = insert(before, joined, aten.cat.default, biases)
    return ops.changed(parts[0], weights=weights, bias=bias)
