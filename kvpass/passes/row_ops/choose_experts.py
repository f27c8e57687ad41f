import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kvpass.kernels import ops
from kvpass.passes.graph import (
    Pass,
    arguments,
    aten,
    both_orders,
    calls,
    evaluate,
    insert,
    insert_op,
    is_constant,
    is_last_dim,
    replace,
    shaped,
    val,
)
from kvpass.upstream.torch_private import OpOverload, named_arguments


class _Routed(NamedTuple):
    x: Node  # [tokens, width]
    scores: Node  # [tokens, experts], and zero but at the places
    places: Node  # [tokens, choices]


class ChooseExperts(Pass):
    """sum(bmm(f(bmm(repeat(x) * scores, first)), second))  ->  the same with expert_linear, for the chosen

    Some mixtures give every token to every expert, times a score that is zero for all but a few. If f leaves
    zeros as they are, the others add nothing to the sum.
    """

    def rewrite(self, node: Node) -> None:
        if not calls(node, aten.sum.dim_IntList) or list(named_arguments(node)["dim"] or ()) != [0]:
            return
        second = arguments(node)[0]
        if not _is_by_a_stack(second) or val(node).dim() != 2:
            return
        first, *between = _chain(second.args[0])
        if not _is_by_a_stack(first) or not (routed := _routed(first.args[0])):
            return
        if evaluate(second.args[0], {first: torch.zeros(val(first).shape, device="cpu")}).any():
            return

        tokens, choices = val(routed.places).shape

        def by_choice(like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
            return insert(node, shaped([tokens, choices, val(like).shape[-1]]), target, *args, **kwargs)

        def product(bmm: Node, x: Node) -> Node:
            stack = arguments(bmm)[1]
            rows = insert(node, val(stack).mT, aten.permute.default, stack, [0, 2, 1])
            flat = insert(node, val(x).flatten(1), aten.reshape.default, x, [tokens, -1])
            given: Any = {"experts": len(val(stack)), "round_inputs": val(stack).dtype != torch.float32}
            y = insert_op(node, ops.ExpertLinear(x=flat, weights=[rows], chosen=chosen, **given))
            return by_choice(bmm, aten.reshape.default, y, [tokens, choices, val(bmm).shape[-1]])

        like = shaped([tokens, choices])
        chosen = insert(node, like, aten._to_copy.default, routed.places, dtype=torch.float32)
        shares = insert(node, like, aten.gather.default, routed.scores, 1, routed.places)
        shares = insert(node, like[..., None], aten.unsqueeze.default, shares, 2)
        x = insert(node, val(routed.x)[:, None], aten.unsqueeze.default, routed.x, 1)
        copies = {first: product(first, by_choice(x, aten.mul.Tensor, x, shares))}
        for step in between:
            args, kwargs = map_arg((step.args, step.kwargs), copies.__getitem__)
            copies[step] = by_choice(step, step.target, *args, **kwargs)
        replace(node, aten.sum.dim_IntList, product(second, copies[second.args[0]]), [1])


def _is_by_a_stack(node: Any) -> bool:
    return calls(node, aten.bmm.default) and not is_constant(node.args[0]) and is_constant(node.args[1])


def _chain(last: Any) -> list[Any]:
    """Pointwise ops and slices of columns, in order, after the one value that they are a function of."""
    chain, frontier = [], {last}
    while len(frontier) > 1 or _acts_on_columns(max(frontier)):
        if not _acts_on_columns(latest := max(frontier)):
            return [None]
        chain.append(latest)
        frontier = (frontier - {latest}) | set(latest.all_input_nodes)
    return [*frontier, *reversed(chain)]


def _acts_on_columns(node: Node) -> bool:
    if is_constant(node) or not isinstance(node.target, OpOverload) or val(node).dtype != torch.float32:
        return False
    if calls(node, aten.slice.Tensor):
        return is_last_dim(node, named_arguments(node)["dim"])
    return torch.Tag.pointwise in node.target.tags


def _routed(inputs: Any) -> _Routed | None:
    """Of reshape(repeat(x, [experts, 1]) * reshape(scores.T, [-1, 1]), [experts, tokens, width])."""
    experts, tokens, width = val(inputs).shape
    scaled: Any = inputs.args[0] if calls(inputs, aten.reshape.default) else None
    for repeated, column in both_orders(scaled) if calls(scaled, aten.mul.Tensor) else ():
        if not calls(repeated, aten.repeat.default) or not calls(column, aten.reshape.default):
            continue
        x, turned = repeated.args[0], column.args[0]
        turned = turned.args[0] if calls(turned, aten.clone.default) else turned
        fits = val(x).shape == (tokens, width) and val(column).shape == (experts * tokens, 1)
        is_turned = calls(turned, aten.permute.default) and list(turned.args[1]) == [1, 0]
        if fits and is_turned and list(repeated.args[1]) == [experts, 1]:
            scores = turned.args[0]
            places = _places_of_nonzeros(scores) if val(scores).shape == (tokens, experts) else None
            return places and _Routed(x, scores, places)
    return None


def _places_of_nonzeros(scores: Node) -> Any:
    """Those of topk(...), if the scores are f(scatter(filled, places, ...)) and f makes the filling zero."""
    scatter, *steps = _chain(scores)
    if not calls(scatter, aten.scatter.src, aten.scatter.value) or any(
        calls(n, aten.slice.Tensor) for n in steps
    ):
        return None
    filled, dim, places, _ = scatter.args
    are_distinct = calls(places, operator.getitem) and calls(top := places.args[0], aten.topk.default)
    if (
        not are_distinct
        or not is_last_dim(scatter, dim)
        or not is_last_dim(places, named_arguments(top)["dim"])
    ):
        return None
    if not calls(filled, aten.full_like.default, aten.zeros_like.default):
        return None
    filling = evaluate(filled, {filled.args[0]: torch.zeros(val(filled).shape, device="cpu")})
    return None if evaluate(scores, {scatter: filling}).any() else places
