"""A call that is padded on the right gets transformers' result, odd as that is."""

import pytest
import torch

import kvpass

import tiny


def padded(*lengths):
    return {name: tensor.flip(1) for name, tensor in tiny.prompts(*lengths).items()}


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 200})]
)
def test_it_matches_the_baseline_at_and_beside_a_blocks_end(kind, settings, cheap_nodes):
    optimized, baseline = tiny.pair(kind, options={"strict": True}, **settings)
    inputs = padded(130, 1, 63, 64, 65, 127, 128)
    for _ in range(2):
        tiny.assert_parity(optimized, baseline, inputs)
    assert kvpass.report(optimized).last.reused_tokens >= 5 * 64  # each whole block before a last token
    # What followed the pads is no other prompt's KV.
    whole = optimized.generate(**inputs, max_new_tokens=5)[2]
    tiny.assert_parity(optimized, baseline, tiny.batch([[*whole[:63].tolist(), *whole[130:].tolist()]]))


def test_sealed_blocks_and_taking_turns_change_no_bit():
    small = {"kv": "int8", "cache_memory": 5 * tiny.BLOCK_BYTES}
    (optimized, cold), inputs = tiny.warm_and_cold(options=small), padded(200, 127, 128, 191, 192)
    expected = tiny.logits(cold, inputs, use_cache=False)
    assert torch.equal(tiny.logits(optimized, inputs, use_cache=False), expected)
    assert (expected[:, 0] - tiny.logits(tiny.model(), inputs)[:, 0]).norm() < 0.05 * expected[:, 0].norm()


def test_embeddings_sampling_and_a_returned_cache_are_served():
    (optimized, baseline), inputs = tiny.pair(options={"strict": True}), padded(9, 4)
    embeddings = {"inputs_embeds": baseline.get_input_embeddings()(inputs["input_ids"]).detach()}
    tiny.assert_parity(optimized, baseline, embeddings | {"attention_mask": inputs["attention_mask"]})
    outputs = []
    for model in (optimized, baseline):
        torch.manual_seed(1)
        outputs.append(tiny.detailed(model, inputs, do_sample=True, num_return_sequences=2))
    assert torch.equal(*(output.sequences for output in outputs))
    kept = torch.cat([inputs["attention_mask"].repeat_interleave(2, 0), torch.ones(4, 11)], 1).bool()
    keys = (tiny.cache_of(output).layers[1].keys.transpose(1, 2)[kept] for output in outputs)
    torch.testing.assert_close(*keys, rtol=0, atol=1e-3)


def test_a_window_that_would_count_the_pads_falls_back():
    optimized, baseline = tiny.pair("mistral", sliding_window=12)
    with pytest.warns(kvpass.FallbackWarning, match="right padding"):
        tiny.assert_parity(optimized, baseline, padded(9, 4), accelerated=False)
