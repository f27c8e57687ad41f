"""From a prompt's images to its overlay."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from kvpass.errors import Unsupported
from kvpass.kernels.plan import Var
from kvpass.kernels.step import BLOCK_SIZE, Patch
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.overlay import Overlay, Span


class Image(NamedTuple):
    """Or a tile of one, or some of its rows."""

    name: bytes  # of all that its features depend on
    features: Tensor  # [depth, tokens, width]: the embeddings, and then what is added after each layer

    def rows(self, start: int, end: int | None = None) -> "Image":
        return Image(self.name + f"[{start}:{end}]".encode(), self.features[:, start:end])


class ImageLayout(NamedTuple):
    """How a model takes images."""

    targets: list[Var]  # the activation that each depth of the features goes to
    is_bidirectional: bool  # the tokens of a run of placeholders all see each other
    only_in_windows: bool = False  # they do so only in layers that have a window
    # With positions of several axes: the lookup in the position table, and the axis that each column follows.
    table: Var | None = None
    axes: Tensor | None = None

    def overlay(
        self, decoder: Decoder, is_image: Sequence[bool], images: list[Image], positions: Tensor | None
    ) -> Overlay:
        """The images' rows fill the placeholders in order. `positions` is [axes, tokens], on the CPU."""
        patches, spans, names = [], [], defaultdict[int, list[bytes]](list)
        rows = self._table_rows(is_image, positions)
        pending = images[::-1]
        for run in _runs(is_image):
            at = run.start
            while at < run.stop:
                image = pending.pop()
                if image.features.shape[1] > run.stop - at:
                    pending.append(image.rows(run.stop - at))
                    image = image.rows(0, run.stop - at)
                for var, values in zip(self.targets, image.features, strict=True):
                    patches.append(Patch(var, at, values, adds=var != self.targets[0]))
                names[run.start if self.is_bidirectional else at].append(image.name)
                at += image.features.shape[1]
            spans += [Span(run.start, run.stop, run.stop - 1)] * self.is_bidirectional
            if self.table and positions is not None:
                patches.append(Patch(self.table, run.start, self._rotations(decoder, positions[:, run])))
                names[run.start].append(repr(positions[:, run.start : run.stop + 1].tolist()).encode())
        marks: dict[int, bytes] = {}
        for start, own in sorted(names.items()):
            text = repr(
                (marks.get(start // BLOCK_SIZE), start, own, self.is_bidirectional, self.only_in_windows)
            )
            marks[start // BLOCK_SIZE] = hashlib.blake2b(text.encode(), digest_size=33).digest()
        return Overlay(patches, spans, rows, marks, self.only_in_windows)

    def _table_rows(self, is_image: Sequence[bool], positions: Tensor | None) -> list[int]:
        """Text has one position for all axes, which counts up by one except after an image."""
        if positions is None or self.axes is None:
            return []
        used = positions[self.axes.unique()]
        rows, is_text = used[0], ~torch.tensor(is_image, device="cpu")
        counts_on = (rows.diff() == 1)[is_text[1:] & is_text[:-1]].all() and (rows[0] == 0 or is_image[0])
        if is_image[-1] or not counts_on or (used != rows)[:, is_text].any() or used.min() < 0:
            raise Unsupported(
                "the prompt ends with an image, or the model numbers its text in an unknown way"
            )
        return rows.tolist()

    def _rotations(self, decoder: Decoder, positions: Tensor) -> Tensor:
        assert self.axes is not None
        table = decoder.positions.first_rows(int(positions.max()) + 1)
        return table.gather(0, positions[self.axes].T.to(table.device))


def _runs(is_image: Sequence[bool]) -> Iterator[range]:
    start = 0
    for is_run, run in groupby(is_image):
        end = start + len(list(run))
        if is_run:
            yield range(start, end)
        start = end
