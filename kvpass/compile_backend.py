"""`torch.compile(..., backend="kvpass")`: the same passes on whatever graph dynamo hands over."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from kvpass.capture.decompositions import DECOMPOSITIONS
from kvpass.errors import KVPassError
from kvpass.fallbacks import Fallbacks
from kvpass.kernels.selection import choose_backend
from kvpass.kernels.single_ops import SingleOps
from kvpass.options import Options
from kvpass.passes.graph import Depends
from kvpass.passes.pipeline import GRAPH_PASSES, run_passes
from kvpass.torch_private import taking_a_list, through_aten


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The entry point. `mode` tunes inductor, and means nothing here."""
    chosen = Options(**(options or {}))
    if chosen.weights is not None:
        raise KVPassError(
            f"weights={chosen.weights!r} is not supported by torch.compile, whose graphs own no weights. "
            "Use kvpass.optimize or kvpass.load for it."
        )
    fallbacks = Fallbacks(chosen.strict)
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    devices = {tensor.device for tensor in tensors} - {torch.device("cpu")}
    backend = choose_backend(chosen.backend, next(iter(devices), torch.device("cpu")))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        fallbacks.add(
            [], "the graph needs gradients (use torch.no_grad() for inference)", "it runs unchanged"
        )
        return module.forward
    if devices and chosen.backend == "auto":
        fallbacks.add(
            [], f"there are no kernels for the device {devices.pop().type}", "the graph runs unchanged"
        )
        return module.forward
    is_weight = [isinstance(value, nn.Parameter) for value in inputs]
    return through_aten(functools.partial(_rewrite, is_weight, backend), DECOMPOSITIONS)(module, inputs)


def _rewrite(is_weight: list[bool], backend: str, module: GraphModule, _: list[Any]) -> Callable[..., Any]:
    placeholders = module.graph.find_nodes(op="placeholder")
    # Inputs that alias one another may have been merged. Finding no weights is slower, but still right.
    for node, flag in zip(
        placeholders, is_weight if len(is_weight) == len(placeholders) else (), strict=False
    ):
        node.meta["depends"] = Depends.WEIGHTS if flag else Depends.TOKENS
    for node in placeholders:
        node.meta.setdefault("depends", Depends.TOKENS)
    run_passes(module, GRAPH_PASSES)

    kernels = {} if backend == "torch" else SingleOps(backend).replacements()
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in kernels:
            node.target = kernels[node.target]
    module.recompile()

    def run(arguments: list[Any]) -> Any:
        # Autocast's casts are already in the graph.
        with torch.autocast("cpu", enabled=False):
            return module.forward(*arguments)

    return taking_a_list(run)
