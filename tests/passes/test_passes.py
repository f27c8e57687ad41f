"""Each pass on a small graph: the ops before, the ops after, and the same values."""

import math
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from optimum.fx.optimization import Transformation
from torch import nn
from torch.fx import GraphModule
from torch.utils._python_dispatch import _get_current_dispatch_mode

from kvpass.compiler.capture import fake_matmuls
from kvpass.compiler.capture.recorder import Recorder
from kvpass.errors import Unsupported
from kvpass.kernels.interpreter import name_of
from kvpass.kernels.ops import ExpertLinear
from kvpass.kernels.step import BLOCK_SIZE, Step
from kvpass.passes import pipeline
from kvpass.passes.captured_ops import CausalAttention
from kvpass.passes.graph import Depends, evaluate, is_constant, val

TOKENS, WIDTH = 7, 8
_generator = torch.Generator().manual_seed(0)
TABLE, A, B, C = (torch.randn(rows, WIDTH, generator=_generator) for rows in (20, WIDTH, WIDTH, WIDTH))
GAIN, SHIFT = torch.randn(2, WIDTH, generator=_generator).unbind()
WEIGHTS = {"table": TABLE, "a": A, "b": B, "c": C, "gain": GAIN, "shift": SHIFT}
IDS, POSITIONS = torch.arange(3, 3 + TOKENS)[None], torch.arange(TOKENS)[None]
ORDER = [kind.__name__ for kind in pipeline.DECODER_PASSES]


class Case:
    """Records function(embeddings, positions, attention), and runs the pipeline up to one pass."""

    def __init__(self, function, name, weights=WEIGHTS):
        recorder = Recorder(weights)
        recorder.add_input("token_ids", IDS, Depends.TOKENS)
        recorder.add_input("positions", POSITIONS, Depends.POSITION)

        def attention(q, k, v):
            settings = {
                "scale": 0.5,
                "window": 0,
                "softcap": 0.0,
                "kv_dtype": torch.float32,
                "cache_index": 0,
            }
            return recorder.call_opaque(CausalAttention(q=q, k=k, v=v, kv_heads=2, **settings))

        # With real products, so that the run gives the expected values too.
        with recorder.recording(), mock.patch.dict(fake_matmuls.MATMULS, clear=True):
            self.expected = function(F.embedding(IDS, weights["table"]), POSITIONS, attention)
        self.module = GraphModule(nn.Module(), recorder.finish(self.expected).graph())
        index = ORDER.index(name)
        pipeline.run_passes(self.module, pipeline.DECODER_PASSES[:index])
        self.before = self.ops()
        pipeline.DECODER_PASSES[index]()(self.module)
        self.after = self.ops()

    def ops(self):
        nodes = [n for n in self.module.graph.nodes if n.op == "call_function" and not is_constant(n)]
        return " ".join(name_of(n.target).removeprefix("aten.").split(".")[0] for n in nodes[1:])

    def run(self, wanted=range(TOKENS), table=None):
        known = {}
        for node in self.module.graph.find_nodes(op="placeholder"):
            role = node.meta["role"]
            if role in ("token_ids", "positions"):
                known[node] = (IDS if role == "token_ids" else POSITIONS).view(val(node).shape)
            elif role.startswith(("keys", "values")):
                known[node] = torch.zeros(1, *val(node).shape[1:])
            elif role in ("step", "position_table"):
                step = Step(IDS[0].tolist(), POSITIONS[0].tolist(), [TOKENS], [[0]], list(wanted))
                known[node] = step if role == "step" else table
        for node in self.module.graph.nodes:
            if node.op == "call_function":
                evaluate(node, known)
        return torch.fx.node.map_arg(self.module.graph.output_node().args[0], known.get)

    def check(self, before, after):
        assert before is None or self.before == before
        assert self.after == after
        torch.testing.assert_close(
            self.run().reshape(self.expected.shape), self.expected, rtol=1e-4, atol=1e-4
        )


