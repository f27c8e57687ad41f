"""What the passes that combine linears have in common."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from kvpass.kernels import reference
from kvpass.passes.graph import ancestors, aten, calls, insert, keywords, shaped, val
from kvpass.weights.read_only import contents_of


def is_plain_linear(value: Any) -> bool:
    """One weight, and nothing fused in after the bias."""
    return (
        calls(value, reference.linear)
        and len(value.kwargs["weights"]) == 1
        and not {"activation", "residual"} & set(value.kwargs)
    )


def combination_key(linear: Node) -> tuple[object, ...]:
    """Plain linears with equal keys can run as one."""
    given = keywords(linear)
    stored = {contents_of(val(n)).dtype for n in ancestors(given["weights"]) if n.op == "placeholder"}
    is_view = all(
        n.op == "placeholder" or getattr(n.target, "is_view", False) for n in ancestors(given["weights"])
    )
    # A weight that is computed, not viewed, is fp32 once bound.
    return given["x"], given["bias"] is None, given["round_inputs"], frozenset(stored), is_view


def combined_arguments(linears: Sequence[Node], before: Node) -> dict[str, Any]:
    """The arguments of one linear, placed at `before`, that yields the results of all side by side."""
    parts = [keywords(linear) for linear in linears]
    weights = [part["weights"][0] for part in parts]
    biases = [part["bias"] for part in parts if part["bias"] is not None]
    for node in sorted(ancestors(weights + biases)):
        if node > before:
            before.prepend(node)
    bias = None
    if biases:
        joined = shaped([sum(len(val(part)) for part in biases)], val(biases[0]).dtype)
        bias = insert(before, joined, aten.cat.default, biases)
    return parts[0] | {"weights": weights, "bias": bias}
