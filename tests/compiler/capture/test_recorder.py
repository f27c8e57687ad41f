import pytest
import torch

from kvpass.compiler.capture.recorder import Recorder
from kvpass.errors import Unsupported
from kvpass.passes.graph import Depends, evaluate


def record(function):
    x = torch.randn(2, 4)
    recorder = Recorder({})
    recorder.add_input("x", x, Depends.TOKENS)
    with recorder.recording():
        result = function(x)
    return recorder.finish(result).graph()


def test_an_in_place_op_is_recorded_as_a_pure_one():
    graph = record(lambda x: x.exp().add_(torch.tensor([1.0, 2, 3, 4])).relu_())
    other = torch.randn(2, 4)
    result = evaluate(graph.output_node().args[0], {graph.find_nodes(op="placeholder")[0]: other})
    assert torch.equal(result, (other.exp() + torch.arange(1, 5)).relu())


def _write_to_a_slice(x):
    y = x.exp()
    earlier = y.T[1:]
    y[:, :2] = x[:, 2:]
    return earlier + y.sum()


def _write_through_several_views(x):
    y = x.new_empty(2, 3, 4)
    y.permute(2, 0, 1).unsqueeze(0)[0, :, :, :].copy_(x.T[..., None])
    y.view(6, 4)[1, ::2] *= -1
    y[1, 2] = 5
    return y


@pytest.mark.parametrize("function", [_write_to_a_slice, _write_through_several_views])
def test_a_write_through_a_view_reaches_the_whole_and_its_other_views(function):
    graph, other = record(function), torch.randn(2, 4)
    result = evaluate(graph.output_node().args[0], {graph.find_nodes(op="placeholder")[0]: other})
    assert torch.equal(result, function(other))


def _write_to_a_diagonal(x):
    y = x.exp()
    y.diagonal().zero_()
    return y


def _reshape_in_place_under_a_view(x):
    y = x.exp()
    row = y[0]
    y.t_().mul_(2)
    return row


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (_write_to_a_diagonal, "through a view"),
        (_reshape_in_place_under_a_view, "through a view"),
        (lambda x: x * x.tolist()[0][0], "tolist"),
        (lambda x: x * torch.equal(x, x), "reads a value"),
        (lambda x: x[: len(x.nonzero())], "picks out tokens"),
        (lambda x: torch.add(x, x, out=x.clone()), "in place"),
    ],
)
def test_what_a_graph_cannot_repeat_is_refused(function, complaint):
    with pytest.raises(Unsupported, match=complaint):
        record(function)
