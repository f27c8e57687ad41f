import copy
import gc
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import DynamicCache, StaticCache

import kvpass
from kvpass.compiler import torch_compile as compile_backend
from kvpass.kernels.cpu.program import CpuProgram
from kvpass.kernels.ops.attention import masked_attention
from kvpass.kernels.single_ops import SingleOps
from kvpass.upstream.transformers_private import CACHE_ARGUMENT
from kvpass.weights import graph_copies

import tiny


@pytest.fixture(autouse=True)
def native_ops(monkeypatch):
    """Counts the ops that the executor runs."""
    torch.compiler.reset()
    return counting_ops(monkeypatch, CpuProgram)


def counting_ops(monkeypatch, kind):
    counts, add, run = Counter(), kind.add, kind.run

    def noting_add(program, op, *rest):
        vars(program).setdefault("names", {})[program.length] = op.name
        add(program, op, *rest)

    def counting_run(program, first, last, step):
        counts.update(program.names[index] for index in range(first, last))
        return run(program, first, last, step)

    monkeypatch.setattr(kind, "add", noting_add)
    monkeypatch.setattr(kind, "run", counting_run)
    return counts


@pytest.mark.parametrize("backend", tiny.BACKENDS)
@torch.no_grad()
def test_a_llamas_attention_and_linears_are_swapped_with_parity(native_ops, backend):
    model, ids = tiny.model(), tiny.prompts(20, 20)["input_ids"]
    compiled = torch.compile(model, backend="kvpass", options={"backend": backend, "strict": True})
    torch.testing.assert_close(compiled(ids).logits, model(ids).logits, rtol=0, atol=1e-3)
    expected = {"linear": 7, "gated_linear": 2, "norm": 5, "store_kv": 2, "attend": 2}
    assert native_ops == ({} if backend == "torch" else expected)


@pytest.fixture
def graphs(monkeypatch):
    """A list that grows with each graph that the backend is handed."""
    seen, rewrite = [], compile_backend._rewrite
    monkeypatch.setattr(compile_backend, "_rewrite", lambda *a: seen.append(a[-2]) or rewrite(*a))
    return seen


CACHES = {
    "dynamic": lambda model: DynamicCache(config=model.config),
    "static": lambda model: StaticCache(config=model.config, max_cache_len=220),
    "kvpass": lambda model: kvpass.KVCache(),
    "int4": lambda model: kvpass.KVCache(layers=1, kv="int4"),
}


@pytest.mark.parametrize(
    ("route", "cache", "kind"),
    [
        pytest.param("compile", "dynamic", "llama", marks=pytest.mark.slow),
        ("compile", "static", "llama"),
        ("compile", "int4", "llama"),
        ("forward", "dynamic", "gpt2"),
        pytest.param("forward", "kvpass", "llama", marks=pytest.mark.slow),
    ],
)
def test_generate_gives_the_baselines_tokens_and_stops_compiling(native_ops, graphs, route, cache, kind):
    baseline, inputs = tiny.model(kind, num_hidden_layers=1), tiny.prompts(9, 4)
    model = copy.deepcopy(baseline)
    if route == "compile":
        model.compile(backend="kvpass", fullgraph=True)
    else:
        model.forward = torch.compile(model.forward, backend="kvpass", fullgraph=True)

    def reply(made, tokens):
        return made.generate(**inputs, max_new_tokens=tokens, **{CACHE_ARGUMENT: CACHES[cache](made)})

    assert torch.equal(reply(model, 4), reply(baseline, 4))
    settled = len(graphs)
    assert torch.equal(reply(model, 200), reply(baseline, 200))
    assert len(graphs) == settled <= 3
    assert native_ops["attend"] + native_ops["dense_attend"] == 204 and native_ops["linear"] >= 4 * 204
    # Neither the heads that share a key nor a static cache are copied.
    assert "expand" not in graphs[-1].code and "index_copy" not in graphs[-1].code


def calls_in(graph):
    return sum(getattr(node.target, "__name__", "") == "run_chain" for node in graph.graph.nodes)


