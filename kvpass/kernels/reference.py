"""The op set, in plain torch: the meaning of each op, and the `torch` backend's kernels.

In a plan, activations are fp32 and `[tokens, width]`. Ops that act on the last dimension take any
shape and float dtype, so that they also fit graphs that are not flat. Graphs call ops by keyword.
"""

import itertools
import operator
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.step import BLOCK_SIZE, Step

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


def embedding(table: Tensor, indices: Tensor) -> Tensor:  # indices: [tokens, 1]
    return F.embedding(indices, table).flatten(1).float()


def linear(
    x: Tensor,
    weights: Sequence[Tensor],  # each [outputs, inputs]; their results lie side by side
    bias: Tensor | None = None,
    activation: str = "identity",
    residual: Tensor | None = None,
    round_inputs: bool = False,  # the model computed this product in 16 bits, so a backend may too
) -> Tensor:
    dtype = weights[0].dtype if round_inputs else torch.float32
    y = torch.cat([F.linear(x.to(dtype), weight.to(dtype)) for weight in weights], -1).float()
    y = ACTIVATIONS[activation](y if bias is None else y + bias)
    return (y if residual is None else y + residual).to(x.dtype)


def gated_linear(
    x: Tensor,
    weights: Sequence[Tensor],  # gate and up
    bias: Tensor | None = None,
    activation: str = "identity",
    round_inputs: bool = False,
) -> Tensor:
    gate, up = linear(x.float(), weights, bias, round_inputs=round_inputs).chunk(2, -1)
    return (ACTIVATIONS[activation](gate) * up).to(x.dtype)


def norm(
    x: Tensor, size: int, eps: float, centred: bool, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """RMS norm of each run of `size` columns, or layer norm if centred."""
    y = x.float().unflatten(-1, (-1, size))
    if centred:
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).flatten(-2).to(x.dtype)


def activate(x: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](x)


def arithmetic(x: Tensor | float, y: Tensor | float, operation: str) -> Tensor:
    """Either side may be a number, or one row for all tokens."""
    return OPERATIONS[operation](x, y)


def narrow(x: Tensor, start: int, width: int) -> Tensor:
    """A run of columns. Backends read it in place."""
    return x[:, start : start + width]


def gather(sources: Sequence[Tensor], columns: list[int]) -> Tensor:
    """Any columns of the sources laid side by side. A source may be one row for all tokens."""
    tokens = max(len(source) for source in sources)
    return torch.cat([source.expand(tokens, -1) for source in sources], 1)[:, columns]


def select_rows(x: Tensor, step: Step) -> Tensor:
    return x[step.wanted]


