"""`torch.compile(..., backend="kvpass")`: the same passes on whatever graph dynamo hands over."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from kvpass.upstream.versions import check_transformers

# torch imports this module itself, and those below need the right transformers.
# ruff: noqa: E402
check_transformers()

from kvpass.compiler.capture.decompositions import DECOMPOSITIONS
from kvpass.compiler.fallbacks import Fallbacks
from kvpass.kernels.faults import Faults
from kvpass.kernels.ops.attention import masked_attention
from kvpass.kernels.selection import choose_backend, why_no_kernels
from kvpass.kernels.single_ops import SingleOps
from kvpass.options import Options
from kvpass.passes.chains.finding import chain_row_ops
from kvpass.passes.graph import Depends, op_of, val
from kvpass.passes.pipeline import GRAPH_PASSES, run_passes
from kvpass.passes.swap_attention import keep_attention_whole
from kvpass.upstream.torch_private import aot_backend, boxed
from kvpass.weights.graph_copies import readable

# The others are about a cache and a decoding loop, and here the caller keeps both.
_GRAPH_OPTIONS = ("weights", "backend", "strict")


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The entry point. `mode` tunes inductor, and means nothing here."""
    chosen = Options(**(options or {}))
    _warn_of_unused_options(chosen)
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    backend = choose_backend(chosen.backend, device)

    cause, fallbacks = None, Fallbacks(chosen.strict)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        cause = "the graph needs gradients (use torch.no_grad() for inference)"
    elif backend == "torch" and chosen.backend == "auto":
        cause = why_no_kernels(device)
    if cause:
        fallbacks.add([], cause, "the graph runs unchanged")
        return module.forward
    if backend == "torch" and chosen.weights:
        fallbacks.add([], "the torch backend reads no packed weights", "weights= is not applied")

    keep_attention_whole(module)
    is_weight = [isinstance(value, nn.Parameter) for value in inputs]
    faults = Faults(functools.partial(fallbacks.add, []))
    kernels = None if backend == "torch" else SingleOps(backend, device, faults)
    rewrite = functools.partial(_rewrite, is_weight, kernels, chosen.weights, device)
    return aot_backend(rewrite, DECOMPOSITIONS)(module, inputs)


def _warn_of_unused_options(chosen: Options) -> None:
    changed = (f.name for f in dataclasses.fields(chosen) if getattr(chosen, f.name) != f.default)
    if idle := [name for name in changed if name not in _GRAPH_OPTIONS and getattr(chosen, name) != "off"]:
        cause = "torch.compile leaves the cache and the decoding loop to its caller"
        remedy = "kvpass.optimize or kvpass.KVCache" if idle == ["kv"] else "kvpass.optimize"
        Fallbacks(strict=False).add([], cause, f"{', '.join(idle)} cannot apply without {remedy}")


def _rewrite(
    is_weight: list[bool],
    kernels: SingleOps | None,
    weights: str | None,
    device: torch.device,
    module: GraphModule,
    _: list[Any],
) -> Callable[..., Any]:
    placeholders = module.graph.find_nodes(op="placeholder")
    # Inputs that alias one another may have been merged. Finding no weights is slower, but still right.
    flags = is_weight if len(is_weight) == len(placeholders) else [False] * len(placeholders)
    for node, flag in zip(placeholders, flags, strict=True):
        node.meta["depends"] = Depends.WEIGHTS if flag else Depends.TOKENS
    run_passes(module, GRAPH_PASSES)

    def copies(matrices: list[Tensor]) -> list[Any]:  # FX needs a name, which a partial lacks
        return readable(matrices, weights)

    if kernels is not None:
        chain_row_ops(module.graph, device, kernels.make_program, copies, kernels.backend != "triton")
        for node in module.graph.find_nodes(op="call_function", target=masked_attention):
            if val(node).device == device:
                node.target = kernels.masked_attention
    for node in filter(op_of, module.graph.nodes):
        node.target = node.target.compute
    module.recompile()

    def run(arguments: list[Any]) -> Any:
        # Autocast's casts are already in the graph.
        with torch.autocast(device.type, enabled=False):
            return module.forward(*arguments)

    return boxed(run)
