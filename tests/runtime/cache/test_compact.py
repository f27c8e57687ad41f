import contextlib
import logging
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvpass
from kvpass.quality.metrics import divergence
from kvpass.runtime.cache.compact import basis_file, codec, entropy, fitting, sampling
from kvpass.runtime.cache.compact.basis import Basis
from kvpass.system import home
from kvpass.weights.pages import new_pages

import tiny

COMPACT = {"cache_codec": "compact", "strict": True}


@pytest.fixture(autouse=True)
def quick_fine_fits(monkeypatch, tmp_path):
    """A tiny model's channels hardly repeat each other, so only a fine step shows a fault."""
    monkeypatch.setattr(sampling, "TEXTS", 6)
    monkeypatch.setattr(sampling, "LENGTH", 128)
    monkeypatch.setattr(fitting.Fit.basis, "__defaults__", (1.5,))
    monkeypatch.setattr(fitting, "LARGEST_GROUP", 50)
    monkeypatch.setattr(basis_file, "_path", lambda name: tmp_path / "bases" / f"{name.hex()}.safetensors")


def through_the_disk(model, prompt):
    """The logits of a cold run, and those after a restore."""
    cold = tiny.answer(model, prompt, new=1)[1]
    kvpass.cache(model).flush()
    kvpass.cache(model).clear(disk=False)
    return cold, tiny.answer(model, prompt, new=1)[1]


@pytest.mark.parametrize(
    ("kind", "dtype", "options", "overrides"),
    [
        ("llama", torch.float32, {}, {}),
        ("llama", torch.bfloat16, {"kv": "int8"}, tiny.ODD),
        ("gpt2", torch.float32, {}, {}),
        ("gpt_neox", torch.float32, {"backend": "torch"}, {}),
    ],
)
def test_a_restored_prefix_gives_nearly_the_cold_logits(tmp_path, kind, dtype, options, overrides):
    model = kvpass.optimize(tiny.model(kind, dtype, **overrides), **COMPACT, **options, cache_dir=tmp_path)
    cold, restored = through_the_disk(model, tiny.text(400))
    reuse = tiny.reuse_of(model)
    assert (reuse.tokens, reuse.disk_tokens, reuse.approximate_tokens) == (384, 384, 384)
    assert "384 tokens (384 from disk, 384 approximately)" in str(kvpass.report(model))
    assert 0 < (restored - cold).norm() < 0.08 * cold.norm()


@pytest.mark.skipif(not tiny.NATIVE_BACKENDS, reason="needs the kernels")
@pytest.mark.parametrize("kept", [0, 61, 128])
def test_the_product_with_the_basis_adds_little_to_the_error_of_rounding(kept):
    chance = torch.Generator().manual_seed(0)
    component = torch.linalg.qr(torch.randn(128, 128, generator=chance)).Q[:, :kept].bfloat16().contiguous()
    basis = Basis(torch.zeros(128), torch.ones(128), [component], torch.arange(kept))
    codes = (torch.randn(64, kept, generator=chance) * (50 if kept == 128 else 3)).round()
    basis.write_vectors(codes, vectors := torch.empty(64, 128))
    assert (basis.packed[0] is not None) == (kept == 61)
    assert (vectors - codes @ component.float().T).square().mean() < 0.01 / 12


def test_a_restore_that_finds_no_memory_says_so_and_loses_nothing(tmp_path, monkeypatch):
    model = kvpass.optimize(tiny.model(), **COMPACT, cache_dir=tmp_path)
    restored = through_the_disk(model, prompt := tiny.text(400))[1]
    kvpass.cache(model).clear(disk=False)
    with monkeypatch.context() as patch, pytest.raises(kvpass.KVPassError, match="ran out of memory"):
        patch.setattr(codec, "new_pages", lambda size: new_pages(1 << 60))
        tiny.answer(model, prompt, new=1)
    assert torch.equal(tiny.answer(model, prompt, new=1)[1], restored)


def test_a_text_past_the_rope_switch_is_restored_with_its_own_table(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 128}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 16.0, **factors}
    model = kvpass.optimize(tiny.model(rope_parameters=rope), **COMPACT, cache_dir=tmp_path)
    cold, restored = through_the_disk(model, tiny.text(300))
    assert tiny.reuse_of(model).approximate_tokens == 256
    assert (restored - cold).norm() < 0.08 * cold.norm()


