"""`model(input_ids)`, against unoptimized transformers."""

import copy
import pickle

import peft
import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from hypothesis import given, settings
from hypothesis import strategies as st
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
    assert not ours.logits.is_inference()
    if call.get("use_cache", True):
        more = (baseline(IDS[:, :2], past_key_values=tiny.cache_of(out)).logits for out in (ours, theirs))
        torch.testing.assert_close(*more, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kv", tiny.KV_FORMATS)
@pytest.mark.parametrize(("length", "sizes"), [(200, [512, 88]), (700, [512] * 4 + [52])])
def test_long_texts_come_in_steps_with_the_bits_that_generate_sees(steps, kv, length, sizes):
    optimized, _ = tiny.pair(options={"kv": kv, "reuse": "off"})
    ids = tiny.prompts(*[length] * 3)["input_ids"]
    steps.clear()
    logits = optimized(input_ids=ids).logits
    assert steps == sizes and torch.equal(optimized(ids, logits_to_keep=2).logits, logits[:, -2:])
    for end in (150, length):
        assert torch.equal(logits[2, end - 1], tiny.answer(optimized, ids[2, :end].tolist(), 1)[1][0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loss_that_is_taken_in_parts_has_the_bits_of_the_models_own(monkeypatch, dtype):
    monkeypatch.setattr("kvpass.hf.scoring.loss._LOGITS_AT_ONCE", 7 * tiny.VOCABULARY)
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
        counting,
        lambda model: model.forward(IDS).logits,
        lambda model: type(model).generate(model, IDS, max_new_tokens=2, use_cache=False),
        lambda model: torch.compile(model, backend="eager", fullgraph=True)(IDS).logits,
        lambda model: model._replicate_for_data_parallel().__dict__.get("_call_impl") or IDS,
    ],
)
def test_what_is_no_scoring_gets_the_original_with_no_warning(steps, call):
    optimized, baseline = tiny.pair(options={"strict": True})
    steps.clear()
    assert torch.equal(call(optimized), call(baseline)) and not steps
    assert kvpass.report(optimized).fallbacks == []


UNSERVED = {
    "forward hook": with_a_hook,
    "output_hidden_states": lambda model: model(IDS, output_hidden_states=True).hidden_states[1],
    "position_ids": lambda model: model(IDS, position_ids=torch.arange(0, 60, 2)[None]).logits,
    "logits_to_keep": lambda model: model(IDS, logits_to_keep=torch.tensor([0, 3])).logits,
    "inputs_embeds": lambda model: model(inputs_embeds=torch.ones(1, 3, 64)).logits,
    "holes": lambda model: model(IDS, attention_mask=(IDS > 30).long()).logits,
    "follows a pad": lambda model: model(IDS, (torch.arange(30) < 20).expand(3, -1).long(), labels=IDS).loss,
    "cache_memory": lambda model: model(torch.ones(1, 300, dtype=torch.long)).logits,
}


def test_scoring_that_is_not_served_stands_in_the_report(steps):
    optimized, baseline = tiny.pair(options={"cache_memory": 4 * tiny.BLOCK_BYTES})
    steps.clear()
    for cause, call in UNSERVED.items():
        with pytest.warns(kvpass.FallbackWarning, match=cause):
            assert torch.equal(call(optimized), call(baseline))
        assert cause in kvpass.report(optimized).fallbacks[-1] and 90 not in steps
    with pytest.raises(kvpass.KVPassError, match="inputs_embeds"):
        UNSERVED["inputs_embeds"](kvpass.optimize(optimized, strict=True))


def padded(lefts, lengths, columns=40):
    places = torch.arange(columns)
    mask = (places >= torch.tensor(lefts)[:, None]) & (
        places < (torch.tensor(lefts) + torch.tensor(lengths))[:, None]
    )
    return tiny.prompts(*[columns] * len(lefts))["input_ids"] * mask, mask


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("gpt2", {}), ("opt", {"word_embed_proj_dim": 64}), ("gemma2", {"sliding_window": 8})],
)
def test_padding_on_either_side_costs_nothing_and_gives_the_baselines_loss(steps, kind, settings):
    optimized, baseline = tiny.pair(kind, options={"strict": True, "reuse": "off"}, **settings)
    ids, mask = padded([0, 7, 0, 11], [40, 33, 12, 9])
    call = {"attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    if kind == "gemma2":  # its pads see all tokens, and a row's first label reads a pad's logits
        call["labels"][[1, 3], [7, 11]] = -100
    for more in ({}, {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}, {"num_items_in_batch": 7}):
        steps.clear()
        ours, theirs = (model(ids, **call, **more) for model in (optimized, baseline))
        torch.testing.assert_close(
            (ours.logits[mask], ours.loss), (theirs.logits[mask], theirs.loss), rtol=0, atol=1e-3
        )
        assert steps == [mask.sum()]
    last = optimized(ids, attention_mask=mask, logits_to_keep=22, use_cache=False).logits
    assert torch.equal(last[mask[:, -22:]], ours.logits[:, -22:][mask[:, -22:]]) and not last[2].any()


@pytest.mark.parametrize("adapted", [False, True])
def test_a_padded_row_has_the_bits_that_it_has_alone(adapted):
    model = tiny.model(dtype=torch.bfloat16)
    model = (
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
        if adapted
        else model
    )
    kvpass.optimize(model, strict=True, reuse="off")
    ids, mask = padded([0, 7, 0, 11], [40, 33, 12, 9])
    for row, kept, logits in zip(ids, mask, model(input_ids=ids, attention_mask=mask).logits, strict=True):
        assert torch.equal(logits[kept], model(input_ids=row[kept][None]).logits[0])


@pytest.mark.parametrize("keeps_logits", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {}), ("gemma2", {"kv": "int8"}), ("llama", {"backend": "torch"})]
)
def test_rows_and_calls_compute_a_shared_context_once(steps, monkeypatch, kind, options, keeps_logits):
    monkeypatch.setattr("kvpass.runtime.scoring._MAX_LOGITS_BYTES", keeps_logits << 30)
    (warm, cold), context = tiny.warm_and_cold(kind, options=options), tiny.text(150)
    ids = torch.tensor([context + tiny.text(6, seed) for seed in range(6)])
    expected = cold(ids).logits
    steps.clear()
    logits = torch.cat([warm(ids[:3]).logits, warm(ids[3:4]).logits, warm(ids[4:]).logits])
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * ("backend" in options))
    assert sum(steps) == 150 + 6 * 6 and kvpass.cache(warm).stats().reused_tokens == 5 * 150
    logits.zero_()
    assert torch.equal(warm(ids[:1], logits_to_keep=9).logits, warm(ids[:1]).logits[:, -9:])


