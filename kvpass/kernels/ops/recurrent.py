"""The ops through which tokens meet in a state of fixed size. No column of a state affects another."""

from typing import ClassVar

import torch
from torch import Tensor

from kvpass.kernels.ops.base import Op, Operand
from kvpass.kernels.ops.rowwise import ACTIVATIONS
from kvpass.kernels.step import CARRIED, NOWHERE, ZEROS, Visit


class Mixer(Op):
    """Takes the rows in the order of the step's visits. With no `state`, they are one text from its start."""

    # The arguments that have a row for each token, and that the state depends on.
    inputs: ClassVar[tuple[str, ...]]
    # Those that only read the state, each with an input of its width.
    queries: ClassVar[dict[str, str]] = {}
    shape: list[int]  # of a state: heads, rows, columns. The result has each head's columns.
    state: Operand = None  # fp32 [blocks, *shape]
    step: Operand = None

    def out_width(self) -> int:
        return self.shape[0] * self.shape[2]

    def in_cache_order(self, state: Tensor) -> Tensor:
        """With its elements in the order that transformers keeps them in."""
        return state.mT

    def advance(self, state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        """The state after this row, and the row's result."""
        raise NotImplementedError

    def reference(self) -> Tensor:
        first = getattr(self, self.inputs[0])
        state = zeros = torch.zeros(self.shape, dtype=torch.float32, device=first.device)
        whole = [[Visit(row) for row in range(first.shape[-2])]]
        results = {}
        for visits in whole if self.state is None else self.step.visits:
            for row, load, store in visits:
                state = state if load == CARRIED else zeros if load == ZEROS else self.state[load]
                state, results[row] = self.advance(state, row)
                if store != NOWHERE:
                    self.state[store] = state
        rows = torch.stack([results[row] for row in range(first.shape[-2])])
        return rows.view(*first.shape[:-1], -1).to(first.dtype)

    def _by_head(self, x: Tensor, row: int, size: int) -> Tensor:
        """[heads, size]. Where `x` has fewer heads, neighbours share one."""
        runs = x[..., row, :].float().reshape(-1, size)
        return runs.repeat_interleave(self.shape[0] // len(runs), 0)


class CausalConv(Mixer):
    """Each channel's weighted sum of its last few values, which are the state: [1, taps, channels]."""

    inputs = ("x",)
    x: Operand
    weight: Operand  # [taps, channels], the oldest first
    bias: Operand | None = None
    activation: str = "identity"

    def advance(self, state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state = torch.cat([state[:, 1:], self.x[..., row, :].float().view(1, 1, -1)], 1)
        y = (state[0] * self.weight).sum(0)
        return state, ACTIVATIONS[self.activation](y if self.bias is None else y + self.bias)


class DeltaRule(Mixer):
    """S = exp(gate) S;  S += k (beta (v - k S));  y = q S, with a state of [heads, key_size, value_size]."""

    inputs = ("k", "v", "gate", "beta")
    queries: ClassVar[dict[str, str]] = {"q": "k"}
    q: Operand  # [tokens, key_heads * key_size], as is k
    k: Operand
    v: Operand
    gate: Operand  # one for each head, or for each head and key channel
    beta: Operand  # one for each head

    def in_cache_order(self, state: Tensor) -> Tensor:
        return state

    def advance(self, state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        heads, key_size, value_size = self.shape
        q, k = (self._by_head(x, row, key_size)[..., None] for x in (self.q, self.k))
        state = state * self.gate[..., row, :].float().reshape(heads, -1, 1).exp()
        change = (self._by_head(self.v, row, value_size) - (k * state).sum(1)) * self._by_head(
            self.beta, row, 1
        )
        state = state + k * change[:, None]
        return state, (q * state).sum(1)


class SelectiveScan(Mixer):
    """S = exp(dt a) S + b (dt x);  y = c S + skip x, with a state of [heads, state_size, head_size].

    Mamba-2 has a `dt` and an `a` for each head. Mamba has a `dt` a channel, and an `a` an element.
    """

    inputs = ("x", "dt", "b")
    queries: ClassVar[dict[str, str]] = {"c": "b"}
    x: Operand
    dt: Operand
    a: Operand  # [1, heads], or [state_size, channels]
    b: Operand  # [tokens, groups * state_size], as is c
    c: Operand
    skip: Operand | None = None  # [channels]

    def advance(self, state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        heads, state_size, head_size = self.shape
        b, c = (self._by_head(x, row, state_size)[..., None] for x in (self.b, self.c))
        x, dt = self._by_head(self.x, row, head_size), self.dt[..., row, :].float().reshape(heads, 1, -1)
        a = self.a.float().unflatten(1, (heads, -1)).transpose(0, 1)
        state = state * (dt * a).exp() + b * (dt * x[:, None])
        y = (c * state).sum(1)
        return state, y if self.skip is None else y + self.skip.view(heads, -1) * x


MIXERS = CausalConv, DeltaRule, SelectiveScan


class StoreRows(Op):
    """Writes the sources, side by side, to the block that the step's `logs` name for each row, if any."""

    sources: list[Operand]
    log: Operand  # fp32 [blocks, width]
    step: Operand = None

    def reference(self) -> None:
        if rows := [row for row, block in enumerate(self.step.logs) if block != NOWHERE]:
            self.log[[self.step.logs[row] for row in rows]] = torch.cat([x[rows] for x in self.sources], 1)
