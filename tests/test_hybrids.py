"""Models with recurrent layers, against unoptimized transformers and against themselves."""

import copy
import sys

import hybrids
import pytest
import torch
from transformers import DynamicCache, GenerationConfig

import kvpass
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.scoring import score
from kvpass.runtime.speculation.drafter import Candidate, Drafter, Source
from kvpass.upstream.cache_states import states_in

import tiny


@pytest.mark.parametrize("kind", hybrids.KINDS)
def test_each_kind_gives_the_baselines_logits_and_cache_and_takes_that_back(kind):
    optimized, baseline = hybrids.pair(kind)
    inputs = tiny.prompts(131, 2, 70)
    ours, theirs = (tiny.detailed(made, inputs, max_new_tokens=4) for made in (optimized, baseline))
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), rtol=0, atol=1e-3)
    torch.testing.assert_close(
        states_in(tiny.cache_of(ours)), states_in(tiny.cache_of(theirs)), rtol=1e-3, atol=1e-3
    )
    assert tiny.cache_of(ours).get_seq_length() == tiny.cache_of(theirs).get_seq_length()

    more = torch.full((3, 1), 7)  # transformers' Mamba forgets its state in a longer step
    ids, mask = (
        torch.cat([ours.sequences[:, :-1], more], 1),
        torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1),
    )
    cases = (optimized, ours), (baseline, ours), (baseline, theirs)
    first, *others = (
        tiny.logits(
            made,
            {"input_ids": ids, "attention_mask": mask},
            **tiny.passing(copy.deepcopy(tiny.cache_of(output))),
        )
        for made, output in cases
        if made is optimized or kind != "mamba"
    )
    assert [reuse.tokens for reuse in kvpass.report(optimized).last.reuse] == [128, 0, 64]
    for other in [*others, tiny.logits(baseline, {"input_ids": ids, "attention_mask": mask})]:
        torch.testing.assert_close(first, other, rtol=0, atol=1e-3)


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize("kind", hybrids.KINDS)
def test_each_kind_has_the_same_bits_on_a_hit_in_a_batch_in_chunks_with_drafts_and_on_more_threads(kind):
    model, twin = hybrids.pair(kind, torch.bfloat16)
    prompt = tiny.text(120)
    text, expected = tiny.answer(kvpass.optimize(twin, reuse="off", speculate="off"), prompt, new=24)
    assert torch.equal(tiny.answer(model, prompt, new=24, prefill_chunk_size=37)[1], expected)
    torch.set_num_threads(3)
    assert torch.equal(tiny.answer(model, prompt, new=24)[1], expected)
    assert tiny.reuse_of(model).tokens == 64 and kvpass.report(model).last.steps < 12
    # The checkpoint at 128 was made inside the reply.
    together = tiny.logits(
        model, tiny.batch([text[:135], tiny.text(9, seed=1)]), max_new_tokens=9, use_cache=False
    )
    assert kvpass.report(model).last.reuse[0].tokens == 128 and torch.equal(together[0], expected[15:])


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.usefixtures("cheap_nodes")
def test_other_backends_serve_a_hybrid_with_drafts(backend):
    small = {
        "layer_types": ["linear_attention", "full_attention"],
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 1}
    device = tiny.TRITON_DEVICE if backend == "triton" else "cpu"
    optimized, baseline = hybrids.pair(options={"backend": backend}, device=device, **small)
    tiny.assert_parity(optimized, baseline, tiny.prompts(3), max_new_tokens=4)
    tiny.assert_parity(optimized, baseline, tiny.prompts(3), max_new_tokens=6)
    assert kvpass.report(optimized).last.steps < 5


