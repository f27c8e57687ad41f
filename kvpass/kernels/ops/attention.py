"""The ops on the paged KV cache, through which alone tokens meet."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvpass.kernels.ops.base import Op, Operand
from kvpass.kernels.ops.products import ExpertLinear
from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.step import BLOCK_SIZE


class PagedOp(Op):
    keys: Operand  # [blocks, kv_heads, key_size, BLOCK_SIZE]
    values: Operand  # [blocks, kv_heads, BLOCK_SIZE, value_size]
    step: Operand = None
    sealed: Operand = None  # [blocks, kv_heads, bytes of a record]
    bits: int = 0  # of a sealed value
    group: int = 0  # of layers that share block tables


class RotaryOp(PagedOp):
    cos: Operand | None = None  # [tokens, key_size], as is sin
    sin: Operand | None = None
    # Index lists cover rotation by halves, by neighbours, and of only part of a head.
    first: Sequence[int] = ()
    second: Sequence[int] = ()

    def rotate(self, x: Tensor) -> Tensor:  # [tokens, heads, key_size]
        if self.cos is None or self.sin is None:
            return x
        return x[..., list(self.first)] * self.cos[:, None] + x[..., list(self.second)] * self.sin[:, None]


class StoreKV(RotaryOp):
    """Rotates the keys, and writes keys and values to their slots."""

    k: Operand  # [tokens, kv_heads * key_size]
    v: Operand  # [tokens, kv_heads * value_size]

    def reference(self) -> None:
        k, v = (x.unflatten(1, (self.keys.shape[1], -1)) for x in (self.k, self.v))
        places, sequences = self.step.slots, self.step.sequences(self.group)
        blocks = [table[place // BLOCK_SIZE] for rows, table in sequences for place in places[rows]]
        slots = [place % BLOCK_SIZE for place in places]
        self.keys[blocks, :, :, slots] = self.rotate(k).to(self.keys.dtype)
        self.values[blocks, :, slots] = v.to(self.values.dtype)


class SealKV(PagedOp):
    """Quantises each block whose last position is in the step, but for a sequence's first."""

    def reference(self) -> None:
        step, layout = self.step, SealedFormat(self.bits, self.keys.shape[2], self.values.shape[3])
        for sequence, (rows, blocks) in enumerate(step.sequences(self.group)):
            for index, slot in (divmod(position, BLOCK_SIZE) for position in step.positions[rows]):
                if index and slot == BLOCK_SIZE - 1:
                    record = layout.seal(self.keys[blocks[index]].mT, self.values[blocks[index]])
                    self.sealed[step.sealed_table(sequence, self.group)[index]] = record


class Attend(RotaryOp):
    """Rotates the queries. Each then reads its sequence's stored positions up to its horizon.

    If there are sealed blocks, it reads those between the sequence's first block and its own.
    """

    q: Operand  # [tokens, heads * key_size]
    scale: float
    window: int = 0  # how many positions a query reads, its own included; 0 for all
    chunked: bool = False  # the window does not slide: it starts at each multiple of its size
    softcap: float = 0.0
    bias: Operand | None = None  # [tokens, positions], added to the scores
    slopes: Operand | None = None  # [1, heads]: a score gains its head's times (key's - query's position)
    sinks: Operand | None = None  # [1, heads]: the score of one more key, whose value is zero
    # [tokens, heads * value_size]. In latent attention, a score gains the product of this and the value.
    value_q: Operand | None = None
    on_wanted: bool = False  # it has queries only for the step's wanted rows
    round_inputs: bool = False  # the model computed both products in 16 bits, so a backend may too

    def out_width(self) -> int:
        return self.q.shape[-1] // self.keys.shape[2] * self.values.shape[3]

    @property
    def scoring(self) -> "Scoring":
        return Scoring(*(getattr(self, name) for name in Scoring._fields))

    def reference(self) -> Tensor:
        queries = self.rotate(self.q.unflatten(1, (-1, self.keys.shape[2])))
        queries = queries if self.value_q is None else with_values(queries, self.value_q)
        step = self.step.only_wanted() if self.on_wanted else self.step
        outputs, slots, window = [], step.slots, self.window

        def view_of(row: int) -> tuple[int, int | None]:
            """Rows read the same keys unless they are in different sealed blocks, or branch off a draft."""
            is_displaced = slots[row] != step.positions[row]
            return step.last_read[row] // BLOCK_SIZE if self.bits else 0, row if is_displaced else None

        for sequence, (span, blocks) in enumerate(step.sequences(self.group)):
            for (own, branch), alike in itertools.groupby(range(span.start, span.stop), view_of):
                rows = list(alike)
                positions = [step.positions[row] for row in rows]
                horizons = [step.last_read[row] for row in rows]
                start, end = (
                    window and min(positions) - window + 1,
                    (slots[branch] if branch else max(horizons)) + 1,
                )
                earlier = None
                if self.sealed is not None:
                    earlier = self.sealed[step.sealed_table(sequence, self.group)[1:own]]
                k, v = read_kv(self.keys, self.values, blocks, end, earlier, self.bits, start)
                if branch is not None:
                    read = step.slots_read_by(branch)
                    k, v = k[:, read], v[:, read]
                k = k if self.value_q is None else torch.cat([k, v], -1)
                bias = None if self.bias is None else self.bias[rows, : k.shape[1]]
                at, last = torch.tensor([positions, horizons], device=k.device)
                outputs.append(self.scoring.attend(queries[rows], k, v, at, bias, last))
        return torch.cat(outputs)


