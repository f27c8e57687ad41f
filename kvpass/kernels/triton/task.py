from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.step import Step
from kvpass.kernels.triton.launch import Launch


class Task(NamedTuple):
    """An op on its tensors, and its launches for one shape of step."""

    op: ops.Op
    out: Tensor | None
    on_wanted: bool
    rows: int  # that they compute, padding included
    launches: list[Launch]

    def rows_in(self, step: Step) -> int:
        return len(step.wanted if self.on_wanted else step.token_ids)

    @property
    def kind(self) -> Hashable:
        """The same for this op in each of a model's layers, and in any step."""
        sizes: list[object] = [self.op.name, self.out is not None and self.out.shape[1]]
        for name, value in vars(self.op).items():
            for matrix in value if name in ("weights", "sources") else [value] * (name != "bias"):
                if isinstance(matrix, Tensor | PackedMatrix):
                    sizes += matrix.shape[name != "weights" :]
        return tuple(sizes)