@pytest.mark.parametrize("kind", hybrids.FEW)
@torch.no_grad()
def test_a_16_bit_hybrid_is_at_least_as_close_to_fp32_as_transformers(kind):
    optimized, baseline = hybrids.pair(kind, torch.bfloat16)
    ids = torch.tensor([tiny.text(90)])
    exact = copy.deepcopy(baseline).float()(ids).logits[0]
    ours = score(optimized.generate.current_engine(), tiny.text(90))
    assert (ours - exact).abs().mean() <= (baseline(ids).logits[0] - exact).abs().mean()


@pytest.mark.parametrize("kind", hybrids.FEW)
def test_beams_sampling_embeddings_scoring_and_batches_are_the_baselines(kind):
    optimized, baseline = hybrids.pair(kind)
    inputs = tiny.prompts(60, 11)
    for settings in ({"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}):
        ours, theirs = (
            (torch.manual_seed(1), made.generate(**inputs, max_new_tokens=8, **settings))[1]
            for made in (optimized, baseline)
        )
        assert torch.equal(ours, theirs)
    ids = inputs["input_ids"][:1]
    with torch.no_grad():
        tiny.assert_parity(optimized, baseline, {"inputs_embeds": baseline.get_input_embeddings()(ids)})
        ours, theirs = (made(ids, use_cache=True) for made in (optimized, baseline))
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=1e-3)
    torch.testing.assert_close(
        *(states_in(tiny.cache_of(own)) for own in (ours, theirs)), rtol=1e-3, atol=1e-3
    )
    texts = [tiny.text(70), tiny.text(70)[:66], tiny.text(5, seed=2)]
    replies = optimized.generate_batch(
        texts, GenerationConfig(max_new_tokens=5, eos_token_id=-1), progress_bar=False
    )
    alone = [baseline.generate(torch.tensor([text]), max_new_tokens=5)[0, -5:].tolist() for text in texts]
    assert [reply.generated_tokens for reply in replies.values()] == alone


@pytest.mark.usefixtures("cheap_nodes")
@pytest.mark.parametrize("drafter", ["self", "model"])
def test_a_hybrid_drafts_for_a_hybrid_without_computing_its_text_again(drafter, monkeypatch):
    model, twin = hybrids.warm_and_cold(options={"speculate": "off"})
    expected = tiny.answer(twin, tiny.text(40), new=40)[1]
    model = kvpass.optimize(
        model, speculate="self" if drafter == "self" else hybrids.model(seed=1), strict=True
    )
    lengths, run = [], Decoder.__call__
    monkeypatch.setattr(
        Decoder, "__call__", lambda own, step: lengths.append(step.parents.count(-1)) or run(own, step)
    )
    assert torch.equal(tiny.answer(model, tiny.text(40), new=40)[1], expected)
    # Both prompts, and then at most the guesses that cross the block's end.
    assert 2 <= sum(length > 20 for length in lengths) <= 8 < len(lengths)


@pytest.mark.parametrize("options", [{"kv": "int4"}, {"weights": "int8"}])
def test_quantised_kv_and_weights_keep_their_bits_on_a_hit(options):
    warm, cold = hybrids.warm_and_cold(options=options)
    tiny.answer(warm, tiny.text(200))
    assert torch.equal(*(tiny.answer(made, tiny.text(200) + [5] * 9)[1] for made in (warm, cold)))
    assert tiny.reuse_of(warm).tokens == 192
    tiny.assert_near(warm, hybrids.model(), 0.2)


@pytest.mark.parametrize("kind", hybrids.FEW)
def test_a_streamed_hybrid_has_the_same_bits(kind, tmp_path):
    tiny.assert_streams_the_same_bits(tiny.saved(hybrids.model(kind), tmp_path))


@pytest.mark.parametrize(
    ("kind", "option", "words"),
    [
        ("qwen3_5_text", {"reuse": "chunks"}, "keeps to prefixes"),
        ("qwen3_5_text", {"cache_codec": "compact"}, "cache_codec='compact' was not applied"),
        ("mamba", {"kv": "int8"}, "kv='int8' was not applied"),
    ],
)
def test_an_option_that_cannot_apply_says_so(kind, option, words):
    with pytest.warns(kvpass.FallbackWarning, match=words):
        optimized, baseline = hybrids.pair(kind, options={"strict": False, **option})
    tiny.assert_parity(optimized, baseline, tiny.prompts(9))


def test_pads_that_reach_a_state_and_holes_run_on_the_original_code():
    optimized, baseline = hybrids.pair("lfm2", options={"strict": False}, conv_bias=True)
    tiny.assert_parity(optimized, baseline, tiny.prompts(9))
    with pytest.warns(kvpass.FallbackWarning, match="pads change"):
        tiny.assert_parity(optimized, baseline, tiny.prompts(9, 4), accelerated=False)
    (inputs := tiny.prompts(9))["attention_mask"][0, 5] = 0
    with pytest.warns(kvpass.FallbackWarning, match="holes"):
        tiny.assert_parity(optimized, baseline, inputs, accelerated=False)


def test_a_changed_cache_and_one_without_recurrent_layers_run_on_the_original_code():
    optimized, baseline = hybrids.pair(options={"strict": False})
    output = tiny.detailed(optimized, tiny.prompts(9), max_new_tokens=2)
    tiny.cache_of(output).layers[0].recurrent_states[0].mul_(2)
    with pytest.warns(kvpass.FallbackWarning, match="not as this optimized model left them"):
        ours, theirs = (
            tiny.logits(
                made, {"input_ids": output.sequences}, **tiny.passing(copy.deepcopy(tiny.cache_of(output)))
            )
            for made in (optimized, baseline)
        )
    assert torch.equal(ours, theirs)
    with pytest.warns(kvpass.FallbackWarning, match="layout"), pytest.raises(IndexError):
        optimized.generate(**tiny.prompts(9), **tiny.passing(DynamicCache()), max_new_tokens=2)


def test_a_kv_cache_refuses_recurrent_layers_by_name():
    with pytest.raises(kvpass.KVPassError, match="recurrent layers"):
        hybrids.model().generate(
            **tiny.prompts(4), **tiny.passing(kvpass.KVCache(kv="int8")), max_new_tokens=1
        )


def test_time_steps_that_only_a_prompt_limits_fall_back():
    with pytest.warns(kvpass.FallbackWarning, match="time steps"):
        hybrids.pair("granitemoehybrid", options={"strict": False}, time_step_limit=(0.5, 1.0))


@pytest.mark.parametrize(
    "name", ["l2norm", "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"]
)
def test_a_later_patch_to_a_mixers_function_is_noticed(name, monkeypatch):
    optimized, baseline = hybrids.pair(options={"strict": False})
    file = sys.modules[type(baseline).__module__]
    before, original = dict(vars(file)), getattr(file, name)
    tiny.assert_parity(optimized, baseline, tiny.prompts(9))
    assert all(vars(file)[key] is value for key, value in before.items())
    monkeypatch.setattr(file, name, lambda x, *rest, **named: original(x + 1, *rest, **named))
    with pytest.warns(kvpass.FallbackWarning):
        tiny.assert_parity(optimized, baseline, tiny.prompts(9), accelerated=False)


@pytest.mark.usefixtures("cheap_nodes")
def test_a_draft_token_that_overflows_spoils_no_state(monkeypatch):
    class Poison(Drafter):
        def candidates(self, requests, paths):
            return [[Candidate(2, Source("poison", 50.0))] for _ in requests]

    monkeypatch.setattr("kvpass.hf.speculation.default_drafters", lambda: [Poison()])
    model, logits = hybrids.model(), []
    model.get_input_embeddings().weight.data[2] = torch.inf
    for speculate in ("auto", "off"):
        kvpass.optimize(model, speculate=speculate, strict=True)
        logits.append(tiny.answer(model, tiny.text(60), 12, suppress_tokens=[2])[1])
    assert torch.equal(*logits)