def test_a_salt_keeps_callers_apart(steps):
    optimized, _ = tiny.pair(options={"strict": True})
    steps.clear()
    for salt in ("one", "another", None, "one"):
        optimized(IDS, cache_salt=salt)
    assert steps == [90, 90, 90, 3]


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(1, 200), st.integers(0, 9), st.integers(0, 80)),
        min_size=2,
        max_size=6,
    )
)
@settings(max_examples=12)
def test_whatever_was_scored_before_changes_no_bit(squeezed, calls):
    warm, cold = squeezed
    for seed, length, more, kept in calls:
        rows = [tiny.text(200, seed)[:length] + tiny.text(10, row + length)[:more] for row in range(2)]
        assert torch.equal(
            *(
                model(
                    **tiny.batch([rows[0], rows[1][: length // 2 + 1], rows[1]]), logits_to_keep=kept
                ).logits
                for model in (warm, cold)
            )
        )
        assert kvpass.cache(warm).stats().memory_bytes <= 24 * tiny.BLOCK_BYTES


@pytest.fixture(scope="module")
def squeezed():
    return tiny.warm_and_cold(options={"cache_memory": 24 * tiny.BLOCK_BYTES})


def test_train_mode_or_autocast_is_served_in_the_originals_dtype(steps):
    optimized, baseline = tiny.pair(options={"strict": True, "reuse": "off"})
    steps.clear()
    with torch.autocast("cpu"):
        ours, theirs = optimized(IDS).logits, baseline(IDS).logits
    assert ours.dtype == theirs.dtype and torch.equal(optimized.train()(IDS).logits.to(ours.dtype), ours)
    assert steps.count(90) == 2


@pytest.mark.parametrize("way", ["weights", "autocast", "accelerate"])
def test_training_in_16_bits_rounds_alike_with_and_without_gradients(way):
    model, _ = tiny.pair(
        dtype=torch.bfloat16 if way == "weights" else torch.float32, options={"strict": True}
    )
    if way == "accelerate":
        model._original_forward = model.forward
        model.forward = convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
    with torch.autocast("cpu", enabled=way == "autocast"):
        assert torch.equal(model.train()(IDS).logits, with_gradients(model))


@pytest.mark.parametrize("only_pads", [False, True])
def test_a_model_that_numbers_tokens_otherwise_without_position_ids_gives_its_own_logits(only_pads):
    baseline = tiny.model("roberta", is_decoder=True, pad_token_id=1)
    if only_pads:
        embeddings = baseline.roberta.embeddings

        class CountsPadsLater(type(embeddings)):
            def create_position_ids_from_input_ids(self, ids, pad, past):
                return torch.arange(ids.shape[1]) + past + (ids == pad)

        embeddings.__class__ = CountsPadsLater
    optimized, ids = kvpass.optimize(copy.deepcopy(baseline)), IDS.where(IDS > 30, 1)
    with pytest.warns(kvpass.FallbackWarning, match="numbers tokens"):
        torch.testing.assert_close(optimized(ids).logits, baseline(ids).logits, rtol=0, atol=1e-3)


def test_a_cache_has_as_many_layers_as_the_models_own(steps):
    """Whisper's config counts the encoder's."""
    optimized, _ = tiny.pair("whisper", num_hidden_layers=3, decoder_layers=1, decoder_attention_heads=4)
    steps.clear()
    with pytest.warns(kvpass.FallbackWarning, match="use_cache=False"):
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
