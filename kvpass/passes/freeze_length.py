from bisect import bisect_left
from typing import Any

import torch
from torch.fx import Graph, Node

from kvpass.errors import Unsupported
from kvpass.kernels import constants
from kvpass.passes.graph import Pass, aten, calls, evaluate, find_input, is_constant, replace, val

_LONGEST = 2**31


class FreezeLength(Pass):
    """max(positions)  ->  a constant, and the length up to which that changes nothing

    Some rotary embeddings switch their frequencies when the text grows past a length. Until then
    they treat each token alone. The length goes into the output's `meta["stable_length"]`, and whether
    they stay as they are from there on into `meta["switches_once"]`.
    """

    def rewrite_graph(self, graph: Graph) -> None:
        positions, meta = find_input(graph, "positions"), graph.output_node().meta
        for last_position in [user for user in positions.users if calls(user, aten.max.default)]:
            traced = val(positions).numel() - 1
            length, switches_once = _switch(last_position, traced)
            if length < _LONGEST:
                is_alike = meta.get("switches_once", True) and meta.get("stable_length", length) == length
                meta["switches_once"] = switches_once and is_alike
                meta["stable_length"] = min(length, meta.get("stable_length", length))
            replace(last_position, constants.last_position, value=traced)


def _switch(last_position: Node, traced: int) -> tuple[int, bool]:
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

    def differs(position: int, expected: list[Any]) -> bool:
        return not all(map(torch.equal, effects(position), expected))

    before = effects(traced)
    if differs(0, before):
        raise Unsupported("what the model computes for a token depends on the length of the text")
    length = bisect_left(range(_LONGEST), True, lo=traced, key=lambda position: differs(position, before))
    # What a branch in Python does past the switch was never captured.
    branches = any(calls(user, constants.guard) for node in visible for user in node.users)
    after = effects(length)
    return length, not branches and not any(
        differs(later, after) for later in (length + 1, 2 * length, _LONGEST)
    )
