"""The op by which a plan says that its model counts padding too."""

from torch import Tensor

from kvpass.kernels.ops import Op, Operand


class InputColumn(Op):
    """A token's column in the call's ids. Without padding, that is its position."""

    x: Operand  # the positions

    def reference(self) -> Tensor:
        return self.x.clone()
