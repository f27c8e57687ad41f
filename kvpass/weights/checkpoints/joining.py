"""Quantised matrices that are made of other ones' rows: stacks of experts, and joined or permuted matrices.

Nothing is read until the result is.
"""

import dataclasses
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from kvpass.kernels.packed import CHUNK, PANEL, SLAB, Format, Rounded, round_up
from kvpass.weights.checkpoints.checkpoint import Quantised

_UNIT = 2 * PANEL  # a read starts at a multiple of this


def joined(parts: Sequence[Quantised], experts: int = 0) -> Quantised:
    """The rows of one after another. Raises ValueError if no one format holds all their values."""
    if len({part.shape[1] for part in parts}) > 1:
        raise ValueError("its parts differ in their number of inputs")
    form = _common_format({dataclasses.replace(part.format, reordered=False) for part in parts})
    orders, numbers = _orders(parts)
    if len(orders) > 1 and (len(parts) > 2 * experts or any(part.shape[0] % PANEL for part in parts)):
        raise ValueError(f"only experts of whole {PANEL}s of rows may group their inputs in different orders")
    starts = [0, *accumulate(part.shape[0] for part in parts)]

    def read(rows: slice) -> Rounded:
        first, end = bisect_right(starts, rows.start) - 1, bisect_right(starts, rows.stop - 1)
        return _concatenated(read_part(index, rows) for index in range(first, end))

    def read_part(index: int, rows: slice) -> Rounded:
        part, at = parts[index], starts[index]
        rounded = _converted(_span(part, rows.start - at, rows.stop - at), part.format, form)
        if len(orders) < 2:
            return rounded
        shape = len(rounded.codes), round_up(part.shape[1], SLAB) // SLAB
        return rounded._replace(order_numbers=torch.full(shape, numbers[index], device="cpu"))

    ordered = dataclasses.replace(form, reordered=bool(orders), orders=len(orders) if len(orders) > 1 else 0)
    order = torch.stack(orders) if orders else None
    return Quantised(ordered, (starts[-1], parts[0].shape[1]), read, order, experts, readings_of(parts))


def picked(source: Quantised, rows: Tensor, experts: int = 0) -> Quantised:
    """Its row i is the source's row `rows[i]`."""

    def read(run: slice) -> Rounded:
        wanted, places = rows[run].unique(return_inverse=True)
        clusters = wanted.tensor_split((wanted.diff() > _UNIT).nonzero().flatten() + 1)
        pieces = (_taken(_span(source, int(c[0]), int(c[-1]) + 1), c - c[0]) for c in clusters)
        return _taken(_concatenated(pieces), places)

    return source._replace(shape=(len(rows), source.shape[1]), read=read, experts=experts)


def readings_of(tensors: Iterable[object]) -> str:
    return "".join(dict.fromkeys(tensor.reading for tensor in tensors if isinstance(tensor, Quantised)))


def _span(source: Quantised, start: int, stop: int) -> Rounded:
    """Those of these rows that it has."""
    start, stop = max(start, 0), min(stop, source.shape[0])
    first = start // _UNIT * _UNIT
    rounded = source.read(slice(first, min(round_up(stop, _UNIT), source.shape[0])))
    return _taken(rounded, slice(start - first, stop - first))


def _taken(rounded: Rounded, rows: slice | Tensor) -> Rounded:
    return Rounded._make(None if field is None else field[rows] for field in rounded)


def _concatenated(pieces: Iterable[Rounded]) -> Rounded:
    fields = zip(*pieces, strict=True)
    return Rounded._make(f[0] if f[0] is None or len(f) == 1 else torch.cat(f) for f in fields)


def _orders(parts: Sequence[Quantised]) -> tuple[list[Tensor], list[int]]:
    """The orders of their inputs, if any has one, and the number of each part's. Neighbours share theirs."""
    if all(part.order is None for part in parts):
        return [], []
    orders: list[Tensor] = []
    numbers, plain = [], torch.arange(parts[0].shape[1], dtype=torch.int32, device="cpu")
    for part in parts:
        order = plain if part.order is None else part.order.int()
        if not (orders and torch.equal(order, orders[-1])):
            orders.append(order)
        numbers.append(len(orders) - 1)
    return orders, numbers


def _common_format(formats: set[Format]) -> Format:
    """Where they differ, it has plain codes that reach all their levels, and fp32 numbers for each group."""
    if len(widened := {dataclasses.replace(form, wide=True) for form in formats}) == 1:
        return (formats if len(formats) == 1 else widened).pop()
    levels = [level - form.zero for form in formats for level in form.levels or range(1 << form.bits)]
    group, bits = min(form.group for form in formats), (max(levels) - min(levels)).bit_length()
    bits = 6 if group < CHUNK and 3 < bits < 6 else 8 if bits == 7 else bits
    if bits > 8 or any(form.float_codes for form in formats):
        raise ValueError("its parts are quantised in ways that no one format holds")
    offsets = "minimum" if any(form.offsets != "none" for form in formats) else "none"
    return Format(bits, group, -min(levels), offsets=offsets, wide=True)  # type: ignore[arg-type]


def _converted(rounded: Rounded, form: Format, to: Format) -> Rounded:
    if dataclasses.replace(form, wide=to.wide, reordered=False) == to:
        return rounded
    scales, offsets = (
        numbers.repeat_interleave(form.group // to.group, 1) for numbers in form.factors(rounded)
    )
    codes = (form.levels_of(rounded) + to.zero).to(torch.uint8)
    groups = -(-codes.shape[1] // to.group)
    return Rounded(codes, scales[:, :groups], None if to.offsets == "none" else offsets[:, :groups])
