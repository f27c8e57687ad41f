"""Finds `softmax(f(q @ k)) @ v` on a tape, where f scales, shifts and masks each score alone."""

from typing import NamedTuple

from kvpass.compiler.capture.tape import Tape, Value
from kvpass.passes.graph import Depends, aten
from kvpass.upstream.torch_private import TO_COPY

PRODUCTS = (aten.bmm.default, aten.baddbmm.default)
# With as many elements after as before, these leave each as it is, and in its place.
_KEEPING = (aten.view.default, aten.expand.default, aten.clone.default, aten.alias.default, TO_COPY)
_AFFINE = (
    aten.add.Tensor,
    aten.sub.Tensor,
    aten.mul.Tensor,
    aten.mul.Scalar,
    aten.div.Tensor,
    aten.where.self,
    aten.masked_fill.Scalar,
    aten.masked_fill.Tensor,
    aten.maximum.default,  # only as a floor under the masked scores, which `scores` makes sure of
)


class Attention(NamedTuple):
    product: Value  # [heads, tokens, keys]
    steps: list[Value]  # from that to the softmax's input
    result: Value  # [heads, tokens, value_size]

    @property
    def operands(self) -> tuple[Value, Value, Value]:
        """q as [heads, tokens, size], k as [heads, size, keys], and v as [heads, keys, size]."""
        return *self.product.args[-2:], self.result.args[1]


def find_attention(tape: Tape) -> list[Attention]:
    found = (_ending_in(value) for value in tape.values if value.target is aten.bmm.default)
    return [attention for attention in found if attention]


def _ending_in(result: Value) -> Attention | None:
    softmax = _steps_before(result.args[0], _KEEPING)[0]
    if softmax.target is not aten._softmax.default:
        return None
    scores, dim, _ = softmax.args
    product, *steps = _steps_before(scores, (*_KEEPING, *_AFFINE))
    if product.target not in PRODUCTS or product.like.shape != result.args[0].like.shape:
        return None
    attention = Attention(product, steps, result)
    is_over_keys = dim in (-1, len(scores.like.shape) - 1) and scores.like.shape[-1] == product.like.shape[-1]
    is_of_tokens = _of_tokens(product) == list(product.args[-2:]) and len(_of_tokens(result)) == 2
    return attention if is_over_keys and is_of_tokens else None


def _steps_before(last: Value, targets: tuple[object, ...]) -> list[Value]:
    """The run of such ops that ends in `last`, after the value that it starts from."""
    steps = [last]
    while steps[0].target in targets and len(inputs := _of_tokens(steps[0])) == 1:
        divides_by_it = steps[0].target is aten.div.Tensor and inputs[0] is not steps[0].args[0]
        is_alike = inputs[0].like.shape.numel() == last.like.shape.numel()
        if divides_by_it or not is_alike or not inputs[0].like.dtype.is_floating_point:
            break
        steps.insert(0, inputs[0])
    return steps


def _of_tokens(value: Value) -> list[Value]:
    return [operand for operand in value.inputs if operand.depends == Depends.TOKENS]