def test_every_pass_is_an_optimum_transformation():
    assert all(
        issubclass(kind, Transformation) for kind in (*pipeline.DECODER_PASSES, *pipeline.GRAPH_PASSES)
    )


def test_noops_are_removed():
    case = Case(lambda x, *_: x.detach().view(7, 8).view(1, 7, 8).expand(1, 7, 8).exp(), "RemoveNoops")
    case.check("detach view view expand exp", "exp")


def test_duplicates_are_shared_but_one_is_not_true():
    case = Case(lambda x, *_: x.exp() * x.exp() + (x + 1) * (x + True), "ShareDuplicates")
    case.check("exp exp mul add add mul add", "exp mul add add mul add")


def test_linears_are_recognized_with_either_layout_of_the_weight():
    Case(lambda x, *_: F.linear(x, A, SHIFT), "RecognizeLinears").check("reshape addmm reshape", "linear")
    Case(lambda x, *_: x @ A, "RecognizeLinears").check("reshape mm reshape", "linear")


def test_a_routers_ops_are_recognized_and_its_places_stay_floats():
    def router(x, *_):
        scores = x[0].softmax(-1)
        top, places = (scores + SHIFT).topk(3)
        return scores.gather(1, places) / top.sum(-1, keepdim=True) * SHIFT[places] + places.float()

    Case(router, "RecognizeRouting").check(
        None, "select softmax add top_places take take sum_runs div take mul add"
    )


@pytest.mark.parametrize(
    ("halves", "after"),
    [
        (lambda y: y.chunk(2, -1), "select expert_linear reshape"),
        (lambda y: y.chunk(2, -1)[::-1], "select expert_linear reshape slice slice activate mul"),
    ],
)
def test_an_experts_gate_is_fused_only_if_it_is_the_first_half(halves, after):
    def experts(x, *_):
        given = {"weights": [A.view(2, 4, 8)], "chosen": torch.ones(TOKENS, 2), "experts": 2}
        y = _get_current_dispatch_mode().call_opaque(ExpertLinear(x=x[0], **given))
        gate, up = halves(y.unflatten(1, (2, 4)))
        return F.silu(gate) * up

    Case(experts, "FuseExpertGates").check(None, after)


def test_a_product_of_two_activations_is_no_linear():
    Case(lambda x, *_: x[0] @ x[0].T, "RecognizeLinears").check(None, "select select permute mm")


def test_a_16_bit_models_casts_are_dropped():
    weights = {name: tensor.bfloat16() for name, tensor in WEIGHTS.items()}
    case = Case(lambda x, *_: x.float().sin().to(x.dtype) * weights["gain"], "WidenActivations", weights)
    assert (case.before, case.after) == ("_to_copy sin _to_copy mul", "sin mul")
    assert torch.equal(case.run(), weights["table"][IDS].float().sin() * weights["gain"].float())


def test_rounding_that_an_fp32_model_does_on_purpose_is_not_dropped():
    with pytest.raises(Unsupported, match=r"rounds to torch.bfloat16"):
        Case(lambda x, *_: x.bfloat16().float(), "WidenActivations")


@pytest.mark.parametrize(
    "scale", [lambda last: torch.where(last + 1 > 100, 3.0, 2.0), lambda last: 3.0 if last + 1 > 100 else 2.0]
)
def test_a_switch_on_the_length_is_frozen_and_its_limit_found(scale):
    case = Case(lambda x, positions, _: x * scale(positions.max()), "FreezeLength")
    assert "max" in case.before
    assert case.module.graph.output_node().meta["stable_length"] == 100
    torch.testing.assert_close(case.run(), case.expected)
    assert "max" not in case.after


def test_a_value_that_changes_with_every_length_is_refused():
    with pytest.raises(Unsupported, match="length of the text"):
        Case(lambda x, positions, _: x * positions.max(), "FreezeLength")


