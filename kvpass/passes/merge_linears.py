from collections import defaultdict

from torch.fx import Graph, Node

from kvpass.passes.graph import Pass, aten, insert, replace, val
from kvpass.passes.linears import combination_key, combined, plain_linear


class MergeLinears(Pass):
    """x @ q, x @ k, x @ v  ->  slices of linear(x, [q, k, v])

    One op shares out its work better than three. The weights stay where they are.
    """

    def rewrite_graph(self, graph: Graph) -> None:
        groups: defaultdict[object, list[Node]] = defaultdict(list)
        for node in filter(plain_linear, graph.nodes):
            groups[combination_key(node)].append(node)
        for linears in groups.values():
            if len(linears) > 1:
                _merge(linears)


def _merge(linears: list[Node]) -> None:
    first = linears[0]
    widths = [val(linear).shape[-1] for linear in linears]
    result = val(first).new_empty(*val(first).shape[:-1], sum(widths))
    merged = insert(first, result, combined(linears, first))
    start = 0
    for linear, width in zip(linears, widths, strict=True):
        replace(linear, aten.slice.Tensor, merged, -1, start, start + width)
        start += width
