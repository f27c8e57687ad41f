"""A model whose weights pass through the ring, against the same model in memory."""

import copy
import errno
import functools
import gc
import os
import pickle
import weakref
from concurrent.futures import thread

import pytest
import torch

import kvpass

import tiny

DEEP = {"num_hidden_layers": 9}


least_budget = functools.partial(tiny.least_budget, kvpass.optimize)


def streamed_and_resident(kind="llama", dtype=torch.float32, times_least=1.0, options=None, **overrides):
    options = {"strict": True} | (options or {})
    resident, streamed = tiny.pair(kind, dtype, options, **DEEP | overrides)
    kvpass.optimize(streamed, weight_memory=int(times_least * least_budget(streamed, **options)), **options)
    assert kvpass.report(streamed).streamed_bytes > 0
    return streamed, resident


def assert_same_bits(streamed, resident):
    inputs = tiny.prompts(70, 5)
    assert torch.equal(tiny.logits(streamed, inputs), tiny.logits(resident, inputs))
    assert kvpass.report(streamed).last.accelerated


@pytest.mark.parametrize("backend", tiny.NATIVE_BACKENDS)
@pytest.mark.parametrize("weights", [None, "int8", "int4"])
def test_streamed_logits_have_the_resident_models_bits(backend, weights):
    assert_same_bits(*streamed_and_resident(options={"backend": backend, "weights": weights}))


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "phi3", "qwen2", "gemma2", "opt"])
@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16])
def test_any_model_streams(kind, dtype):
    # GPT-2's table of positions is never streamed, and would outweigh these few layers.
    sizes = {"num_hidden_layers": 5, "max_position_embeddings": 128}
    assert_same_bits(*streamed_and_resident(kind, dtype, times_least=1.8, **sizes))


def test_the_torch_backend_streams():
    streamed, _ = streamed_and_resident(options={"backend": "torch"})
    tiny.assert_parity(streamed, tiny.model(**DEEP), tiny.prompts(20, 5))


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.slow
def test_a_head_of_many_layers_size_passes_in_pieces(weights, tied):
    large = {"vocab_size": 9001, "tie_word_embeddings": tied}
    streamed, resident = streamed_and_resident(options={"weights": weights}, **large)
    assert_same_bits(streamed, resident)
    small = least_budget(tiny.model(**DEEP), weights=weights)
    assert streamed.generate.options.weight_memory < 1.1 * small


def test_large_matrices_are_read_by_pages():
    assert_same_bits(
        *streamed_and_resident(options={"weights": "int8"}, hidden_size=300, intermediate_size=1000)
    )


def test_more_memory_streams_less():
    made = tiny.model(**DEEP)
    least, whole = least_budget(made), sum(t.nbytes for t in (*made.parameters(), *made.buffers()))
    streamed = [
        kvpass.report(kvpass.optimize(made, weight_memory=budget)).streamed_bytes
        for budget in (least, 2 * least, 4 * least, whole)
    ]
    assert streamed == sorted(set(streamed), reverse=True) and streamed[-1] == 0


def test_the_least_budget_is_two_layers_and_a_refusal_changes_nothing():
    made = tiny.model(**DEEP)
    layer = sum(p.nbytes for p in made.model.layers[0].parameters())
    least = least_budget(made)
    assert 2 * layer <= least < 2.1 * layer
    with pytest.raises(kvpass.KVPassError, match="too small"):
        kvpass.optimize(made, weight_memory=int(0.99 * least))
    assert all(type(p) is torch.nn.Parameter for p in made.parameters()) and "generate" not in vars(made)


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize("kv", [None, "int8"])
def test_reuse_and_drafts_keep_their_bits(kv):
    streamed, resident = streamed_and_resident(options={"kv": kv})
    prompt = tiny.text(30) * 3
    tiny.answer(streamed, prompt[:80])
    assert torch.equal(tiny.answer(streamed, prompt, 40)[1], tiny.answer(resident, prompt, 40)[1])
    assert tiny.reuse_of(streamed).tokens >= 64


def test_it_is_still_a_model(tmp_path):
    streamed, resident = streamed_and_resident(tie_word_embeddings=True)
    ids = torch.tensor([tiny.text(9)])
    torch.testing.assert_close(streamed(ids).logits, resident(ids).logits, atol=1e-4, rtol=0)
    assert_same_bits(copy.deepcopy(streamed), resident)
    assert_same_bits(pickle.loads(pickle.dumps(streamed)), resident)
    assert_same_bits(kvpass.load(tiny.saved(streamed, tmp_path))[0], resident)
    assert_same_bits(streamed.to("cpu"), resident)
    kvpass.restore(streamed)
    assert all(map(torch.equal, streamed.parameters(), resident.parameters()))
    assert all(type(p) is torch.nn.Parameter for p in streamed.parameters())