def _centred_norm(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x - mean).pow(2).mean(-1, keepdim=True) + 1e-5) * GAIN + SHIFT


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: GAIN * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
        lambda x: x * ((x * x).mean(2, keepdim=True) + 1e-6).pow(-0.5) * (1 + GAIN),
        lambda x: F.rms_norm(x, [WIDTH], GAIN, 1e-6),
        lambda x: F.layer_norm(x, [WIDTH], GAIN, SHIFT),
        _centred_norm,
    ],
)
def test_each_spelling_of_a_norm_becomes_one_op(norm):
    Case(lambda x, *_: norm(x), "FuseNorms").check(None, "norm")


def test_a_mean_over_tokens_is_no_norm():
    case = Case(lambda x, *_: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6), "FuseNorms")
    case.check(None, "pow mean add rsqrt mul")


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), "gelu_tanh"),
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
        (lambda x: x * x.sigmoid(), "silu"),
        (lambda x: x * (1.702 * x).sigmoid(), "quick_gelu"),
        (lambda x: x.relu().square(), "relu_squared"),
    ],
)
def test_an_activation_is_known_by_its_values(function, name):
    case = Case(lambda x, *_: function(x), "RecognizeActivations")
    case.check(None, "activate")
    assert case.module.graph.output_node().args[0].kwargs["activation"] == name


def test_a_clipped_activation_is_not_taken_for_the_plain_one():
    Case(lambda x, *_: F.gelu(x).clamp(-1000, 1000), "RecognizeActivations").check(
        "gelu clamp", "activate clamp"
    )


def _stacked_mlp(x, *_):
    gate, up = F.linear(x, A, SHIFT).chunk(2, -1)
    return up * F.silu(gate)


def test_a_linear_that_is_only_sliced_is_split():
    Case(_stacked_mlp, "SplitLinears").check("linear slice slice activate mul", "linear linear activate mul")


@pytest.mark.parametrize("mlp", [lambda x, *_: F.silu(F.linear(x, A)) * F.linear(x, B), _stacked_mlp])
def test_a_gated_mlp_is_fused(mlp):
    Case(mlp, "FuseGatedMLP").check(None, "gated_linear")


def test_an_activation_and_a_residual_are_fused_into_their_linears():
    case = Case(lambda x, *_: x + F.linear(F.linear(x, A).relu(), B), "FuseEpilogues")
    case.check("linear activate linear add", "linear linear")


def test_linears_of_one_input_are_merged_unless_only_some_have_a_bias():
    case = Case(lambda x, *_: F.linear(x, A, SHIFT) * F.linear(x, B, GAIN) * F.linear(x, C), "MergeLinears")
    case.check("linear linear mul linear mul", "linear slice slice mul linear mul")


def test_flattening_leaves_no_trace_of_moves_that_cancel():
    case = Case(
        lambda x, *_: (x.view(1, 7, 2, 4).transpose(1, 2) * 2).transpose(1, 2).reshape(1, 7, 8),
        "FlattenTokens",
    )
    case.check("reshape permute mul permute reshape", "arithmetic")


def test_flattening_turns_other_moves_into_columns():
    case = Case(lambda x, *_: torch.cat([x[..., 4:], x[..., :4]], -1) + x[..., 2:3], "FlattenTokens")
    case.check("slice slice cat slice add", "gather gather arithmetic")


@pytest.mark.parametrize(
    "op", [lambda x: x.log_softmax(-1), lambda x: x.sort(-1).values, lambda x: (x * 9).char().float()]
)
def test_a_token_wise_op_without_a_kernel_stays_a_torch_op(op):
    case = Case(lambda x, *_: op(x), "FlattenTokens")
    case.check(None, case.after)
    assert "movedim" in case.after


