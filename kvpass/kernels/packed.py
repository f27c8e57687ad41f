"""Quantised matrices as the kernels read them. docs/reference/formats.md describes the bytes."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

PANEL = 16  # rows that lie side by side
SLAB, CHUNK, ROTATION = 256, 32, 64  # inputs that share a header, their words of codes, and a rotation
_AT_ONCE = 1 << 19
_USUAL_FIELDS = 9


@dataclass(frozen=True, repr=False)
class Format:
    """weight = scale * (level of its code - zero) + offset, with a scale and an offset for each group."""

    bits: int
    group: int
    zero: int = 0
    levels: tuple[int, ...] = ()  # without them, a code is its own level
    step_bits: int = 0  # if not 0, a group has whole multiples of its slab's scale and minimum
    offsets: Literal["none", "minimum", "zero_point"] = "none"
    wide: bool = False  # scales and minimums are fp32, not fp16
    rotated: bool = False  # the weights are the Hadamard transform of those, times a factor for each input
    reordered: bool = False  # each column names the input that it belongs to
    powers: bool = False  # a scale is a byte e that stands for 2 ** (e - 128)
    float_steps: bool = False  # steps are E4M3 floats, not whole numbers
    float_codes: bool = False  # codes are E4M3 floats, and their own levels
    # Words of eight 4-bit codes, or of four in the low halves of its bytes. With a grid, a chunk has no
    # codes, but the low bytes of its indices, and with 2 or 3 `bits` then a word of the codes' top bits.
    # A step s then takes half a byte, and stands for (2s + 1) / 8.
    grid: bytes = b""
    orders: int = 0  # if not 0, a reordered matrix has so many, and each row names its own

    def __repr__(self) -> str:
        """It is in the keys of what is stored, so a field that most formats lack shows only if it is set."""
        values = vars(self) | {"grid": self.grid and xxhash.xxh3_64_hexdigest(self.grid)}
        fields = (item for index, item in enumerate(values.items()) if index < _USUAL_FIELDS or item[1])
        return f"Format({', '.join(f'{name}={value!r}' for name, value in fields)})"

    @property
    def index_bits(self) -> int:
        return (len(self.grid) // 8).bit_length()

    def padded(self, columns: int) -> int:
        return round_up(columns, ROTATION if self.rotated else CHUNK)

    def nbytes(self, rows: int, columns: int) -> int:
        return self.prefix_bytes(columns) + round_up(rows, PANEL) // PANEL * self.panel_bytes(columns)

    def prefix_bytes(self, columns: int) -> int:
        return len(self.grid) + (2 * self.rotated + 4 * self.reordered * (self.orders or 1)) * self.padded(
            columns
        )

    def panel_bytes(self, columns: int) -> int:
        headers = round_up(columns, SLAB) // SLAB * self.header_bytes
        return headers + PANEL * self.padded(columns) * self.bits // 8

    @property
    def header(self) -> dict[str, tuple[torch.dtype, int]]:
        """The fields before a slab's codes, each with its type and how many of it a row has."""
        groups = SLAB // self.group
        dtype = torch.uint8 if self.powers else torch.float32 if self.wide else torch.float16
        numbers = dtype, 1 if self.step_bits else groups
        fields = {"scales": numbers}
        if self.offsets == "minimum":
            fields["minimums"] = numbers
        if self.step_bits:
            fields["steps"] = torch.uint8, groups // 2 if self.grid else groups
        if self.offsets == "zero_point" or (self.offsets == "minimum" and self.step_bits == 8):
            fields["offset_steps"] = torch.uint8, groups
        if self.index_bits > 8:
            fields["high_bits"] = torch.int32, (self.index_bits - 8) * (2 if self.bits == 3 else 1)
        if self.orders:
            fields["order_numbers"] = torch.int16, 1
        return fields

    @property
    def header_bytes(self) -> int:
        return round_up(PANEL * sum(dtype.itemsize * count for dtype, count in self.header.values()), 32)

    @property
    def code_parts(self) -> list[tuple[int, int]]:
        """The width and the place of each part of a code. Codes that do not divide a byte have two."""
        low = 8 if self.bits == 8 else 4 if self.bits >= 4 else 2
        return [(low, 0), (self.bits - low, low)] if self.bits > low else [(low, 0)]

    def levels_of(self, rounded: "Rounded") -> Tensor:
        """Less the zero."""
        if self.float_codes:
            return rounded.codes.view(torch.float8_e4m3fn).float()
        codes = (_expanded(self, rounded) if self.grid else rounded.codes).long()
        return (codes.new_tensor(self.levels)[codes] if self.levels else codes) - self.zero

    def is_finite(self, rounded: "Rounded") -> bool:
        if self.float_codes and (rounded.codes | 128).max() == 255:
            return False
        numbers = self.factors(rounded) if self.powers or self.float_steps else rounded[1:3]
        return all(x.isfinite().all() for x in numbers if x is not None)

    def factors(self, rounded: "Rounded") -> tuple[Tensor, Tensor]:
        """Each group's scale and offset, in fp32."""
        steps, offset_steps = rounded.steps, rounded.offset_steps
        if steps is not None and self.grid:
            steps = torch.stack([steps & 15, steps >> 4], -1).flatten(1)

        def of_groups(numbers: Tensor | None) -> Tensor:
            assert numbers is not None
            if steps is None:
                return numbers.float()
            return numbers.float().repeat_interleave(SLAB // self.group, 1)[:, : steps.shape[1]]

        scales = powers_of_two(rounded.scales) / 2 if self.powers else of_groups(rounded.scales)
        if steps is not None and self.grid:
            scales = scales * ((2 * steps + 1) / 8)
        elif steps is not None and self.step_bits == 4:
            scales, offset_steps = scales * (steps & 15), steps >> 4
        elif steps is not None:
            scales = scales * steps.view(torch.float8_e4m3fn if self.float_steps else torch.int8).float()
        if self.offsets == "none":
            return scales, torch.zeros_like(scales)
        unit = of_groups(rounded.minimums) if self.offsets == "minimum" else -scales
        return scales, unit if offset_steps is None else unit * offset_steps


class Rounded(NamedTuple):
    """Rows in plain order. The fields that a format's header names have a column for each group or slab."""

    codes: Tensor  # uint8, [rows, columns], or with a grid the bytes of each row's chunks
    scales: Tensor
    minimums: Tensor | None = None
    steps: Tensor | None = None  # signed bytes, or a scale's step in the low half and a minimum's in the high
    offset_steps: Tensor | None = None  # the zero points, or the minimums' steps
    high_bits: Tensor | None = None  # of each index into the grid in turn, from the words' lowest bits up
    order_numbers: Tensor | None = None


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    data: Tensor  # bytes
    format: Format
    shape: tuple[int, int]
    first_row: int = 0  # of those in `data`

    def __len__(self) -> int:
        return self.shape[0]

    def narrowed(self, start: int, rows: int) -> "PackedMatrix":
        return dataclasses.replace(self, shape=(rows, self.shape[1]), first_row=self.first_row + start)

    def cut_to(self, columns: slice) -> "PackedMatrix":
        """A copy of whole slabs, or of all from one on. If it is reordered, they must be all."""
        form, width = self.format, columns.stop - columns.start
        first, prefix = form.panel_bytes(columns.start), 2 * form.rotated * columns.start
        panels = self._panels[:, first : first + form.panel_bytes(width)]
        data = torch.cat([self._prefix[prefix : prefix + form.prefix_bytes(width)], panels.flatten()])
        return dataclasses.replace(self, data=data, shape=(len(self), width))

    @property
    def input_factors(self) -> Tensor:
        return self._prefix.view(torch.bfloat16)

    @property
    def order(self) -> Tensor:
        """Or several, one after another and each padded."""
        return self._prefix[len(self.format.grid) :].view(torch.int32)

    def write(self, start: int, rounded: Rounded) -> None:
        """Fills in the rows from `start` on, which is the first of a panel."""
        rows, columns = round_up(len(rounded.codes), PANEL), round_up(self.shape[1], SLAB)
        shape = rows // PANEL, columns // SLAB, -1
        parts = []
        for name, (dtype, count) in self.format.header.items():
            field = _padded(getattr(rounded, name).to(dtype), rows, count * shape[1])
            by_row = field.view(-1, PANEL, shape[1], count)
            parts.append(by_row.permute(0, 2, 3, 1).reshape(-1).view(torch.uint8).view(shape))
        parts.append(parts[0].new_zeros(*shape[:2], -sum(part.shape[2] for part in parts) % 32))
        if self.format.grid:
            self._prefix[: len(self.format.grid)].copy_(_grid_of(self.format).view(torch.uint8))
        runs = self.format.bits if self.format.grid else 8
        chunks = _padded(rounded.codes, rows, columns * runs // 8).view(torch.int32)
        chunks = chunks.view(-1, PANEL, columns // CHUNK, runs)
        if not self.format.grid:
            chunks = torch.cat([_joined(chunks, *part) for part in self.format.code_parts], -1)
        parts.append(chunks.permute(0, 2, 3, 1).reshape(-1).view(torch.uint8).view(shape))
        panels = self._panels[start // PANEL :][: shape[0]]
        panels.copy_(torch.cat(parts, -1).flatten(1)[:, : panels.shape[1]])

    def unpack(self, indices: Tensor) -> Tensor:
        """These rows in fp32, on any device. It is the reference for the native kernel."""
        form, columns = self.format, self.shape[1]
        rounded = self._read(indices + self.first_row)
        scales, offsets = (numbers.repeat_interleave(form.group, 1) for numbers in form.factors(rounded))
        weights = scales * form.levels_of(rounded)
        if form.offsets != "none":
            weights += offsets
        if form.rotated:
            weights = rotate(weights[:, : form.padded(columns)]) * self.input_factors
        weights = weights[:, :columns]
        if not form.reordered:
            return weights.contiguous()
        orders = self.order.view(-1, form.padded(columns))[:, :columns]
        if rounded.order_numbers is not None:
            orders = orders[rounded.order_numbers[:, 0].long()]
        return torch.zeros_like(weights).scatter_(1, orders.long().expand_as(weights), weights)

    def _read(self, rows: Tensor) -> Rounded:
        form, slabs = self.format, round_up(self.shape[1], SLAB) // SLAB
        needed, panel = (rows // PANEL).unique(return_inverse=True)
        slab_bytes = form.header_bytes + PANEL * SLAB * form.bits // 8
        records = _padded(self._panels[needed], len(needed), slabs * slab_bytes).view(-1, slabs, slab_bytes)

        def field(start: int, dtype: torch.dtype, count: int) -> Tensor:
            values = records[..., start : start + PANEL * count * dtype.itemsize].contiguous().view(dtype)
            return values.unflatten(2, (count, PANEL))[panel, :, :, rows % PANEL].flatten(1)

        fields, start = {}, 0
        for name, (dtype, count) in form.header.items():
            fields[name] = field(start, dtype, count)
            start += PANEL * count * dtype.itemsize
        chunks = field(form.header_bytes, torch.int32, SLAB // CHUNK * form.bits).unflatten(
            1, (-1, form.bits)
        )
        if form.grid:
            return Rounded(chunks.flatten(1).view(torch.uint8), **fields)
        words = sum(_separated(chunks[..., at : at + width], width, at) for width, at in form.code_parts)
        return Rounded(torch.as_tensor(words).flatten(1).view(torch.uint8), **fields)

    @property
    def _prefix(self) -> Tensor:
        return self.data[: self.format.prefix_bytes(self.shape[1])]

    @property
    def _panels(self) -> Tensor:
        return self.data[len(self._prefix) :].view(-1, self.format.panel_bytes(self.shape[1]))


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def row_runs(rows: int, columns: int) -> Iterator[slice]:
    """Whole panels, so few at a time that working on them in fp32 takes only some megabytes."""
    step = round_up(max(1, _AT_ONCE // columns), 2 * PANEL)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def powers_of_two(exponents: Tensor) -> Tensor:
    """The values of E8M0 bytes, in fp32: 2 ** (e - 127), and NaN for 255."""
    return exponents.view(torch.float8_e8m0fnu).float()


def rotate(x: Tensor) -> Tensor:
    """The Hadamard transform, not normalised, of each run of ROTATION columns."""
    return (x.unflatten(-1, (-1, ROTATION)) @ _hadamard().to(x.device)).flatten(-2)


@cache
def _hadamard() -> Tensor:
    indices = range(ROTATION)
    signs = [[(-1) ** (i & j).bit_count() for j in indices] for i in indices]
    with torch.inference_mode(False):
        return torch.tensor(signs, dtype=torch.float32, device="cpu")


def _grid_of(form: Format) -> Tensor:
    return torch.frombuffer(bytearray(form.grid), dtype=torch.int32)


def _expanded(form: Format, rounded: Rounded) -> Tensor:
    """The 4-bit codes that the indices into a grid stand for."""
    runs = rounded.codes.unflatten(1, (-1, form.bits, 4))
    indices = runs[:, :, : 2 if form.bits == 3 else 1].long()
    if rounded.high_bits is not None:
        width = form.index_bits - 8
        shifts = torch.arange(0, 32, width, device=indices.device)
        indices |= (rounded.high_bits[..., None] >> shifts & (1 << width) - 1).view_as(indices) << 8
    entries = _grid_of(form).to(indices.device)[indices]
    words = entries[:, :, 0] | entries[:, :, 1] << 4 if form.bits == 3 else entries[:, :, 0]
    if form.bits > 1:
        signs = runs[:, :, -1].contiguous().view(torch.int32)
        words = words | (signs >> torch.arange(4, dtype=torch.int32, device=words.device) & 0x11111111) << 3
    return _separated(words, 4, 0).flatten(1).view(torch.uint8)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix.contiguous()
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix))).contiguous()


def _mask(width: int) -> int:
    return -1 if width == 8 else 0x01010101 * ((1 << width) - 1)


def _joined(words: Tensor, width: int, at: int) -> Tensor:
    """A chunk's 8 words of codes -> the `width` words that hold their bits from `at` on."""
    parts = (words >> at & _mask(width)).unflatten(-1, (width, -1)).unbind(-1)
    return torch.as_tensor(sum(part << width * index for index, part in enumerate(parts)))


def _separated(words: Tensor, width: int, at: int) -> Tensor:
    shifts = torch.arange(0, 8, width, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts & _mask(width)) << at).flatten(-2)