@pytest.mark.parametrize(
    ("kind", "cache", "lengths", "settings"),
    [
        ("qwen3", "dynamic", [5], {}),
        ("gpt_neox", "static", [5, 3], {}),
        pytest.param("mistral", "dynamic", [7, 2], {"sliding_window": 4}, marks=pytest.mark.slow),
        pytest.param("phi3", "static", [5], {}, marks=pytest.mark.slow),
        pytest.param("granite", "dynamic", [5, 5], {"residual_multiplier": 0.3}, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_a_step_of_one_token_is_one_call_with_its_rotary_and_its_cache(
    graphs, kind, cache, lengths, settings
):
    model, inputs = tiny.model(kind, **settings), tiny.prompts(*lengths)
    mask, results = torch.cat([inputs["attention_mask"], torch.ones(len(lengths), 1).long()], 1), []
    for forward in (torch.compile(model.forward, backend="kvpass", fullgraph=True), model.forward):
        past = {CACHE_ARGUMENT: (kv := CACHES[cache](model))}
        model(**inputs, **past)
        logits = forward(input_ids=inputs["input_ids"][:, -1:], attention_mask=mask, **past).logits
        results.append([logits, *(x for layer in kv.layers for x in (layer.keys, layer.values))])
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)
    assert calls_in(graphs[0]) == 1 and "masked_attention" not in graphs[0].code


def moved_about(x, scale, other):
    y = WIDE(x).view(-1, 1, 2, 4)
    turned = torch.cat([-y[..., 1::2], y[..., ::2], other[:, None, :, None]], -1).transpose(2, 3)
    mixed = turned * scale / 3 - y[:, :, 1, :1, None] + other[:, None, None].expand(-1, 1, 5, 2)
    return NARROW(F.gelu(mixed).flatten(1)[:, 2:]), turned, mixed[:, 0, 1:], y.sum(), y + y[:1]


@pytest.mark.parametrize(("rows", "dynamic"), [(1, False), (2, False), (5, True)])
def test_small_ops_between_linears_give_torchs_values_and_strides(native_ops, graphs, rows, dynamic):
    inputs = torch.randn(rows, 8), torch.randn(2), torch.randn(rows, 2)
    for tensor in inputs[::2] if dynamic else ():
        torch._dynamo.mark_dynamic(tensor, 0)
    ours = torch.compile(moved_about, backend="kvpass")(*inputs)
    torch.testing.assert_close(ours, moved_about(*inputs), check_stride=rows > 1)
    assert calls_in(graphs[0]) == 1 and native_ops["pointwise"] >= 5


@torch.no_grad()
def test_a_copy_from_before_a_write_keeps_its_values_in_a_later_chain():
    def step(x, cache):
        old = cache.clone()
        cache.index_copy_(1, torch.tensor([0]), x[:, :1])
        return WIDE(cache) * old

    x, cache = torch.randn(2, 1, 8)
    torch.testing.assert_close(torch.compile(step, backend="kvpass")(x, cache.clone()), step(x, cache))


@torch.no_grad()
def test_a_write_past_a_static_cache_raises_and_the_next_call_works(native_ops):
    def step(x, cache, place):
        new = WIDE(x).view(1, 2, 1, 4)
        return F.scaled_dot_product_attention(new, cache.index_copy_(2, place, new), cache)

    x, cache, compiled = torch.randn(1, 8), torch.randn(1, 2, 3, 4), torch.compile(step, backend="kvpass")
    twin = cache.clone()
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        compiled(x, cache, torch.tensor([3]))
    torch.testing.assert_close(
        *([f(x, kv, torch.tensor([1])), kv] for f, kv in ((compiled, cache), (step, twin)))
    )
    assert native_ops["write_row"] == 1


class PlainDecoder(nn.Module):
    """As people write one by hand. It is given either a cache to fill or one to extend."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.qkv = nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 96)
        self.last_norm, self.head = nn.RMSNorm(32), nn.Linear(32, 50)
        self.gate, self.up, self.down = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, ids, cache, start=None):
        x = self.embed(ids)
        q, k, v = (t.view(*ids.shape, 4, 8).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1))
        if start is None:
            cache = torch.cat([cache, torch.stack([k, v])], dim=3)
            k, v = cache
        else:
            end = start + ids.shape[1]
            cache[:, :, :, start:end] = torch.stack([k, v])
            k, v = cache[:, :, :, :end]
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=ids.shape[1] > 1).transpose(1, 2).flatten(2)
        x = x + self.down(F.silu(self.gate(x)) * self.up(x))
        return self.head(self.last_norm(x[:, -1])), cache


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_a_decoder_that_is_not_from_transformers_gives_its_own_logits(native_ops, graphs, static):
    def logits(decoder):
        ids, cache, start, rows = (
            torch.tensor([[3, 1, 4, 1, 5]]),
            torch.zeros(2, 1, 4, 100 * static, 8),
            0,
            [],
        )
        for _ in range(80):
            row, cache = decoder(ids, cache, start if static else None)
            start, ids = start + ids.shape[1], row.argmax(-1, keepdim=True)
            rows.append(row)
        return torch.stack(rows)

    model = PlainDecoder()
    torch.testing.assert_close(logits(torch.compile(model, backend="kvpass", fullgraph=True)), logits(model))
    assert len(graphs) <= 3 and not any("slice_scatter" in graph.code for graph in graphs)
    native_ops["attend"] += native_ops["dense_attend"]
    assert [native_ops[op] / 80 for op in ("attend", "norm", "gated_linear", "linear")] == [1, 2, 1, 3]


@torch.no_grad()
def test_a_write_to_an_input_waits_for_those_that_read_what_was_there():
    def shift(cache, new):
        old = cache[:2]
        updated = cache.slice_scatter(new, end=2)
        result = old * 2
        cache.copy_(updated)
        return result

    cache = torch.arange(4.0)
    assert torch.compile(shift, backend="kvpass")(cache, torch.ones(2)).tolist() == [0, 2]
    assert cache.tolist() == [1, 1, 2, 3]


@pytest.mark.parametrize(
    ("q", "kv", "mask", "swapped"),
    [
        ((2, 5, 8), (2, 7, 8), (2, 5, 7), True),
        ((2, 3, 5, 8), (2, 3, 7, 8), (1, 1, 1, 7), True),
        ((2, 3, 5, 8), (2, 1, 7, 8), (5, 7), True),
        ((2, 3, 5, 8), (2, 3, 7, 8), (3, 5, 7), False),
        ((2, 3, 5, 8), (1, 3, 7, 8), (5, 7), False),
        ((2, 1, 5, 8), (2, 3, 7, 8), (5, 7), False),
    ],
)
def test_attention_is_swapped_unless_its_mask_differs_by_head_or_it_broadcasts(
    native_ops, q, kv, mask, swapped
):
    def attention(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=0.3).view(-1)

    inputs = [torch.randn(shape) for shape in (q, kv, kv, mask)]
    torch.testing.assert_close(torch.compile(attention, backend="kvpass")(*inputs), attention(*inputs))
    assert native_ops["attend"] == swapped


WIDE, NARROW = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 3).requires_grad_(False)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def attend_in_bf16(x):
    with torch.autocast("cpu"):
        mask = torch.full((5, 5), torch.finfo(torch.float32).min).triu()
        return F.scaled_dot_product_attention(x, x, x, mask)[:, :, 0].float().contiguous()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (attend(x), attend(x.transpose(1, 2))[:, 1:]),
        lambda x: (NARROW(x), WIDE(x), WIDE(x[0, 0]) + x[0, 1].T.contiguous().T),
        lambda x: attend(x).as_strided((4, 4), (8, 1)),
        lambda x: (NARROW(x), torch.view_as_complex(WIDE(x).view(-1, 4, 2)).abs()),
        lambda x: torch.func.grad(lambda y: attend(y).sum())(x),
        lambda x: (y := x.sum()) * torch.rsqrt((y * y).mean(-1, keepdim=True) + 1e-5),
        attend_in_bf16,
    ],
    ids=["attention", "linears", "as_strided", "complex", "gradient", "scalar", "autocast"],
)
def test_results_have_the_values_and_the_strides_that_torch_gives(function):
    x = torch.randn(2, 4, 5, 8)
    torch.testing.assert_close(torch.compile(function, backend="kvpass")(x), function(x), check_stride=True)


@torch.no_grad()
def test_packed_copies_follow_the_weights_of_each_call(graphs):
    x, first, second = torch.randn(3, 256), nn.Linear(256, 64), nn.Linear(256, 64)

    def check(layer):
        ours = torch.compile(layer, backend="kvpass", options={"weights": "int8"})(x)
        assert 1e-4 < (ours - layer(x)).norm() / layer(x).norm() < 0.02

    check(first)
    check(second)
    first.weight.mul_(2)
    check(first)
    second.weight.data.neg_()
    check(second)
    assert len(graphs) == 1
    kept = len(graph_copies._copies)
    second.weight = nn.Parameter(torch.zeros(1))
    torch.compiler.reset()
    graphs.clear()
    gc.collect()
    assert len(graph_copies._copies) < kept


@pytest.mark.parametrize("weights", [None, "int8"])
@torch.no_grad()
def test_a_copy_follows_one_value_that_is_set_behind_torchs_back(watching, weights):
    x, layer = torch.ones(3, 512), nn.Linear(512, 256, bias=False)
    layer.weight.data = layer.weight.data.T.contiguous().T  # so that it is copied even unpacked
    compiled = torch.compile(layer, backend="kvpass", options={"weights": weights})
    before = compiled(x)
    layer.weight.detach().numpy()[101, 203] += 5
    assert (compiled(x) - before)[0, 101] == pytest.approx(5, abs=0.5)


def test_options_that_need_optimize_are_named():
    with pytest.warns(kvpass.FallbackWarning, match="kv, speculate cannot apply without kvpass.optimize"):
        torch.compile(F.relu, backend="kvpass", options={"kv": "int8", "speculate": "self"})(torch.ones(2))


@pytest.mark.triton
@pytest.mark.parametrize("cache", ["static", pytest.param("int4", marks=pytest.mark.slow)])
def test_the_triton_kernels_serve_a_compiled_forward(monkeypatch, cache):
    from kvpass.kernels.triton.program import TritonProgram

    ops = counting_ops(monkeypatch, TritonProgram)
    baseline = tiny.model(num_hidden_layers=1, device=tiny.TRITON_DEVICE)
    model, inputs = copy.deepcopy(baseline), tiny.prompts(9, 4)
    model.compile(backend="kvpass", options={"backend": "triton"})
    ours, theirs = (
        tiny.logits(
            made, inputs, max_new_tokens=2, disable_compile=True, **{CACHE_ARGUMENT: CACHES[cache](made)}
        )
        for made in (model, baseline)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    assert ops == {"linear": 8, "gated_linear": 2, "norm": 6, "store_kv": 2, "attend": 2}


@torch.no_grad()
def test_a_bf16_model_keeps_its_dtypes_and_accuracy(native_ops, graphs):
    model, ids = tiny.model(dtype=torch.bfloat16), tiny.prompts(60, 60)["input_ids"]
    ours, exact = torch.compile(model, backend="kvpass")(ids).logits, copy.deepcopy(model).float()(ids).logits
    assert ours.dtype == torch.bfloat16 and native_ops["attend"] == 2
    # All between two attentions is one call.
    assert calls_in(graphs[0]) == 3
    assert (ours - exact).abs().mean() <= (model(ids).logits - exact).abs().mean()


@torch.no_grad()
def test_two_models_that_share_a_graph_each_use_their_own_weights():
    ids = tiny.prompts(5)["input_ids"]
    for model in (tiny.model(seed=1), tiny.model(seed=2)):
        torch.testing.assert_close(
            torch.compile(model, backend="kvpass")(ids).logits, model(ids).logits, rtol=0, atol=1e-3
        )


def test_a_graph_that_needs_gradients_runs_unchanged(native_ops):
    layer, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    with pytest.warns(kvpass.FallbackWarning, match="gradients"):
        torch.compile(layer, backend="kvpass")(x).sum().backward()
    assert torch.equal(layer.weight.grad, torch.full((4, 4), 2.0)) and not native_ops


def test_a_wrong_option_is_named():
    with pytest.raises(Exception, match="no option named 'fast'"):
        torch.compile(F.relu, backend="kvpass", options={"fast": True})(torch.ones(2))


def test_the_backend_is_found_without_an_import():
    script = (
        "import torch; assert torch.compile(lambda x: x + 1, backend='kvpass')(torch.ones(1)).item() == 2"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@pytest.mark.parametrize("backend", tiny.NATIVE_BACKENDS)
@pytest.mark.parametrize(("tokens", "length"), [(1, 70), (5, 5), (9, 4), (20, 300)])
@pytest.mark.parametrize("masking", ["none", "causal", "bool", "float"])
def test_masked_attention_matches_its_reference(backend, tokens, length, masking):
    q, k, v = torch.randn(2, 4, tokens, 10), torch.randn(2, 2, length, 10), torch.randn(2, 2, length, 10)
    mask = {"bool": torch.rand(2, 1, tokens, length) < 0.6, "float": torch.randn(tokens, length)}.get(masking)
    arguments = q, k, v, mask, masking == "causal", None
    torch.testing.assert_close(SingleOps(backend).masked_attention(*arguments), masked_attention(*arguments))