@pytest.mark.parametrize(
    ("op", "name"),
    [
        (lambda x: x.cumsum(1), "cumsum"),
        (lambda x: x.softmax(1), "softmax"),
        (lambda x: x.roll(1, 1), "roll"),
        (lambda x: x - x.mean(1, keepdim=True), "slice"),
        (lambda x: F.conv1d(x.mT, A[..., None].repeat(1, 1, 3), padding=1).mT, "convolution"),
        (lambda x: x[..., :7] + x[..., :7].mT, "add"),
        (lambda x: F.linear(x.mT, A[:7, :7]).mT, "linear|reshape|bmm"),
    ],
)
def test_an_op_that_mixes_tokens_is_refused_by_name(op, name):
    with pytest.raises(Unsupported, match="mixes tokens") as caught:
        Case(lambda x, *_: op(x), "FlattenTokens")
    assert re.search(name, caught.value.detail) and "aten" not in str(caught.value)


def test_counting_tokens_by_their_row_or_branching_on_them_is_refused():
    with pytest.raises(Unsupported, match="not by position_ids"):
        Case(lambda x, *_: x + torch.arange(7.0)[:, None], "FlattenTokens")
    with pytest.raises(Unsupported, match=r"mixes tokens|branches"):
        Case(lambda x, *_: x if x.sum() > 0 else -x, "FlattenTokens")


def test_attention_becomes_a_store_and_a_paged_read():
    case = Case(lambda x, _, attention: attention(x, x, x), "InjectPagedAttention")
    case.check("causal_attention", "store_kv attend")
    keys = next(n for n in case.module.graph.nodes if n.meta.get("role") == "keys.0")
    assert val(keys).shape[1:] == (2, 4, BLOCK_SIZE)


def _by_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat([sin, sin], -1)


def _by_neighbours(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def _in_part(x, cos, sin):
    return torch.cat([_by_halves(x[..., :2], cos[..., :1], sin[..., :1]), x[..., 2:]], -1)


def _rotated_attention(rotate):
    def function(x, positions, attention):
        angles = positions[..., None, None] * GAIN[:2]
        q, k = (
            rotate(F.linear(x, w).unflatten(-1, (2, 4)), angles.cos(), angles.sin()).flatten(2)
            for w in (A, B)
        )
        return attention(q, k, x)

    return function


def _token_ops(case):
    nodes = [
        n for n in case.module.graph.nodes if n.op == "call_function" and n.meta["depends"] == Depends.TOKENS
    ]
    return " ".join(name_of(node.target) for node in nodes if name_of(node.target) != "narrow")


@pytest.mark.parametrize("rotate", [_by_halves, _by_neighbours, _in_part])
def test_each_spelling_of_a_rotary_embedding_is_fused_into_attention(rotate):
    case = Case(_rotated_attention(rotate), "FuseRotary")
    case.check(None, case.after)
    assert _token_ops(case) == "embedding linear store_kv attend"


def test_a_rotation_that_differs_by_head_is_left_as_it_is():
    by_head = torch.tensor([[1.0], [2.0]])
    case = Case(
        _rotated_attention(lambda x, cos, sin: _by_halves(x, cos * by_head, sin * by_head)), "FuseRotary"
    )
    case.check(case.after, case.before)


def test_only_wanted_rows_go_on_after_the_last_attention():
    case = Case(lambda x, _, attention: x + F.linear(attention(x, x, x), A), "SelectWantedRows")
    case.check("store_kv attend linear", "store_kv attend select_rows select_rows linear")
    torch.testing.assert_close(case.run(wanted=[6, 2]), case.expected[0, [6, 2]])


def test_what_depends_on_position_alone_is_looked_up_in_a_table():
    case = Case(
        lambda x, positions, attention: attention(x + (positions[..., None] * GAIN).sin(), x, x),
        "FoldPositions",
    )
    _, table = case.run(table=torch.zeros(TOKENS, WIDTH))
    torch.testing.assert_close(table, (POSITIONS.T * GAIN).sin())
    torch.testing.assert_close(case.run(table=table)[0], case.expected[0])
    assert _token_ops(case) == "embedding embedding arithmetic store_kv attend select_rows"
