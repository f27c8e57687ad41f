"""Builds the terms of a pointwise formula."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from kvpass.kernels.ops import Op, Operand
from kvpass.kernels.ops.pointwise import last_term
from kvpass.passes.graph import insert, shaped

# A node, a number, or a tuple of a function's name and an expression for each of its arguments.
Expression: TypeAlias = Any


class Formula(Op):
    """Stands for `Pointwise` until tokens are flat. A term `["read", source]` broadcasts as torch does."""

    acts_on_runs = True
    sources: list[Operand]
    terms: list[list[Any]]

    def reference(self) -> Tensor:
        sources = torch.broadcast_tensors(*(source.float() for source in self.sources))
        return last_term(self.terms, sources.__getitem__, sources[0]).expand_as(sources[0])


class Terms:
    """Holds each source and each term once."""

    def __init__(self) -> None:
        self.sources: list[Node] = []
        self.terms: list[list[Any]] = []
        self._places: dict[str, int] = {}

    def source(self, node: Node) -> int:
        if node not in self.sources:
            self.sources.append(node)
        return self.sources.index(node)

    def term(self, *term: Any) -> int:
        place = self._places.setdefault(repr(term), len(self.terms))  # repr tells 0.0 from -0.0
        if place == len(self.terms):
            self.terms.append(list(term))
        return place

    def expression(self, expression: Expression) -> int:
        if isinstance(expression, Node):
            return self.term("read", self.source(expression))
        if isinstance(expression, tuple):
            return self.term(expression[0], *map(self.expression, expression[1:]))
        return self.term("number", float(expression))


def sum_of(parts: Sequence[Expression]) -> Expression:
    return parts[0] if len(parts) == 1 else ("add", sum_of(parts[:-1]), parts[-1])


def insert_formula(
    before: Node, expression: Expression, shape: Sequence[int], sources: Sequence[Node] = ()
) -> Node:
    """`sources` count as such even where they are not read, as they say where the tokens lie."""
    terms = Terms()
    for source in sources:
        terms.source(source)
    terms.expression(expression)
    return insert(before, shaped(shape), Formula(sources=terms.sources, terms=terms.terms))
