"""The ops that choose a token's experts, and mix what they yield.

A run is `size` neighbouring columns. A place in a run, and so an expert's number, is held as a float.
"""

from torch import Tensor

from kvpass.kernels.ops.base import Op, Operand


class ByRuns(Op):
    acts_on_runs = True
    x: Operand
    size: int

    @property
    def _runs(self) -> Tensor:
        return self.x.unflatten(-1, (-1, self.size))


class Softmax(ByRuns):
    def reference(self) -> Tensor:
        return self._runs.softmax(-1).flatten(-2)


class SumRuns(ByRuns):
    def out_width(self) -> int:
        return self.x.shape[-1] // self.size

    def reference(self) -> Tensor:
        return self._runs.sum(-1)


class TopPlaces(ByRuns):
    """Of each run's largest values, from the largest down. Of equal ones the first comes first."""

    count: int

    def out_width(self) -> int:
        return self.x.shape[-1] // self.size * self.count

    def reference(self) -> Tensor:
        return self._runs.argsort(dim=-1, descending=True, stable=True)[..., : self.count].flatten(-2).float()


class Take(ByRuns):
    """Each run's values at its own run of places. `x` may be one row for all tokens."""

    places: Operand

    def out_width(self) -> int:
        return self.places.shape[-1]

    def reference(self) -> Tensor:
        runs = self._runs.expand(*self.places.shape[:-1], -1, -1)
        return runs.gather(-1, self.places.long().unflatten(-1, (runs.shape[-2], -1))).flatten(-2)


class LookUp(Op):
    """The table's row at each place, side by side."""

    acts_on_runs = True
    table: Operand
    places: Operand

    def out_width(self) -> int:
        return self.places.shape[-1] * self.table.shape[1]

    def reference(self) -> Tensor:
        return self.table[self.places.long()].flatten(-2).float()


class Mix(Op):
    """The sum of as many runs of x as there are shares, each times its share."""

    x: Operand
    shares: Operand

    def out_width(self) -> int:
        return self.x.shape[-1] // self.shares.shape[-1]

    def reference(self) -> Tensor:
        runs = self.x.float().unflatten(-1, (self.shares.shape[-1], -1))
        return (runs * self.shares.float()[..., None]).sum(-2).to(self.x.dtype)