def test_evicted_blocks_stay_in_memory_within_the_budget():
    budget = 12 * tiny.BLOCK_BYTES
    model, cold = tiny.warm_and_cold(options={"cache_codec": "compact", "cache_memory": budget})
    cache, texts = kvpass.cache(model), [tiny.text(200, seed) for seed in range(12)]
    for text in texts[:6]:
        tiny.answer(model, text)
    assert cache.stats().compact_blocks >= 9
    assert "compact" in str(cache.stats())
    logits, expected = (tiny.answer(made, texts[0], new=1)[1] for made in (model, cold))
    assert kvpass.report(model).last.approximate_tokens == 192 == cache.stats().approximate_tokens
    assert (logits - expected).norm() < 0.08 * expected.norm()
    for text in texts:
        tiny.answer(model, text)
        assert cache.stats().memory_bytes <= budget
    # A call that needs all the memory gets it.
    tiny.answer(model, tiny.text(12 * 64 - 4, seed=20))
    assert cache.stats().compact_blocks == 0


def test_a_block_that_was_never_evicted_keeps_its_bits():
    model, cold = tiny.warm_and_cold(options={"cache_codec": "compact"})
    tiny.answer(model, text := tiny.text(200))
    assert torch.equal(tiny.answer(model, text)[1], tiny.answer(cold, text)[1])
    assert (tiny.reuse_of(model).tokens, tiny.reuse_of(model).approximate_tokens) == (199, 0)
    assert kvpass.report(model).to_dict()["last"]["reuse"][0]["restored_tokens"] == 0


@pytest.mark.parametrize("kv", [None, "int8"])
def test_all_that_follows_a_restored_block_counts_as_approximate(tmp_path, kv):
    model = kvpass.optimize(tiny.model(), **COMPACT, kv=kv, cache_dir=tmp_path)
    text = tiny.text(300)
    through_the_disk(model, text[:150])
    for prompt, found in ((text, 150), (text, 299), ([*text[:30], 5, 6, 7], 30)):
        tiny.answer(model, prompt, new=1)
        reuse = tiny.reuse_of(model)
        assert (reuse.tokens, reuse.approximate_tokens, reuse.disk_tokens) == (found, found, 0)


def test_the_exact_start_of_a_partly_evicted_text_counts_as_exact():
    model = kvpass.optimize(tiny.model(), **COMPACT, cache_memory=8 * tiny.BLOCK_BYTES)
    text = tiny.text(260)
    kvpass.cache(model).warm(text[:128], pin=True)
    for prompt in (text, tiny.text(260, seed=1), text):
        tiny.answer(model, prompt, new=1)
    assert (tiny.reuse_of(model).tokens, tiny.reuse_of(model).approximate_tokens) == (256, 128)


@pytest.mark.parametrize("kv", [None, "int8"])
def test_chunks_are_borrowed_from_compact_files(tmp_path, kv):
    options = {"reuse": "chunks", "recompute": 0.2, "cache_dir": tmp_path, "kv": kv}
    model, cold = tiny.pair(options=COMPACT | options, num_hidden_layers=1)
    through_the_disk(model, document := tiny.text(700, seed=1))
    kvpass.cache(model).clear(disk=False)
    logits, expected = (tiny.answer(made, [5, *document[100:], 6], new=1)[1] for made in (model, cold))
    assert tiny.reuse_of(model).approximate_tokens == tiny.reuse_of(model).disk_tokens == 640 - 100
    assert (logits - expected).norm() < 0.08 * expected.norm()


def test_chunks_and_a_restored_prefix_are_counted_together(tmp_path):
    model = kvpass.optimize(tiny.model(), **COMPACT, reuse="chunks", recompute=0.2, cache_dir=tmp_path)
    start, document = tiny.text(130), tiny.text(200, seed=1)
    through_the_disk(model, start)
    tiny.answer(model, document)
    tiny.answer(model, [*start, *document, 5, 6, 7])
    reuse = tiny.reuse_of(model)
    assert reuse.tokens == reuse.approximate_tokens == 130 + 196
    assert "130 tokens (130 approximately)" in str(reuse)
    assert "then 196 approximately" in str(reuse)


def test_compact_files_reach_only_those_who_asked_for_them_with_the_same_salt(tmp_path):
    model = kvpass.optimize(tiny.model(), **COMPACT, cache_dir=tmp_path)
    through_the_disk(model, text := tiny.text(200))
    tiny.answer(model, text, cache_salt="other")
    assert tiny.reuse_of(model).tokens == 0
    tiny.answer(exact := kvpass.optimize(tiny.model(), cache_dir=tmp_path), text)
    assert tiny.reuse_of(exact).tokens == 0


def test_a_later_process_needs_no_fit_unless_the_basis_is_damaged(tmp_path, caplog):
    def restart():
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            model = kvpass.optimize(tiny.model(), **COMPACT, cache_dir=tmp_path)
        tiny.answer(model, tiny.text(200))
        kvpass.cache(model).flush()
        return "is fitting" in caplog.text, tiny.reuse_of(model).disk_tokens

    assert [restart(), restart()] == [(True, 0), (False, 192)]
    [path] = (tmp_path / "bases").iterdir()
    whole = path.read_bytes()
    for damaged in (
        whole[:-1] + bytes([whole[-1] ^ 1]),
        b"{",
        whole.replace(b'"version":"1"', b'"version":"2"'),
    ):
        path.unlink()
        path.write_bytes(damaged)
        assert restart() == (True, 192)


