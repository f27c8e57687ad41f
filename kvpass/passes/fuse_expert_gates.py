from typing import Any

from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.fuse_gated_mlp import gatings
from kvpass.passes.graph import Pass, aten, calls, insert_op, is_last_dim, match, replace, val
from kvpass.upstream.torch_private import named_arguments


class FuseExpertGates(Pass):
    """y = expert_linear(x);  act(y[..., :n]) * y[..., n:]  ->  expert_linear(x, activation=act, gated=True)

    As for a dense MLP, neither half is written to memory. Experts with no gate take their activation in too.
    """

    def rewrite(self, node: Node) -> None:
        if (plain := match(node, ops.Activate)) and len(plain.x.users) == 1:
            _fuse(node, plain.x, activation=plain.activation)
        for activate, _, up in gatings(node):
            both = _halved(activate.x, half=0)
            if both is not None and both is _halved(up, half=1) and len(both.users) == 2:
                _fuse(node, both, activation=activate.activation, gated=True)
                return


def _fuse(node: Node, results: Any, **epilogue: Any) -> None:
    product = match(results.args[0], ops.ExpertLinear) if calls(results, aten.reshape.default) else None
    is_plain = product and not product.gated and product.activation == "identity"
    if product and is_plain and val(results).shape[:-1] == val(product.chosen).shape:
        fused = insert_op(node, ops.changed(product, **epilogue))
        replace(node, aten.reshape.default, fused, list(val(node).shape))


def _halved(node: Any, half: int) -> Any:
    """The value of whose columns this is the first or the second half."""
    if not calls(node, aten.slice.Tensor):
        return None
    given, whole = named_arguments(node), node.args[0]
    width = val(whole).shape[-1]
    taken = range(width)[given["start"] : given["end"] : given["step"]]
    is_half = width % 2 == 0 and taken == range(half * width // 2, (half + 1) * width // 2)
    return whole if is_last_dim(whole, given["dim"]) and is_half else None
