from bisect import bisect_left
from typing import Any

import torch
from torch.fx import Graph, Node

from kvpass.errors import Unsupported
from kvpass.kernels import constants
from kvpass.passes.graph import Pass, aten, calls, evaluate, find_input, insert_literal, is_constant, val

_LONGEST = 2**31


class FreezeLength(Pass):
    """max(positions)  ->  a constant, and the length up to which that changes nothing

    Some rotary embeddings switch their frequencies when the text grows past a length. Until then
    they treat each token alone. The length goes into the output's `meta["stable_length"]`.
    """

    def rewrite_graph(self, graph: Graph) -> None:
        positions = find_input(graph, "positions")
        for last_position in [user for user in positions.users if calls(user, aten.max.default)]:
            traced = val(positions).numel() - 1
            length = _stable_length(last_position, traced)
            output = graph.output_node()
            if length < _LONGEST:
                output.meta["stable_length"] = min(length, output.meta.get("stable_length", length))
            last_position.replace_all_uses_with(
                insert_literal(last_position, torch.tensor(traced, device="cpu"))
            )


def _stable_length(last_position: Node, traced: int) -> int:
    derived = {last_position}
    for node in last_position.graph.nodes:
        inputs = node.all_input_nodes
        reads_length = not derived.isdisjoint(inputs) and not calls(node, constants.guard)
        if reads_length and all(n in derived or is_constant(n) for n in inputs):
            derived.add(node)
    visible = [node for node in derived if not derived.issuperset(node.users)]

    def effects(position: int) -> list[Any]:
        known = {last_position: torch.tensor(position, device="cpu")}
        return [evaluate(node, known) for node in visible]

    expected = effects(traced)

    def differs(position: int) -> bool:
        return not all(map(torch.equal, effects(position), expected))

    if differs(0):
        raise Unsupported("what the model computes for a token depends on the length of the text")
    return bisect_left(range(_LONGEST), True, lo=traced, key=differs)
