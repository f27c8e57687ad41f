"""The ops of a mixture of experts, in plain torch, as `reference` has the others.

A run is `size` neighbouring columns. A place in a run, and so an expert's number, is held as a float.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from kvpass.kernels import reference


def softmax(x: Tensor, size: int) -> Tensor:
    return _runs(x, size).softmax(-1).flatten(-2)


def sum_runs(x: Tensor, size: int) -> Tensor:
    return _runs(x, size).sum(-1)


def top_places(x: Tensor, size: int, count: int) -> Tensor:
    """Of each run's largest values, from the largest down. Of equal ones the first comes first."""
    return _runs(x, size).argsort(dim=-1, descending=True, stable=True)[..., :count].flatten(-2).float()


def take(x: Tensor, places: Tensor, size: int) -> Tensor:
    """Each run's values at its own run of places. `x` may be one row for all tokens."""
    runs = _runs(x.expand(*places.shape[:-1], -1), size)
    return runs.gather(-1, places.long().unflatten(-1, (runs.shape[-2], -1))).flatten(-2)


def expert_linear(
    x: Tensor,  # [tokens, inputs], or with inputs for each choice side by side
    weights: Sequence[Tensor],  # one, of [experts, outputs, inputs]; if gated, the gate's rows come first
    chosen: Tensor,  # [tokens, choices]
    experts: int,
    bias: Tensor | None = None,  # [experts * outputs]
    activation: str = "identity",
    gated: bool = False,
    round_inputs: bool = False,
) -> Tensor:
    """Each chosen expert's result, side by side. A choice that is no expert's number yields zeros."""
    [stack] = weights
    inputs = _runs(x, stack.shape[2]).expand(-1, chosen.shape[1], -1)
    out = x.new_zeros(*chosen.shape, stack.shape[1] // (1 + gated))
    product = reference.gated_linear if gated else reference.linear
    for expert in set(chosen.long().flatten().tolist()).intersection(range(experts)):
        own_bias = None if bias is None else bias.view(experts, -1)[expert]
        mine = chosen == expert
        out[mine] = product(inputs[mine], [stack[expert]], own_bias, activation, round_inputs=round_inputs)
    return out.flatten(1)


def mix(x: Tensor, shares: Tensor) -> Tensor:
    """The sum of as many runs of x as there are shares, each times its share."""
    runs = x.float().unflatten(-1, (shares.shape[-1], -1))
    return (runs * shares.float()[..., None]).sum(-2).to(x.dtype)


def _runs(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (-1, size))


BY_RUNS: tuple[Callable[..., Tensor], ...] = (softmax, sum_runs, top_places, take)
STEP_OPS = (*BY_RUNS, expert_linear, mix)
