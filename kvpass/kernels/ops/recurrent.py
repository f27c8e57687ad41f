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

    def by_row(self) -> list[Tensor]:
        """The arguments of `advance`, each for all rows."""
        raise NotImplementedError

    def advance(self, state: Tensor, *of_row: Tensor) -> tuple[Tensor, Tensor]:
        """The state after a row, and the row's result."""
        raise NotImplementedError

    def finish(self, y: Tensor) -> Tensor:  # [tokens, width]
        return y

    def reference(self) -> Tensor:
        first, rows = (
            getattr(self, self.inputs[0]),
            list(zip(*(x.unbind() for x in self.by_row()), strict=True)),
        )
        state = zeros = torch.zeros(self.shape, dtype=torch.float32, device=first.device)
        results = {}
        for visits in [list(map(Visit, range(len(rows))))] if self.state is None else self.step.visits:
            for row, load, store in visits:
                state = state if load == CARRIED else zeros if load == ZEROS else self.state[load]
                state, results[row] = self.advance(state, *rows[row])
                if store != NOWHERE:
                    self.state[store] = state
        y = self.finish(torch.stack([results[row] for row in range(len(rows))]).flatten(1))
        return y.view(*first.shape[:-1], -1).to(first.dtype)

    def _by_head(self, x: Tensor, size: int = -1) -> Tensor:
        """[tokens, heads, 1, size]. Where `x` has fewer heads, neighbours share one."""
        runs = x.float().reshape(x.shape[-2], self.shape[0] if size < 0 else -1, 1, size)
        return runs.repeat_interleave(self.shape[0] // runs.shape[1], 1)


class CausalConv(Mixer):
    """Each channel's weighted sum of its last few values, which are the state: [1, taps, channels]."""

    inputs = ("x",)
    x: Operand
    weight: Operand  # [taps, channels], the oldest first
    bias: Operand | None = None
    activation: str = "identity"

    def by_row(self) -> list[Tensor]:
        return [self._by_head(self.x)]

    def advance(self, state: Tensor, *of_row: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.cat([state[:, 1:], *of_row], 1)
        return state, (state * self.weight).sum(1)

    def finish(self, y: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](y if self.bias is None else y + self.bias)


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

    def by_row(self) -> list[Tensor]:
        q, k = (self._by_head(x, self.shape[1]) for x in (self.q, self.k))
        return [
            q,
            k,
            self._by_head(self.v),
            self._by_head(self.gate).exp().mT,
            (k * self._by_head(self.beta)).mT,
        ]

    def advance(self, state: Tensor, *of_row: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, decay, scaled_k = of_row
        state = state * decay
        state = torch.addcmul(state, scaled_k, torch.baddbmm(v, k, state, alpha=-1))
        return state, torch.bmm(q, state)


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

    def by_row(self) -> list[Tensor]:
        b, c = (self._by_head(x, self.shape[1]) for x in (self.b, self.c))
        dt, a = self._by_head(self.dt), self.a.float().unflatten(1, (self.shape[0], -1)).transpose(0, 1)
        return [(dt * a).exp(), b.mT, dt * self._by_head(self.x), c]

    def advance(self, state: Tensor, *of_row: Tensor) -> tuple[Tensor, Tensor]:
        decay, b, change, c = of_row
        state = torch.addcmul(state * decay, b, change)
        return state, torch.bmm(c, state)

    def finish(self, y: Tensor) -> Tensor:
        return y if self.skip is None else y + self.skip * self.x.reshape(y.shape)


MIXERS = CausalConv, DeltaRule, SelectiveScan


class StoreRows(Op):
    """Writes the sources, side by side, to the block that the step's `logs` name for each row, if any."""

    sources: list[Operand]
    log: Operand  # fp32 [blocks, width]
    step: Operand = None

    def reference(self) -> None:
        if rows := [row for row, block in enumerate(self.step.logs) if block != NOWHERE]:
            self.log[[self.step.logs[row] for row in rows]] = torch.cat([x[rows] for x in self.sources], 1)
