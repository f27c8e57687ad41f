"""`kv="int8"` and `"int4"` on tiny models."""

import copy

import pytest
import torch

import kvpass
from kvpass.runtime.scoring import score

import tiny


def logits_along(model, ids):
    """After each of the last 100 tokens."""
    scored = score(model.generate.current_engine(), ids)[-101:-1]
    # Decoding reads sealed blocks with other kernels. Only torch's bits depend on the size of a step.
    forced = {"prefix_allowed_tokens_fn": lambda _, so_far: [ids[len(so_far)]]}
    decoded = tiny.answer(model, ids[:-3], new=3, **forced)[1]
    assert kvpass.report(model).backend == "torch" or torch.equal(decoded, scored[-3:])
    return torch.cat([scored[:-3], decoded])


def divergence(model, baseline, ids):
    with torch.no_grad():
        true = baseline(torch.tensor([ids])).logits[0, -101:-1].log_softmax(-1)
    return (true.exp() * (true - logits_along(model, ids).log_softmax(-1))).sum(-1).mean()


@pytest.mark.parametrize("kv", ["int8", "int4"])
def test_the_first_two_blocks_are_exact(kv):
    tiny.assert_parity(
        *tiny.pair(options={"kv": kv, "strict": True}), tiny.prompts(120, 60), max_new_tokens=9
    )


@pytest.mark.parametrize("backend", tiny.BACKENDS)
@pytest.mark.parametrize("head_dim", [24, 64, 80, 96])
@pytest.mark.slow
def test_more_bits_stay_closer_to_the_baseline_at_any_head_size(backend, head_dim):
    baseline = tiny.model(head_dim=head_dim, initializer_range=0.1)
    int8, int4, int3, int2 = (
        divergence(kvpass.optimize(copy.deepcopy(baseline), kv=kv, backend=backend), baseline, tiny.text(400))
        for kv in ("int8", "int4", "int3", "int2")
    )
    assert 0 < 50 * int8 < int4 < 0.01
    assert 2 * int4 < int3 < 8 * int4 and 1.5 * int3 < int2 < 8 * int3


@pytest.mark.parametrize("kv", ["int8", "int4"])
@pytest.mark.parametrize("outlier", ["weight", "bias"])
def test_key_channels_of_a_hundred_times_the_rest_do_no_harm(kv, outlier):
    def harm(factor):
        baseline = tiny.model("qwen2", head_dim=64, initializer_range=0.1)
        # Pairs that rotate together. Queries shrink as keys grow, so that the model computes the same.
        channels = torch.tensor([5, 37, 31, 63])
        for layer in baseline.model.layers:
            q, k = layer.self_attn.q_proj, layer.self_attn.k_proj
            if outlier == "bias":
                k.bias.data.view(-1, 64)[:, channels[2:]] += factor - 1
                continue
            for projection, scale in ((k, factor), (q, 1 / factor)):
                projection.weight.data.view(-1, 64, 64)[:, channels] *= scale
                projection.bias.data.view(-1, 64)[:, channels] *= scale
        return divergence(kvpass.optimize(copy.deepcopy(baseline), kv=kv), baseline, tiny.text(500))

    assert harm(100) < 1.5 * harm(1)


@pytest.mark.parametrize("backend", tiny.NATIVE_BACKENDS)
@pytest.mark.parametrize("kv", ["int8", "int4"])
@pytest.mark.parametrize("kind", [pytest.param("llama", marks=pytest.mark.slow), "gemma2"])
def test_logits_are_the_same_bits_in_any_batch_chunking_and_thread_count(kind, kv, backend):
    model = tiny.model(
        kind, torch.bfloat16, head_dim=24, **{"sliding_window": 100} if kind == "gemma2" else {}
    )
    kvpass.optimize(model, kv=kv, backend=backend, reuse="off", strict=True)
    prompt = tiny.text(570)
    whole, expected = tiny.answer(model, prompt, new=10)
    batch = tiny.batch([tiny.text(127, seed=1), prompt, [5]])
    for threads, chunk in [(1, 1), (2, None), (3, 7), (5, 100)]:
        torch.set_num_threads(threads)
        assert torch.equal(
            tiny.logits(model, batch, max_new_tokens=10, prefill_chunk_size=chunk)[1], expected
        )
    assert torch.equal(tiny.answer(model, whole[:-1], new=1)[1][0], expected[-1])


@pytest.mark.parametrize(("kv", "ratio"), [("int8", 1.85), ("int4", 3.5), ("int3", 4.5), ("int2", 6)])
def test_the_report_counts_a_token_in_a_sealed_block(kv, ratio):
    exact, sealed = (
        kvpass.report(tiny.pair("llama", torch.bfloat16, {"kv": name}, head_dim=64, num_hidden_layers=8)[0])
        for name in (None, kv)
    )
    assert ratio <= exact.kv_bytes_per_token / sealed.kv_bytes_per_token < 16 / int(kv[-1])