class HeadLinear(ExpertLinear):
    """A matrix for each head, as if each token chose all experts in order. `chosen` has to say so."""


def with_values(queries: Tensor, value_q: Tensor) -> Tensor:
    """[tokens, heads, key_size + value_size], for keys that have their values after them."""
    return torch.cat([queries, value_q.unflatten(1, (queries.shape[1], -1))], -1)


def read_kv(
    keys: Tensor,
    values: Tensor,
    blocks: list[int],
    length: int,
    records: Tensor | None = None,
    bits: int = 0,
    start: int = 0,
) -> tuple[Tensor, Tensor]:
    """A sequence's first `length` keys and values, each as [kv_heads, length, size].

    `records` stand for its blocks from the second on, as far as they go. The result is then fp32.
    Blocks that lie wholly before the position `start` read as zeros, whatever stands in for them.
    """
    k, v = keys[blocks].mT, values[blocks]
    if records is not None and len(records):
        k, v, layout = k.float(), v.float(), SealedFormat(bits, k.shape[3], v.shape[3])
        k[1 : 1 + len(records)], v[1 : 1 + len(records)] = layout.unseal(records)
    if (behind := start // BLOCK_SIZE) > 0:
        k[:behind], v[:behind] = 0, 0
    return k.transpose(0, 1).flatten(1, 2)[:, :length], v.transpose(0, 1).flatten(1, 2)[:, :length]


class Scoring(NamedTuple):
    """How queries weigh dense keys. The fields are those of `Attend`."""

    scale: float
    window: int = 0
    chunked: bool = False
    softcap: float = 0.0
    slopes: Tensor | None = None
    sinks: Tensor | None = None

    def weights(
        self,
        q: Tensor,  # [tokens, heads, key_size]
        k: Tensor,  # [kv_heads, length, key_size]
        positions: Tensor,  # [tokens]
        bias: Tensor | None = None,
        horizons: Tensor | None = None,  # [tokens], if they are not the positions
    ) -> Tensor:  # [kv_heads, group, tokens, length]
        scores = torch.einsum("thgd,hsd->hgts", q.float().unflatten(1, (len(k), -1)), k.float()) * self.scale
        age = positions[:, None] - torch.arange(k.shape[1], device=k.device)
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        if bias is not None:
            scores = scores + bias
        if self.slopes is not None:
            scores = scores - self.slopes.to(scores).reshape(len(k), -1, 1, 1) * age
        reach = positions[:, None] % self.window + 1 if self.chunked else self.window or math.inf
        ahead = 0 if horizons is None else (horizons - positions)[:, None]
        scores = scores.masked_fill((age < -ahead) | (age >= reach), -torch.inf)
        if self.sinks is not None:
            sinks = self.sinks.to(scores).reshape(len(k), -1, 1, 1).expand_as(scores[..., :1])
            scores = torch.cat([scores, sinks], -1)
        return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)[..., : k.shape[1]]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor,
        bias: Tensor | None = None,
        horizons: Tensor | None = None,
    ) -> Tensor:
        """[tokens, heads * value_size], from values as [kv_heads, length, value_size]."""
        weights = self.weights(q, k, positions, bias, horizons)
        return torch.einsum("hgts,hsd->thgd", weights, v.float()).flatten(1).to(q.dtype)


def masked_attention(
    q: Tensor,  # [batch, heads, tokens, key_size]
    k: Tensor,  # [batch, kv_heads, length, key_size]
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """Attention over keys that the caller keeps, for graphs that come from `torch.compile`."""
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)
