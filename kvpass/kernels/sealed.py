"""A full block's keys and values at 8, 4, 3 or 2 bits, in plain torch. See docs/reference/formats.md.

Each channel has its own centre and step over the block, so an outlier channel costs the others nothing.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvpass.kernels.step import BLOCK_SIZE

BITS = {"int8": 8, "int4": 4, "int3": 3, "int2": 2}
# A step is a float with three bits of fraction. Its rank is those bits and the exponent's, as an integer.
RANK_SHIFT, MIN_RANK, GREATEST_RANK = 20, 8, 2039
# A channel's number is stored in a byte.
REFINABLE = 256


@dataclass(frozen=True)
class SealedFormat:
    """One record holds one KV head of one block."""

    bits: int
    key_size: int
    value_size: int

    @property
    def refined(self) -> int:
        """How many key channels get their bits twice. Errors in keys cost seven times those in values."""
        size = min(self.key_size, REFINABLE)
        return {8: 0, 4: size * 3 // 64 * 2, 3: size * 5 // 64, 2: size // 4}[self.bits]

    @property
    def finer_steps(self) -> int:
        """The step that covers a channel's range is tried, and this many finer ones that clip it."""
        return {3: 1, 2: 3}.get(self.bits, 2)

    @property
    def spares_sinks(self) -> bool:
        """Whether the values' centres are moved so that the tokens with the smallest values err least.

        Those are attention sinks. Nearly every query reads them, so one can cost more than all of its block.
        """
        return self.bits < 4

    @property
    def record_bytes(self) -> int:
        return -(-sum(self.field_bytes) // 2) * 2

    @property
    def field_bytes(self) -> list[int]:
        """Centres, steps, bases, refined channels, key codes and value codes."""
        channels, key_rows = self.key_size + self.value_size, self.key_size + self.refined
        key_codes = -(-key_rows * self.bits // 8) * BLOCK_SIZE
        return [
            2 * channels,
            channels,
            2,
            self.refined,
            key_codes,
            self.value_size * BLOCK_SIZE * self.bits // 8,
        ]

    def seal(self, keys: Tensor, values: Tensor) -> Tensor:  # [..., BLOCK_SIZE, size] -> [..., record_bytes]
        keys = keys.float()
        key_centres, key_steps, key_base, key_codes, chosen = self._quantise(keys, self.refined)
        values = values.float()
        value_centres, value_steps, value_base, value_codes, _ = self._quantise(values, 0)
        if self.spares_sinks:
            step = _steps(value_steps, value_base)
            missed = values - value_centres.float() - (value_codes - self._middle) * step
            value_centres = (
                value_centres.float() + (_shares(values) * missed).sum(-2, keepdim=True)
            ).bfloat16()
            value_codes = self._nearest((values - value_centres.float()) / step)

        step = _steps(key_steps, key_base)
        error = (keys - key_centres.float()) / step + self._middle - key_codes
        finer = self._nearest(2**self.bits * error.take_along_dim(chosen, -1))
        fields = [
            torch.cat([key_centres, value_centres], -1).view(torch.uint8),
            *(key_steps, value_steps, key_base, value_base, chosen),
            self._pack(torch.cat([key_codes, finer], -1).mT),
            self._pack(value_codes),
        ]
        record = torch.cat([field.to(torch.uint8).flatten(-2) for field in fields], -1)
        return F.pad(record, (0, self.record_bytes - record.shape[-1]))

    def unseal(self, records: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values in fp32, each [..., BLOCK_SIZE, size]."""
        sizes = [self.key_size, self.value_size]
        fields = records[..., None, : sum(self.field_bytes)].split(self.field_bytes, -1)
        centres, steps, bases, chosen, key_codes, value_codes = fields
        key_centres, value_centres = centres.contiguous().view(torch.bfloat16).float().split(sizes, -1)
        key_steps, value_steps = map(_steps, steps.split(sizes, -1), bases.split(1, -1))

        rows = self._unpack(key_codes, BLOCK_SIZE).mT - self._middle
        finer = rows[..., self.key_size : self.key_size + self.refined] / 2**self.bits
        channels = chosen.long().clamp(max=self.key_size - 1).expand_as(finer)
        keys = rows[..., : self.key_size].scatter_add(-1, channels, finer) * key_steps + key_centres
        return keys, (self._unpack(value_codes, self.value_size) - self._middle) * value_steps + value_centres

    @property
    def _middle(self) -> float:
        return (2**self.bits - 1) / 2

    def _nearest(self, steps_from_centre: Tensor) -> Tensor:
        return (steps_from_centre + self._middle).round().clamp(0, 2 * self._middle)

    def _quantise(self, x: Tensor, refined: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Centres, steps, their base, codes, and the channels to refine. All but codes have one row."""
        low, high = x.aminmax(dim=-2, keepdim=True)
        centres = (low / 2 + high / 2).bfloat16()
        deviation = x - centres.float()
        covering = deviation.abs().amax(-2, keepdim=True) / self._middle
        ranks = (((covering.view(torch.int32) - 1) >> RANK_SHIFT) + 1).clamp(MIN_RANK, GREATEST_RANK)
        base = ((ranks.amax(-1, keepdim=True) - 248) // 8).clamp(min=1)
        steps = (ranks - 8 * base).clamp(min=0)

        # Queries tend to be large in the channels in which keys are.
        harm = _steps(steps, base) * x.square().sum(-2, keepdim=True).sqrt()
        chosen = harm[..., :REFINABLE].argsort(dim=-1, descending=True, stable=True)[..., :refined]

        def codes_for(steps: Tensor) -> Tensor:
            return self._nearest(deviation / _steps(steps, base))

        def error_of(steps: Tensor) -> Tensor:
            rounded = (codes_for(steps) - self._middle) * _steps(steps, base)
            return (rounded - deviation).square().sum(-2, keepdim=True)

        tried = torch.stack([(steps - finer).clamp(min=0) for finer in range(self.finer_steps + 1)])
        best = torch.stack(list(map(error_of, tried))).argmin(0).scatter(-1, chosen, 0)
        steps = tried.take_along_dim(best[None], 0)[0]
        return centres, steps, base, codes_for(steps), chosen

    def _pack(self, rows: Tensor) -> Tensor:
        """A column's codes are a stream of bits down the rows of bytes, from the low bit up."""
        if self.bits == 8:
            return rows
        count = rows.shape[-2]
        eights = F.pad(rows, (0, 0, 0, -count % 8)).long().unflatten(-2, (-1, 8))
        words = (eights << _places(8, self.bits, rows.device)).sum(-2, keepdim=True)
        lines = (words >> _places(self.bits, 8, rows.device) & 255).flatten(-3, -2)
        return lines[..., : -(-count * self.bits // 8), :]

    def _unpack(self, field: Tensor, columns: int) -> Tensor:
        """There may be more rows than were packed."""
        lines = field[..., 0, :].unflatten(-1, (-1, columns))
        if self.bits == 8:
            return lines.float()
        lines = F.pad(lines, (0, 0, 0, -lines.shape[-2] % self.bits)).int().unflatten(-2, (-1, self.bits))
        words = (lines << _places(self.bits, 8, field.device)).sum(-2, keepdim=True, dtype=torch.int32)
        return (words >> _places(8, self.bits, field.device) & 2**self.bits - 1).flatten(-3, -2).float()


def _shares(values: Tensor) -> Tensor:
    """Each token's, in inverse proportion to the square of its values' summed magnitudes."""
    sizes = values.abs().sum(-1, keepdim=True)
    # With one mean value more, a token of a narrow head is not small by chance.
    sizes += sizes.sum(-2, keepdim=True) / (BLOCK_SIZE * values.shape[-1]) + torch.finfo(torch.float32).tiny
    weights = (sizes.amin(-2, keepdim=True) / sizes).square()
    return weights / weights.sum(-2, keepdim=True)


def _places(count: int, width: int, device: torch.device) -> Tensor:
    return torch.arange(0, count * width, width, dtype=torch.int32, device=device)[:, None]


def _steps(steps: Tensor, base: Tensor) -> Tensor:
    return ((steps.int() + 8 * base.int()) << RANK_SHIFT).view(torch.float32)
