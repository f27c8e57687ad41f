from torch.fx import Node

from kvpass.passes.graph import Pass, arguments, aten, calls, same_shape_and_dtype

_SAME_IF_SAME_SHAPE = (
    aten.alias.default,
    aten.detach.default,
    aten.lift_fresh.default,
    aten.reshape.default,
    aten.expand.default,
    aten.slice.Tensor,
)


class RemoveNoops(Pass):
    """detach(x), x[:], reshape(reshape(x), x.shape)  ->  x          view(x)  ->  reshape(x)

    Later passes match neighbouring ops, which these would keep apart. Fused ops may return other
    strides than the ops they replace, and unlike a view, a reshape accepts any.
    """

    def rewrite(self, node: Node) -> None:
        if calls(node, aten.view.default):
            node.target = aten.reshape.default
        if not calls(node, *_SAME_IF_SAME_SHAPE):
            return
        source = arguments(node)[0]
        if calls(node, aten.reshape.default):
            while calls(source, aten.reshape.default) and not same_shape_and_dtype(node, source):
                source = source.args[0]
        if same_shape_and_dtype(node, source):
            node.replace_all_uses_with(source)