def test_a_damaged_compact_file_costs_a_recomputation(tmp_path):
    model = kvpass.optimize(tiny.model(), **COMPACT, cache_dir=tmp_path)
    cold, _ = through_the_disk(model, text := tiny.text(200))
    kvpass.cache(model).flush()
    for path in tmp_path.rglob("*.kv"):
        path.write_bytes(path.read_bytes()[:-40])
    kvpass.cache(model).clear(disk=False)
    assert torch.equal(tiny.answer(model, text, new=1)[1], cold)
    assert kvpass.cache(model).stats().disk_errors == 1


def test_fitting_leaves_the_random_state_and_the_cache_as_they_were():
    model = tiny.model()
    state = torch.get_rng_state()
    kvpass.optimize(model, **COMPACT)
    assert torch.equal(state, torch.get_rng_state())
    assert kvpass.cache(model).stats().memory_bytes == 0


def test_a_model_with_no_full_block_says_that_it_has_no_codec():
    with pytest.warns(kvpass.FallbackWarning, match="shorter than a block.*cache_codec='compact' was not"):
        kvpass.optimize(tiny.model("gpt2", max_position_embeddings=48), cache_codec="compact")


@pytest.mark.parametrize("options", [{"reuse": "off"}, {"parallel": "tensor"}, {"cache_codec": "zip"}])
def test_options_that_leave_the_codec_no_use_are_refused(options):
    with pytest.raises(kvpass.KVPassError, match="cache_codec"):
        kvpass.Options(**{"cache_codec": "compact"} | options)


@settings(deadline=None, max_examples=40, derandomize=True)
@given(st.integers(0, 200), st.sampled_from([0.1, 1, 30, 1e6]), st.integers(0, 99))
def test_entropy_coding_loses_nothing_and_keeps_to_its_bound(rows, largest, seed):
    chance = np.random.default_rng(seed)
    spreads = largest * chance.random((rows, 1)) ** 4
    codes = (chance.standard_t(3, (rows, 64)) * spreads).round().clip(-(2**24), 2**24).astype(np.float32)
    payload = entropy.encode(codes)
    assert np.array_equal(entropy.decode(payload, rows, 64), codes)
    assert len(payload) <= entropy.max_bytes(codes.size)


def test_entropy_coding_comes_close_to_the_entropy():
    spreads = np.geomspace(20, 0.3, 8192)[:, None]
    codes = (np.random.default_rng(0).normal(size=(8192, 64)) * spreads).round()
    shares = [np.unique(band, return_counts=True)[1] / band.size for band in np.split(codes, 64)]
    bits = np.mean([-(share * np.log2(share)).sum() for share in shares])
    assert 8 * len(entropy.encode(codes)) < 1.04 * bits * codes.size


@settings(deadline=None, max_examples=60, derandomize=True)
@given(st.data())
def test_a_forged_payload_gives_codes_of_the_right_shape_or_is_refused(data):
    payload = bytearray(entropy.encode(np.random.default_rng(0).normal(0, 3, (8, 64)).round()))
    payload[data.draw(st.integers(0, len(payload) - 1))] = data.draw(st.integers(0, 255))
    bomb = payload[:12] + zlib.compress(bytes(1 << 20))[2:]
    forged = data.draw(st.sampled_from([payload, payload[: data.draw(st.integers(0, 99))], bomb]))
    with contextlib.suppress(entropy.Damaged):
        assert entropy.decode(bytes(forged), 8, 64).shape == (8, 64)


@pytest.mark.slow
@pytest.mark.real_model
def test_a_real_model_keeps_its_answers_at_a_tenth_of_the_size(tmp_path, monkeypatch):
    monkeypatch.undo()
    model, tokenizer = kvpass.load("HuggingFaceTB/SmolLM2-135M-Instruct", **COMPACT, cache_dir=tmp_path)
    prompt, cache = tokenizer(zlib.__doc__ + np.einsum.__doc__)["input_ids"][:1025], kvpass.cache(model)
    cache.warm(prompt)
    cache.flush()
    assert 10 * cache.stats().disk_bytes < 1024 * kvpass.report(model).kv_bytes_per_token
    cold = {end: tiny.answer(model, prompt[:end], new=1)[1] for end in range(520, 1025, 64)}
    cache.clear(disk=False)
    assert (
        np.mean(
            [divergence(tiny.answer(model, prompt[:end], new=1)[1], exact) for end, exact in cold.items()]
        )
        < 0.03
    )
    assert list(home.folder("bases").iterdir())