@pytest.mark.parametrize(
    "casts", [[torch.bfloat16], [torch.bfloat16, torch.float32], [torch.half, torch.bfloat16]]
)
def test_a_cast_rounds_streamed_weights_as_it_rounds_the_others(casts):
    streamed, resident = streamed_and_resident(times_least=1.5)
    assert_same_bits(streamed, resident)
    for dtype in casts:
        streamed.to(dtype), resident.to(dtype)
    assert_same_bits(streamed, resident)
    assert all(map(torch.equal, streamed.parameters(), resident.parameters()))


def test_optimizing_again_without_a_budget_keeps_all_in_memory():
    streamed, resident = streamed_and_resident()
    assert kvpass.report(kvpass.optimize(streamed)).streamed_bytes == 0
    assert_same_bits(streamed, resident)


@pytest.mark.parametrize("replace", [kvpass.optimize, kvpass.restore])
def test_the_ring_is_freed_without_a_garbage_collection(replace):
    streamed, _ = streamed_and_resident()
    gc.collect()
    backend = weakref.ref(streamed.generate.current_engine().decoder.backend)
    gc.disable()
    try:
        replace(streamed)
        assert backend() is None
    finally:
        gc.enable()


def test_it_goes_on_after_the_main_thread_has_ended(monkeypatch):
    streamed, resident = streamed_and_resident()
    monkeypatch.setattr(thread, "_shutdown", True)
    assert_same_bits(streamed, resident)


@pytest.mark.parametrize(("budget", "stays"), [("1GiB", False), ("1KiB", True)])
def test_a_model_that_falls_back_comes_into_memory_if_it_fits(tmp_path, budget, stays):
    made = tiny.model(is_causal=False)
    with pytest.warns(kvpass.FallbackWarning):
        loaded, _ = kvpass.load(tiny.saved(made, tmp_path), weight_memory=budget)
    assert ("from the disk" in kvpass.report(loaded).fallbacks[-1]) is stays
    assert (type(loaded.lm_head.weight) is not torch.nn.Parameter) is stays
    tiny.assert_parity(loaded, made, tiny.prompts(9), accelerated=False)


@pytest.fixture
def from_disk(tmp_path):
    """A streamed model, the same in memory, and the file that it reads."""
    folder = tiny.saved(tiny.model(**DEEP), tmp_path)
    budget = least_budget(tiny.model(**DEEP))
    resident = kvpass.optimize(tiny.model(**DEEP))
    return kvpass.load(folder, weight_memory=budget)[0], resident, folder / "model.safetensors"


@pytest.mark.parametrize("damage", ["overwritten", "cut short"])
def test_a_file_that_changes_during_a_call_is_an_error_and_no_token(from_disk, damage):
    streamed, resident, path = from_disk
    intact, seen = path.read_bytes(), []

    def change_file(ids, scores):
        seen.append(ids.shape[1])
        if len(seen) == 3:
            with path.open("r+b") as file:
                file.seek(len(intact) // 2)
                file.write(bytes(64)) if damage == "overwritten" else file.truncate()
        return scores

    with pytest.raises(kvpass.KVPassError, match=r"model\.safetensors has changed"):
        streamed.generate(**tiny.prompts(*[5] * 9), max_new_tokens=9, logits_processor=[change_file])
    assert len(seen) == 3
    path.write_bytes(intact)
    assert_same_bits(streamed, resident)


@pytest.mark.parametrize("event", ["touched", "deleted", "replaced"])
def test_a_file_that_keeps_its_bytes_is_read_on(from_disk, event):
    streamed, resident, path = from_disk
    os.utime(path, (0, 0)) if event == "touched" else path.unlink()
    if event == "replaced":
        path.write_bytes(b"another")
    assert_same_bits(streamed, resident)


@pytest.mark.parametrize("good_reads", [0, 7, 100, 200])
def test_a_read_error_is_reported_and_the_next_call_works(from_disk, monkeypatch, good_reads):
    streamed, resident, _ = from_disk
    reads, read = [], os.preadv

    def failing(*arguments):
        reads.append(1)
        if len(reads) > good_reads:
            raise OSError(errno.EIO, "Input/output error")
        return read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", failing)
        with pytest.raises(kvpass.KVPassError, match=r"model\.safetensors: Input/output error"):
            streamed.generate(**tiny.prompts(5), max_new_tokens=30)
    assert_same_bits(streamed, resident)


@pytest.mark.triton
@pytest.mark.slow
def test_the_triton_backend_streams():
    sizes = {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 900}
    options = {"backend": "triton"}
    models = streamed_and_resident(options=options, **sizes, device=tiny.TRITON_DEVICE)
    assert torch.equal(*(tiny.logits(made, tiny.prompts(5), max_new_tokens=2) for made in models))
