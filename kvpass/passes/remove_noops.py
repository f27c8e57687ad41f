from torch.fx import Node

from kvpass.passes.graph import Pass, arguments, aten, calls, same_shape_and_dtype, val

_ALIASES = (aten.alias.default, aten.detach.default, aten.lift_fresh.default)
_SAME_IF_SAME_SHAPE = (aten.reshape.default, aten.expand.default, aten.slice.Tensor)


class RemoveNoops(Pass):
    """detach(x), x[:], x.reshape(x.shape)  ->  x          view(x)  ->  reshape(x)

    Later passes match neighbouring ops, which these would keep apart. Fused ops may return other
    strides than the ops they replace, and unlike a view, a reshape accepts any.
    """

    def rewrite(self, node: Node) -> None:
        if calls(node, aten.view.default):
            node.target = aten.reshape.default
        if calls(node, aten.reshape.default) and calls(source := arguments(node)[0], aten.reshape.default):
            node.update_arg(0, source.args[0])
        if calls(node, *_ALIASES) or (
            calls(node, *_SAME_IF_SAME_SHAPE) and same_shape_and_dtype(node, arguments(node)[0])
        ):
            node.replace_all_uses_with(arguments(node)[0])
        elif calls(node, aten.permute.default) and list(arguments(node)[1]) == list(range(val(node).dim())):
            node.replace_all_uses_with(arguments(node)[0])
