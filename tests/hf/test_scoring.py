"""`model(input_ids)`, against unoptimized transformers."""

import copy
import pickle

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import kvpass
from kvpass.runtime.decoder import Decoder

import tiny

IDS = tiny.prompts(30, 30, 30)["input_ids"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def steps(monkeypatch):
    """The tokens in each step of the kernels."""
    sizes, run = [], Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda d, s, *a: sizes.append(len(s.token_ids)) or run(d, s, *a))
    return sizes


@pytest.mark.parametrize(
    "call",
    [
        {},
        {"labels": IDS.where(IDS > 30, -100), "attention_mask": torch.ones_like(IDS)},
        {"use_cache": False, "logits_to_keep": 4, "output_attentions": False, "position_ids": None},
        {"logits_to_keep": 99},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {}), ("gpt2", {}), ("gemma2", {"sliding_window": 8})]
)
def test_a_plain_call_runs_on_the_kernels(steps, kind, settings, call):
    optimized, baseline = tiny.pair(kind, **settings)
    steps.clear()
    ours, theirs = optimized(IDS, **call), baseline(IDS, **call)
    assert steps == [90] and type(ours) is type(theirs) and list(ours.keys()) == list(theirs.keys())
    torch.testing.assert_close((ours.logits, ours.loss), (theirs.logits, theirs.loss), rtol=0, atol=1e-3)
    assert not ours.logits.is_inference() and kvpass.cache(optimized).stats().memory_bytes == 0
    if call.get("use_cache", True):
        more = (baseline(IDS[:, :2], past_key_values=tiny.cache_of(out)).logits for out in (ours, theirs))
        torch.testing.assert_close(*more, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kv", tiny.KV_FORMATS)
@pytest.mark.parametrize(("length", "sizes"), [(200, [512, 88]), (700, [512] * 4 + [52])])
def test_long_texts_come_in_steps_with_the_bits_that_generate_sees(steps, kv, length, sizes):
    optimized, _ = tiny.pair(options={"kv": kv})
    ids = tiny.prompts(*[length] * 3)["input_ids"]
    steps.clear()
    logits = optimized(input_ids=ids).logits
    assert steps == sizes and torch.equal(optimized(ids, logits_to_keep=2).logits, logits[:, -2:])
    for end in (150, length):
        assert torch.equal(logits[2, end - 1], tiny.answer(optimized, ids[2, :end].tolist(), 1)[1][0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loss_that_is_taken_in_parts_has_the_bits_of_the_models_own(monkeypatch, dtype):
    monkeypatch.setattr("kvpass.hf.scoring._LOGITS_AT_ONCE", 7 * tiny.VOCABULARY)
    optimized, baseline = tiny.pair(dtype=dtype)
    for labels in (IDS, IDS.where(IDS > 30, -100), torch.full_like(IDS, -100)):
        ours = optimized(IDS, labels=labels)
        theirs = baseline.loss_function(ours.logits, labels, tiny.VOCABULARY)
        torch.testing.assert_close(ours.loss, theirs, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(IndexError):
        optimized(IDS, labels=-IDS)


def test_logits_outlast_the_next_call():
    optimized, _ = tiny.pair()
    copied = (logits := optimized(IDS).logits).clone()
    optimized(IDS.flip(1))
    assert torch.equal(logits, copied)


def test_a_16_bit_model_returns_its_dtype_and_a_tuple_if_asked():
    ours, theirs = (m(IDS, return_dict=False, use_cache=False) for m in tiny.pair(dtype=torch.bfloat16))
    assert [(t.dtype, t.shape) for t in ours] == [(t.dtype, t.shape) for t in theirs]


def with_gradients(model):
    with torch.enable_grad():
        return model(IDS).logits


def with_a_hook(model):
    with model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out * 2):
        return model(IDS).logits


def counting(model):
    with FlopCounterMode(display=False) as counter:
        model(IDS)
    return torch.tensor(counter.get_total_flops())


@pytest.mark.parametrize(
    "call",
    [
        with_gradients,
        with_a_hook,
        counting,
        torch.autocast("cpu")(lambda model: model(IDS).logits),
        lambda model: model.train()(IDS).logits,
        lambda model: model.forward(IDS).logits,
        lambda model: model(**tiny.prompts(9, 4)).logits,
        lambda model: model(IDS, output_hidden_states=True).hidden_states[1],
        lambda model: model(IDS, position_ids=torch.arange(0, 60, 2)[None]).logits,
        lambda model: model(IDS, logits_to_keep=torch.tensor([0, 3])).logits,
        lambda model: model(inputs_embeds=torch.ones(1, 3, 64)).logits,
        lambda model: model(torch.ones(1, 300, dtype=torch.long)).logits,
        lambda model: torch.compile(model, backend="eager", fullgraph=True)(IDS).logits,
        lambda model: model._replicate_for_data_parallel().__dict__.get("_call_impl") or IDS,
    ],
)
def test_any_other_call_gets_the_original_with_no_warning(steps, call):
    optimized, baseline = tiny.pair(options={"strict": True, "cache_memory": 4 * tiny.BLOCK_BYTES})
    steps.clear()
    assert torch.equal(call(optimized), call(baseline)) and not steps
    assert kvpass.report(optimized).fallbacks == []


@pytest.mark.parametrize("only_pads", [False, True])
def test_a_model_that_numbers_tokens_otherwise_without_position_ids_gives_its_own_logits(only_pads):
    baseline = tiny.model("roberta", is_decoder=True, pad_token_id=1)
    if only_pads:
        embeddings = baseline.roberta.embeddings

        class CountsPadsLater(type(embeddings)):
            def create_position_ids_from_input_ids(self, ids, pad, past):
                return torch.arange(ids.shape[1]) + past + (ids == pad)

        embeddings.__class__ = CountsPadsLater
    optimized, ids = kvpass.optimize(copy.deepcopy(baseline), strict=True), IDS.where(IDS > 30, 1)
    torch.testing.assert_close(optimized(ids).logits, baseline(ids).logits, rtol=0, atol=1e-3)


def test_a_cache_has_as_many_layers_as_the_models_own(steps):
    """Whisper's config counts the encoder's."""
    optimized, _ = tiny.pair("whisper", num_hidden_layers=3, decoder_layers=1, decoder_attention_heads=4)
    steps.clear()
    assert len(tiny.cache_of(optimized(IDS)).layers) == 1
    optimized(IDS, use_cache=False)
    assert steps == [90]


def test_bad_input_gets_the_originals_error():
    optimized, _ = tiny.pair()
    with pytest.raises(IndexError):
        optimized(torch.tensor([[999]]))


def test_it_follows_changes_and_copies_and_ends_with_restore(steps):
    optimized, baseline = tiny.pair()
    copies = [copy.deepcopy(optimized), pickle.loads(pickle.dumps(optimized))]
    unchanged = optimized(IDS).logits
    for model in (optimized, baseline):
        model.model.norm.weight.mul_(2)
    for model, expected in [(optimized, baseline(IDS).logits), *((made, unchanged) for made in copies)]:
        torch.testing.assert_close(model(IDS).logits, expected, rtol=0, atol=1e-3)
        assert steps.pop() == 90
    assert vars(kvpass.restore(optimized)).keys() == vars(baseline).keys()
