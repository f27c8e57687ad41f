"""Layers on several devices. To torch, cpu:0 and cpu:1 are two."""

import accelerate
import hybrids
import pytest
import torch

import kvpass
from kvpass.runtime import decoder
from kvpass.runtime.parallel.spread import SpreadBackend

import tiny

DEEP = {"num_hidden_layers": 4}


@pytest.fixture
def spread_and_whole(monkeypatch):
    def make(kind="llama", stretch=2, settings=DEEP, **options):
        whole, spread = tiny.pair(kind, options=options | {"strict": True}, **settings)

        def devices_of(bound, main):
            return [torch.device("cpu", index // stretch % 2) for index in range(len(bound.segments))]

        with monkeypatch.context() as patch:
            patch.setattr(decoder, "devices_of", devices_of)
            kvpass.optimize(spread, **options, strict=True)
        assert isinstance(spread.generate.current_engine().decoder.backend, SpreadBackend)
        return spread, whole

    return make


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("stretch", [1, 3])
def test_spread_layers_give_the_same_logits(spread_and_whole, kind, stretch):
    spread, whole = spread_and_whole(kind, stretch)
    ours, theirs = (tiny.detailed(m, tiny.prompts(70, 5)) for m in (spread, whole))
    assert torch.equal(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert torch.equal(*(tiny.cache_of(output).layers[3].keys for output in (ours, theirs)))
    assert kvpass.report(spread).kv_bytes_per_token == kvpass.report(whole).kv_bytes_per_token


def test_the_torch_backend_is_spread_too(spread_and_whole):
    spread, _ = spread_and_whole(backend="torch")
    tiny.assert_parity(spread, tiny.model(**DEEP), tiny.prompts(70, 5))


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize("kv", [None, "int8"])
def test_reuse_and_drafts_work_on_all_devices(spread_and_whole, kv):
    spread, whole = spread_and_whole(kv=kv, weights="int8")
    prompt = tiny.text(50) * 5
    tiny.answer(spread, prompt[:230])
    assert torch.equal(tiny.answer(spread, prompt, 40)[1], tiny.answer(whole, prompt, 40)[1])
    assert tiny.reuse_of(spread).tokens >= 192


@pytest.mark.parametrize("spread_writes", [False, True])
def test_blocks_on_disk_are_the_same_as_on_one_device(spread_and_whole, tmp_path, spread_writes):
    writer, reader = spread_and_whole(cache_dir=tmp_path)[:: 1 if spread_writes else -1]
    _, written = tiny.answer(writer, tiny.text(150))
    kvpass.cache(writer).flush()
    assert torch.equal(tiny.answer(reader, tiny.text(150))[1], written)
    assert tiny.reuse_of(reader).disk_tokens == 149


@pytest.mark.usefixtures("cheap_nodes")
def test_a_hybrids_states_are_replayed_and_stored_on_all_devices(spread_and_whole, tmp_path):
    spread, whole = spread_and_whole("qwen3_5_text", 1, hybrids.SETTINGS["qwen3_5_text"], cache_dir=tmp_path)
    tiny.answer(spread, tiny.text(60), 12)
    text, drafted = tiny.answer(spread, tiny.text(60), 12)
    assert kvpass.report(spread).last.steps < 6
    kvpass.cache(spread).flush()
    assert torch.equal(tiny.answer(whole, text[:70], 2)[1], drafted[10:])
    assert tiny.reuse_of(whole).disk_tokens == 64


@pytest.mark.parametrize("stretch", [1, 2])
def test_embeddings_and_chunks_cross_the_devices(spread_and_whole, stretch):
    models = spread_and_whole(stretch=stretch, reuse="chunks", recompute=0.5)
    for inputs in (
        {"inputs_embeds": torch.randn(1, 9, 64)},
        *(tiny.batch([[n] * n + tiny.text(150)]) for n in (3, 5)),
    ):
        assert torch.equal(*(tiny.logits(model, inputs) for model in models))
    assert tiny.reuse_of(models[0]).recomputed_tokens


def test_the_cache_keeps_to_its_budget(spread_and_whole):
    spread, whole = spread_and_whole(cache_memory=8 * tiny.BLOCK_BYTES)
    for seed in range(6):
        assert torch.equal(*(tiny.answer(m, tiny.text(70, seed))[1] for m in (spread, whole)))
    assert kvpass.cache(spread).stats().evicted_blocks


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_each_layers_kv_lies_on_its_gpu():
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    places |= {f"model.layers.{index}": index // 2 for index in range(4)}
    spread = kvpass.optimize(accelerate.dispatch_model(tiny.model(**DEEP), places), strict=True)
    tiny.assert_parity(spread, tiny.model(**DEEP, device="cuda"), tiny.prompts(70, 5))
    shares = spread.generate.current_engine().decoder.kv.shares
    assert set(shares) == {torch.device("cuda", 0), torch.device("cuda", 1)}
