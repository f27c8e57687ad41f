"""From the last pass's graph to a plan."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.fx import Graph, Node

from kvpass.kernels import constants, ops
from kvpass.kernels.interpreter import name_of, op_named
from kvpass.kernels.ops.recurrent import MIXERS
from kvpass.kernels.plan import Instruction, LayerKV, Plan, PositionTable, Var
from kvpass.passes.graph import (
    Depends,
    ancestors,
    arguments,
    calls,
    depends,
    find_input,
    is_constant,
    op_of,
    val,
)


def lower(graph: Graph) -> Plan:
    variables: dict[Node, Any] = {node: Var(index) for index, node in enumerate(graph.nodes)}
    logits, table_rows = arguments(graph.output_node())[0]
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    on_wanted: set[Node] = set()
    for node in nodes:
        if calls(node, ops.SelectRows) or not on_wanted.isdisjoint(node.all_input_nodes):
            on_wanted.add(node)

    def instruction(node: Node) -> Instruction:
        args, kwargs = ops.map_leaves((node.args, node.kwargs), Node, variables.__getitem__)
        width = 0 if is_constant(node) else _width(node)
        return Instruction(
            op_named(name_of(node.target), args, kwargs), variables[node], width, node in on_wanted
        )

    def needed_for(results: list[Node]) -> list[Node]:
        needed = ancestors(results)
        return [node for node in nodes if node in needed and not is_constant(node)]

    table = None
    if table_rows is not None:
        program = [instruction(node) for node in needed_for([table_rows])]
        table = PositionTable(
            variables[find_input(graph, "position_table")], program, variables[table_rows], _width(table_rows)
        )
    step = needed_for([logits, *(node for node in nodes if calls(node, ops.StoreKV))])
    weights = filter(is_constant, graph.find_nodes(op="placeholder"))
    embeddings = _embeddings(step)
    return Plan(
        token_ids=variables[find_input(graph, "token_ids")],
        positions=variables[find_input(graph, "positions")],
        step=variables[find_input(graph, "step")],
        weights={node.meta["role"]: variables[node] for node in weights if node.users},
        constants=[instruction(node) for node in nodes if is_constant(node)],
        position_table=table,
        segments=[[instruction(node) for node in step[start:end]] for start, end in pairwise(_cuts(step))],
        layers=list(dict.fromkeys(_layer(op_of(n), variables) for n in step if calls(n, ops.Attend))),
        logits=variables[logits],
        stable_length=graph.output_node().meta.get("stable_length"),
        last_position=variables.get(_last_position(graph, step)),
        embeddings=variables.get(embeddings),
        reads_only_embeddings=embeddings is not None and _is_sole_reader(embeddings),
    )


def _last_position(graph: Graph, step: list[Node]) -> Any:
    frozen = graph.find_nodes(op="call_function", target=constants.last_position)
    if len(frozen) != 1 or not graph.output_node().meta.get("switches_once"):
        return None
    return None if frozen[0] in ancestors(step) else frozen[0]


def _embeddings(step: list[Node]) -> Any:
    marked = [node for node in step if node.meta.get("is_embeddings")]
    return marked[0] if len(marked) == 1 else None


def _is_sole_reader(embeddings: Node) -> bool:
    before = {node for node in ancestors([embeddings]) if depends(node) == Depends.TOKENS} - {embeddings}
    return all(user in before or user is embeddings for node in before for user in node.users)


def _width(node: Node) -> int:
    result = node.meta.get("val")
    return result.shape[1] if result is not None and result.dtype == torch.float32 else 0


def _layer(op: ops.Attend, variables: dict[Node, Var]) -> LayerKV:
    _, kv_heads, key_size, _ = val(op.keys).shape
    sizes = kv_heads, key_size, val(op.values).shape[3]
    return LayerKV(variables[op.keys], variables[op.values], *sizes, val(op.keys).dtype, op.window)


def _cuts(step: list[Node]) -> list[int]:
    """Where segments begin and end: before each layer and the head, where the fewest values cross."""
    index = {node: i for i, node in enumerate(step)}
    change = [0] * (len(step) + 1)
    for node, i in index.items():
        change[i + 1] += 1
        change[max((index[user] for user in node.users if user in index), default=i) + 1] -= 1
    crossing = list(accumulate(change))

    def cut(after: int, up_to: int) -> int:
        # The latest such place, but a norm stays with the product that it feeds.
        places = range(up_to, after, -1)
        return min(places, key=lambda i: (crossing[i], calls(step[i - 1], ops.Norm)), default=up_to)

    stores, attends = _mixing(step)
    head = max(i for node, i in index.items() if calls(node, ops.Linear, ops.Attend, *MIXERS))
    first_product = min(i for node, i in index.items() if calls(node, ops.Linear, ops.StoreKV, *MIXERS))
    last_lookup = max(i for i, node in enumerate(step[:first_product]) if calls(node, ops.Embedding))
    starts = [first_product, *stores[1:], max(head, attends[-1] + 1)]
    return [
        0,
        *(cut(after, up_to) for after, up_to in zip([last_lookup, *attends], starts, strict=True)),
        len(step),
    ]


def _mixing(step: list[Node]) -> tuple[list[int], list[int]]:
    """Where each layer begins to mix tokens, and where it ends. A convolution is one with what it feeds."""
    starts: list[int] = []
    ends: list[int] = []
    for i, node in enumerate(step):
        if calls(node, ops.StoreKV, ops.Attend, *MIXERS):
            is_fed = (
                ends
                and not calls(node, ops.StoreKV)
                and not any(calls(n, ops.Linear) for n in step[ends[-1] : i])
            )
            if is_fed or (ends and calls(step[ends[-1]], ops.StoreKV)):
                ends[-1] = i
            else:
                starts.append(i)
                ends.append(i)
    return starts, ends
