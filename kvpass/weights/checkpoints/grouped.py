"""What the layouts in safetensors share: several tensors for a matrix, and a scale for each group."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvpass.kernels.packed import CHUNK, SLAB, Format, Rounded
from kvpass.weights.checkpoints.checkpoint import Quantised

Settings = dict[str, Any]


@dataclass(frozen=True)
class Parts:
    """The tensors of one matrix, by what follows the stem in their names."""

    stem: str
    tensors: dict[str, Tensor]
    transposed: bool  # the model's parameter is [inputs, outputs]

    def __getitem__(self, part: str) -> Tensor:
        if part not in self.tensors:
            raise ValueError(f"{self.stem}{part} is missing")
        return self.tensors[part]

    def require(self, part: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """Without a dtype, any float will do."""
        tensor = self[part]
        if tensor.shape != shape or not (tensor.dtype == dtype if dtype else tensor.is_floating_point()):
            raise ValueError(
                f"{self.stem}{part} is {tensor.dtype} {list(tensor.shape)}, "
                f"but should be {dtype or 'float'} {list(shape)}"
            )
        return tensor

    def of_expert(self, index: int, experts: int) -> "Parts":
        """All experts share a single number, and a shape."""

        def own(part: str, tensor: Tensor) -> Tensor:
            if tensor.numel() == 1 or part.endswith("_shape"):
                return tensor.flatten()[-2:]
            if len(tensor) != experts:
                raise ValueError(
                    f"{self.stem}{part} is {list(tensor.shape)}, but there are {experts} experts"
                )
            return tensor[index]

        return replace(self, tensors={part: own(part, tensor) for part, tensor in self.tensors.items()})


class Layout(NamedTuple):
    parts: tuple[str, ...]  # the first marks a matrix
    matrix: Callable[[Parts, Settings], Quantised]
    name: str = ".weight"  # what follows the stem in the matrix's name
    dtype: torch.dtype | None = None  # of the mark, if only that tells it from other tensors
    dimensions: int = 2  # of the mark

    def is_mark(self, name: str, tensor: Tensor) -> bool:
        is_scale = name.endswith(("_scale", "_zero_point"))
        return name.endswith(self.parts[0]) and self.dtype in (None, tensor.dtype) and not is_scale


def fields_of(words: Tensor, bits: int) -> Tensor:
    """The fields in each row of words, from the lowest up, as bytes. Those of 3 bits cross words."""
    data = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if bits == 3:
        low, middle, high = F.pad(data, (0, -data.shape[1] % 3)).int().unflatten(1, (-1, 3)).unbind(-1)
        data = low | middle << 8 | high << 16
    if bits == 8:
        return data
    fields = [data >> shift & (1 << bits) - 1 for shift in range(0, math.lcm(bits, 8), bits)]
    return torch.stack(fields, -1).flatten(-2).byte()


def order_of(name: str, groups_of: Tensor | None, inputs: int, group: int) -> Tensor | None:
    """The inputs, group by group."""
    if groups_of is None or (groups_of == -1).all():
        return None
    groups, order = groups_of.flatten().long().sort(stable=True)
    if len(groups) != inputs or not torch.equal(groups, torch.arange(inputs, device="cpu") // group):
        raise ValueError(f"{name} does not put {group} inputs in each group")
    return order.int()


def grouped(
    shape: tuple[int, int],
    bits: int,
    group: int,
    read_codes: Callable[[slice], Tensor],
    scales: Tensor,  # [outputs, groups], as are the zero points
    read_zero_points: Callable[[slice], Tensor] | None,
    order: Tensor | None = None,
) -> Quantised:
    """weight = scale * (code - zero point), where the zero point is the middle code unless it is given."""
    if not all(shape):
        raise ValueError(f"a matrix has the shape {list(shape)}")
    own_group = SLAB if group >= shape[1] else math.gcd(group, SLAB)
    if own_group < CHUNK // 2:
        raise ValueError(f"groups of {group} are not supported, only multiples of {CHUNK // 2}")
    form = Format(
        bits=6 if bits == 4 and own_group < CHUNK else bits,  # the next wider codes that have groups of 16
        group=own_group,
        zero=0 if read_zero_points else 1 << bits - 1,
        offsets="zero_point" if read_zero_points else "none",
        wide=scales.dtype != torch.float16 and not torch.equal(scales.half().to(scales.dtype), scales),
        reordered=order is not None,
    )

    def read(rows: slice) -> Rounded:
        groups = torch.arange(0, shape[1], own_group, device="cpu") // group
        codes = read_codes(rows) if order is None else read_codes(rows)[:, order]
        zero_points = read_zero_points(rows)[:, groups] if read_zero_points else None
        return Rounded(codes, scales[rows][:, groups], offset_steps=zero_points)

    return Quantised(form, shape, read, order)
