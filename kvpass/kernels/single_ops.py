"""The op set a few ops at a time, on tensors, for graphs that `torch.compile` runs itself and for packing."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from kvpass.errors import KVPassError
from kvpass.kernels import ops
from kvpass.kernels.cpu.extension import OBSTACLE
from kvpass.kernels.cpu.variants import native_backends, rounding_backends
from kvpass.kernels.faults import Faults
from kvpass.kernels.ops.attention import masked_attention
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.program import WIDEST_HEAD, Columns, Pool, Program, RoundWeights
from kvpass.kernels.selection import make_program
from kvpass.kernels.step import BLOCK_SIZE, Step, blocks_for


class _Call:
    """Binds tensors to consecutive variables of a program."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._variables = 0

    def matrix(self, tensor: Tensor | PackedMatrix) -> Columns:
        self.program.bind(self._variables, tensor)
        self._variables += 1
        return Columns(self._variables - 1, 0, tensor.shape[-1])

    def dtype_for(self, tensor: Tensor) -> torch.dtype:
        return tensor.dtype if self.program.takes_narrow_activations else torch.float32

    def rows(self, tensor: Tensor, dims: int = 1) -> Columns:
        """A row is the last `dims` dimensions."""
        plain = tensor.to(self.dtype_for(tensor), memory_format=torch.contiguous_format).contiguous()
        if plain.dim() != 2 or dims != 1:
            plain = plain.view(math.prod(plain.shape[:-dims]), math.prod(plain.shape[-dims:]))
        return self.matrix(plain)

    def operand(self, tensor: Tensor | PackedMatrix) -> Columns | Pool:
        columns = self.matrix(tensor)
        return Pool(columns.var, tensor.shape[1:]) if len(tensor.shape) > 2 else columns

    def run(self, op: ops.Op, out: Tensor | None, step: Step) -> None:
        self.program.add(op, None if out is None else self.rows(out))
        self.program.run(self.program.length - 1, self.program.length, step)


def _step_of(token_ids: list[int]) -> Step:
    return Step(token_ids, [0] * len(token_ids), [len(token_ids)], [[]], [])


class SingleOps:
    """Safe for several threads. It keeps no tensor past a call."""

    def __init__(
        self, backend: str, device: torch.device | str = "cpu", faults: Faults | None = None
    ) -> None:
        self.backend, self._device, self._faults = backend, torch.device(device), faults or Faults()
        self._local = threading.local()

    def make_program(self) -> Program:
        return make_program(self.backend, self._device, False, self._faults)

    def on_rows(self, op: ops.Linear | ops.Norm | ops.Activate) -> Tensor:
        """With tensors of any dtype, and an `x` of any rank."""
        x, width = op.x, op.out_width()
        out = x.new_empty(x.shape[:-1].numel(), width, dtype=torch.float32)
        with self._call() as call:
            weights = {"weights": list(map(call.matrix, op.weights))} if isinstance(op, ops.Linear) else {}
            if len(out):
                call.run(ops.changed(op, **weights).map(Tensor, call.rows), out, _step_of([0] * len(out)))
        return out.view(*x.shape[:-1], width).to(x.dtype)

    def masked_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
        round_inputs: bool = False,
    ) -> Tensor:
        batch, heads, tokens, key_size = q.shape
        _, kv_heads, length, value_size = v.shape
        if not (q.numel() and v.numel()) or max(key_size, value_size) > WIDEST_HEAD:
            return masked_attention(q, k, v, mask, causal, scale)
        last_read = [min(token, length - 1) if causal else length - 1 for token in range(tokens)]
        bias = None
        if mask is not None:
            bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
            bias = bias.expand(batch, 1, tokens, length)
            # A static cache is mostly empty. To ask a GPU how far it is filled would cost more than it saves.
            if bias.is_cpu:
                unmasked = ((bias != -torch.inf) * torch.arange(length, device="cpu")).amax((0, 1, 3))
                last_read = list(map(min, last_read, unmasked.cummax(0).values.tolist()))
        length = last_read[-1] + 1
        each = blocks_for(length)
        blocks = [list(range(row * each, (row + 1) * each)) for row in range(batch)]

        def step(positions: list[int]) -> Step:
            return Step([0] * len(positions) * batch, positions * batch, [len(positions)] * batch, blocks, [])

        with self._call() as call:
            keys = call.operand(k.new_empty(batch * each, kv_heads, key_size, BLOCK_SIZE))
            values = call.operand(k.new_empty(batch * each, kv_heads, BLOCK_SIZE, value_size))
            flat_k, flat_v = (call.rows(x[:, :, :length].transpose(1, 2), dims=2) for x in (k, v))
            call.run(
                ops.StoreKV(k=flat_k, v=flat_v, keys=keys, values=values), None, step(list(range(length)))
            )

            queries = call.rows(q.transpose(1, 2), dims=2)
            added = None if bias is None else call.rows(bias[..., :length])
            scale = key_size**-0.5 if scale is None else scale
            out = q.new_empty(batch, tokens, heads * value_size, dtype=call.dtype_for(q))
            call.run(
                ops.Attend(
                    q=queries, keys=keys, values=values, scale=scale, bias=added, round_inputs=round_inputs
                ),
                out,
                step(last_read),
            )
        return out.to(q.dtype).unflatten(2, (heads, value_size)).transpose(1, 2)

    def run(self, op: ops.Op, out: Tensor | None, step: Step) -> None:
        """On tensors where they lie. Each may be columns of a larger matrix."""
        with self._call() as call:
            call.program.add(
                op.map((Tensor, PackedMatrix), call.operand), None if out is None else call.matrix(out)
            )
            call.program.run(0, 1, step)

    def linear(self, x: Tensor, weight: Tensor | PackedMatrix, out: Tensor) -> None:
        """Writes x @ weight.T, with x perhaps rounded: to bf16, or to 8 bits for a packed weight."""
        self.run(ops.Linear(x=x, weights=[weight], round_inputs=True), out, _step_of([0] * len(x)))

    def unpack(self, matrix: PackedMatrix, indices: list[int], out: Tensor) -> None:
        """Writes what `matrix.unpack` gives."""
        self.run(ops.Embedding(table=matrix, indices="token_ids"), out, _step_of(indices))

    def round_into(self, matrix: PackedMatrix, weights: Tensor, is_quick: bool) -> Tensor:
        """Writes the codes and scales that come nearest to these rows, and returns the scales in fp32."""
        groups = matrix.format.padded(matrix.shape[1]) // matrix.format.group
        scales = weights.new_empty(len(weights), groups, dtype=torch.float32)
        self.run(
            RoundWeights(x=weights.contiguous(), matrix=matrix, is_quick=is_quick),
            scales,
            _step_of([0] * len(weights)),
        )
        return scales

    @contextmanager
    def _call(self) -> Iterator[_Call]:
        # One program a thread, kept for the sake of its scratch memory.
        if not hasattr(self._local, "program"):
            self._local.program = self.make_program()
        try:
            yield _Call(self._local.program)
        finally:
            self._local.program.clear()


@cache
def native_ops() -> SingleOps:
    if not native_backends():
        raise KVPassError(f"Weights cannot be rounded, as {OBSTACLE}.")
    return SingleOps(next(iter(rounding_backends())))