def store_kv(
    k: Tensor,  # [tokens, kv_heads * key_size]
    v: Tensor,  # [tokens, kv_heads * value_size]
    keys: Tensor,  # [blocks, kv_heads, key_size, BLOCK_SIZE]
    values: Tensor,  # [blocks, kv_heads, BLOCK_SIZE, value_size]
    step: Step,
    cos: Tensor | None = None,  # [tokens, key_size], as is sin
    sin: Tensor | None = None,
    first: Sequence[int] = (),
    second: Sequence[int] = (),
    group: int = 0,  # of layers that share block tables
) -> None:
    """Rotates the keys, and writes keys and values to their slots."""
    kv_heads = keys.shape[1]
    places = step.slots
    blocks = [table[place // BLOCK_SIZE] for rows, table in step.sequences(group) for place in places[rows]]
    slots = [place % BLOCK_SIZE for place in places]
    keys[blocks, :, :, slots] = rotate(k.unflatten(1, (kv_heads, -1)), cos, sin, first, second).to(keys.dtype)
    values[blocks, :, slots] = v.unflatten(1, (kv_heads, -1)).to(values.dtype)


def seal_kv(keys: Tensor, values: Tensor, sealed: Tensor, bits: int, step: Step, group: int = 0) -> None:
    """Quantises each block whose last position is in the step, but for a sequence's first.

    `sealed` is [blocks, kv_heads, bytes of a record].
    """
    layout = SealedFormat(bits, keys.shape[2], values.shape[3])
    for sequence, (rows, blocks) in enumerate(step.sequences(group)):
        sealed_blocks = step.sealed_table(sequence, group)
        for index, slot in (divmod(position, BLOCK_SIZE) for position in step.positions[rows]):
            if index and slot == BLOCK_SIZE - 1:
                sealed[sealed_blocks[index]] = layout.seal(keys[blocks[index]].mT, values[blocks[index]])


def attend(
    q: Tensor,  # [tokens, heads * key_size]
    keys: Tensor,
    values: Tensor,
    step: Step,
    scale: float,
    window: int = 0,  # how many positions a query reads, its own included; 0 for all
    softcap: float = 0.0,
    bias: Tensor | None = None,  # [tokens, positions], added to the scores
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    first: Sequence[int] = (),
    second: Sequence[int] = (),
    sealed: Tensor | None = None,
    bits: int = 0,
    round_inputs: bool = False,  # the model computed both products in 16 bits, so a backend may too
    group: int = 0,
) -> Tensor:
    """Rotates the queries. Each then reads its sequence's stored positions up to its own.

    If there are sealed blocks, it reads those between the sequence's first block and its own.
    """
    queries = rotate(q.unflatten(1, (-1, keys.shape[2])), cos, sin, first, second)
    outputs, slots = [], step.slots

    def view_of(row: int) -> tuple[int, int | None]:
        """Rows read the same keys unless they are in different blocks of sealed KV, or branch off a draft."""
        position = step.positions[row]
        return position // BLOCK_SIZE if bits else 0, None if slots[row] == position else row

    for sequence, (span, blocks) in enumerate(step.sequences(group)):
        for (own, branch), alike in itertools.groupby(range(span.start, span.stop), view_of):
            rows = list(alike)
            positions = [step.positions[row] for row in rows]
            earlier = None if sealed is None else sealed[step.sealed_table(sequence, group)[1:own]]
            length = max(slots[row] for row in rows) + 1
            k, v = read_kv(
                keys, values, blocks, length, earlier, bits, window and min(positions) - window + 1
            )
            if branch is not None:
                read = step.slots_read_by(branch)
                k, v = k[:, read], v[:, read]
            added = None if bias is None else bias[rows, : k.shape[1]]
            at = torch.tensor(positions, device=q.device)
            outputs.append(attend_densely(queries[rows], k, v, at, scale, window, softcap, added))
    return torch.cat(outputs)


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
    behind = max(start, 0) // BLOCK_SIZE
    k[:behind], v[:behind] = 0, 0
    return k.transpose(0, 1).flatten(1, 2)[:, :length], v.transpose(0, 1).flatten(1, 2)[:, :length]


def attend_densely(
    q: Tensor,  # [tokens, heads, key_size]
    k: Tensor,  # [kv_heads, length, key_size]
    v: Tensor,  # [kv_heads, length, value_size]
    positions: Tensor,  # [tokens]
    scale: float,
    window: int,
    softcap: float,
    bias: Tensor | None = None,
) -> Tensor:  # [tokens, heads * value_size]
    scores = torch.einsum("thgd,hsd->hgts", q.float().unflatten(1, (len(k), -1)), k.float()) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + bias
    age = positions[:, None] - torch.arange(k.shape[1], device=k.device)
    scores = scores.masked_fill((age < 0) | (age >= (window or k.shape[1])), -torch.inf)
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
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


def rotate(
    x: Tensor,  # [tokens, heads, size]
    cos: Tensor | None,
    sin: Tensor | None,
    first: Sequence[int],
    second: Sequence[int],
) -> Tensor:
    # Index lists cover rotation by halves, by neighbours, and of only part of a head.
    if cos is None or sin is None:
        return x
    return x[..., list(first)] * cos[:, None] + x[..., list(second)] * sin[:, None]


STEP_OPS: tuple[Callable[..., Tensor | None], ...] = (
    embedding,
    linear,
    gated_linear,
    norm,
    activate,
    arithmetic,
    narrow,
    gather,
    select_rows,
    store_kv,
    seal_kv,
    attend,
)
