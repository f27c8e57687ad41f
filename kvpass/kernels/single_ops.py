"""The op set one call at a time, on tensors, for graphs that `torch.compile` runs itself and for packing."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kvpass.kernels import reference
from kvpass.kernels.packed import Format, PackedMatrix, Rounded
from kvpass.kernels.program import Columns, Pool, Program
from kvpass.kernels.selection import make_program
from kvpass.kernels.step import BLOCK_SIZE, Step, blocks_for

# What every backend takes.
_WIDEST_HEAD, _WIDEST_NORM = 256, 1 << 16


class _Call:
    """Binds tensors to consecutive slots of a program."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._slots = 0

    def matrix(self, tensor: Tensor | PackedMatrix) -> Columns:
        self.program.bind(self._slots, tensor)
        self._slots += 1
        return Columns(self._slots - 1, 0, tensor.shape[-1])

    def dtype_for(self, tensor: Tensor) -> torch.dtype:
        return tensor.dtype if self.program.takes_narrow_activations else torch.float32

    def rows(self, tensor: Tensor, dims: int = 1) -> Columns:
        """A row is the last `dims` dimensions."""
        plain = tensor.to(self.dtype_for(tensor), memory_format=torch.contiguous_format).contiguous()
        return self.matrix(plain.view(-1, math.prod(plain.shape[-dims:])))

    def pool(self, blocks: int, block_shape: tuple[int, int, int], like: Tensor) -> Pool:
        return Pool(self.matrix(like.new_empty(blocks, *block_shape)).slot, block_shape)

    def run(self, op: str, out: Tensor | None, arguments: dict[str, Any], step: Step) -> None:
        self.program.add(op, None if out is None else self.rows(out), arguments)
        self.program.run(self.program.length - 1, self.program.length, step)


def _step_of(token_ids: list[int]) -> Step:
    return Step(token_ids, [0] * len(token_ids), [len(token_ids)], [[]], [])


class SingleOps:
    """A method that is named after a reference op takes its arguments."""

    def __init__(self, backend: str, device: torch.device | str = "cpu") -> None:
        self._backend, self._device = backend, torch.device(device)
        self._local = threading.local()

    def replacements(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        return {
            reference.linear: self.linear,
            reference.gated_linear: self.gated_linear,
            reference.norm: self.norm,
            reference.masked_attention: self.masked_attention,
        }

    def linear(self, x: Tensor, weights: Sequence[Tensor], **arguments: Any) -> Tensor:
        return self._product(reference.linear, sum(map(len, weights)), x, weights, arguments)

    def gated_linear(self, x: Tensor, weights: Sequence[Tensor], **arguments: Any) -> Tensor:
        return self._product(reference.gated_linear, len(weights[0]), x, weights, arguments)

    def norm(self, x: Tensor, **arguments: Any) -> Tensor:
        if not 0 < arguments["size"] <= _WIDEST_NORM:
            return reference.norm(x, **arguments)
        return self._row_by_row("norm", x.shape[-1], x, arguments)

    def masked_attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
    ) -> Tensor:
        batch, heads, tokens, key_size = q.shape
        _, kv_heads, length, value_size = v.shape
        if not (q.numel() and v.numel()) or max(key_size, value_size) > _WIDEST_HEAD:
            return reference.masked_attention(q, k, v, mask, causal, scale)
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
            pools = {
                "keys": call.pool(batch * each, (kv_heads, key_size, BLOCK_SIZE), k),
                "values": call.pool(batch * each, (kv_heads, BLOCK_SIZE, value_size), k),
            }
            flat_k, flat_v = (call.rows(x[:, :, :length].transpose(1, 2), dims=2) for x in (k, v))
            call.run("store_kv", None, {"k": flat_k, "v": flat_v, **pools}, step(list(range(length))))

            arguments = {
                "q": call.rows(q.transpose(1, 2), dims=2),
                "scale": key_size**-0.5 if scale is None else scale,
            }
            if bias is not None:
                arguments["bias"] = call.rows(bias[..., :length])
            out = q.new_empty(batch, tokens, heads * value_size, dtype=call.dtype_for(q))
            call.run("attend", out, arguments | pools, step(last_read))
        return out.to(q.dtype).unflatten(2, (heads, value_size)).transpose(1, 2)

    def unpack(self, matrix: PackedMatrix, indices: list[int], out: Tensor) -> None:
        """Writes what `matrix.unpack` gives."""
        with self._call() as call:
            call.run(
                "embedding", out, {"table": call.matrix(matrix), "by_position": False}, _step_of(indices)
            )

    def round_weights(self, weights: Tensor, form: Format) -> Rounded:
        """The codes and scales of a rotated format that come nearest to these rows of whole rotations."""
        codes = weights.new_empty(weights.shape, dtype=torch.uint8)
        scales = weights.new_empty(len(weights), weights.shape[1] // form.group, dtype=torch.float32)
        with self._call() as call:
            operands = {"codes": call.matrix(codes), "x": call.rows(weights), "form": form}
            call.run("round_weights", scales, operands, _step_of([0] * len(weights)))
        return Rounded(codes, scales)

    def _product(
        self,
        op: Callable[..., Tensor],
        width: int,
        x: Tensor,
        weights: Sequence[Tensor],
        arguments: dict[str, Any],
    ) -> Tensor:
        # A copy along the rows of a matrix that the graph computes would be made again on every call.
        if not all(
            0 not in w.shape and (isinstance(w, PackedMatrix) or w.is_contiguous() or w.is_cuda)
            for w in weights
        ):
            return op(x, weights, **arguments)
        return self._row_by_row(op.__name__, width, x, arguments, weights)

    def _row_by_row(
        self, op: str, width: int, x: Tensor, arguments: dict[str, Any], weights: Sequence[Tensor] = ()
    ) -> Tensor:
        with self._call() as call:
            out = x.new_empty(*x.shape[:-1], width, dtype=call.dtype_for(x))
            if zeros := [0] * x.shape[:-1].numel():
                operands = {
                    name: call.rows(value) if isinstance(value, Tensor) else value
                    for name, value in {"x": x, **arguments}.items()
                }
                if weights:
                    operands["weights"] = [call.matrix(weight) for weight in weights]
                call.run(op, out, operands, _step_of(zeros))
        return out.to(x.dtype)

    @contextmanager
    def _call(self) -> Iterator[_Call]:
        # One program a thread, kept for the sake of its scratch memory.
        if not hasattr(self._local, "program"):
            self._local.program = make_program(self._backend, self._device, repeats=False)
        try:
            yield _Call(self._local.program)
        finally:
            self._local.program.clear()
