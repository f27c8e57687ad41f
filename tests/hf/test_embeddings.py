"""`generate(inputs_embeds=...)`."""

import pytest
import torch

import kvpass

import tiny


def embedded(*lengths, seed=0, width=64):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(len(lengths), max(lengths), width, generator=generator)
    return {"inputs_embeds": values, "attention_mask": tiny.prompts(*lengths)["attention_mask"]}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"backend": "torch"}),
        pytest.param("llama", {"backend": "triton", "speculate": "off"}, marks=pytest.mark.triton),
        *((kind, {}) for kind in ("gemma2", "gpt2", "granite", "mixtral")),
    ],
)
def test_a_padded_batch_gives_the_baselines_logits(kind, options):
    device = tiny.TRITON_DEVICE if "triton" in options.values() else "cpu"
    optimized, baseline = tiny.pair(kind, options={"strict": True} | options, device=device)
    tiny.assert_parity(optimized, baseline, embedded(9, 4), max_new_tokens=3)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3},
        {"prefill_chunk_size": None, "max_new_tokens": None, "max_length": 610},
        {"input_ids": tiny.prompts(600, 70)["input_ids"], "repetition_penalty": 1.5},
    ],
    ids=["beams", "max_length", "with ids"],
)
def test_they_may_be_longer_than_a_step_and_go_with_other_settings(settings):
    tiny.assert_parity(*tiny.pair(options={"strict": True}), embedded(600, 70), **settings)


def test_their_kv_serves_only_the_very_same_embeddings():
    optimized, baseline = tiny.pair(options={"strict": True})
    changed = embedded(200)
    changed["inputs_embeds"][0, 5, 0] += 1
    zeros = {"input_ids": torch.zeros(1, 200, dtype=torch.long), "attention_mask": torch.ones(1, 200)}
    for inputs, reused in [(embedded(200), 0), (changed, 0), (zeros, 0), (embedded(200), 199)]:
        tiny.assert_parity(optimized, baseline, inputs)
        assert kvpass.report(optimized).last.reused_tokens == reused
    tiny.detailed(optimized, embedded(200), cache_salt="other")
    assert kvpass.report(optimized).last.reused_tokens == 0


def test_a_cache_that_they_filled_is_not_taken_for_one_of_ids():
    optimized, baseline = tiny.pair()
    caches = [
        tiny.cache_of(tiny.detailed(model, embedded(9), max_new_tokens=2)) for model in (optimized, baseline)
    ]
    more = {"input_ids": torch.tensor([[5, 6]]), "attention_mask": torch.ones(1, 12, dtype=torch.long)}
    with pytest.warns(kvpass.FallbackWarning, match="past_key_values"):
        ours = tiny.logits(optimized, more, past_key_values=caches[0])
    torch.testing.assert_close(
        ours, tiny.logits(baseline, more, past_key_values=caches[1]), rtol=0, atol=1e-3
    )


def test_a_model_that_scales_only_its_own_embeddings_falls_back(monkeypatch):
    optimized, baseline = tiny.pair()
    kind, forward = type(baseline.model), type(baseline.model).forward

    def scaling(self, input_ids=None, inputs_embeds=None, **others):
        given = 3 * self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        return forward(self, inputs_embeds=given, **others)

    monkeypatch.setattr(kind, "forward", scaling)
    with pytest.warns(kvpass.FallbackWarning, match="inputs_embeds"):
        tiny.assert_parity(optimized, baseline, embedded(9), accelerated=False)
    tiny.assert_parity(optimized, baseline, tiny.prompts(9))


@pytest.mark.parametrize("bad", [torch.ones(1, 3, 63), torch.ones(1, 3, 64).double()])
def test_those_that_do_not_fit_get_the_originals_error(bad):
    optimized, baseline = tiny.pair()
    with (
        pytest.warns(kvpass.FallbackWarning, match="inputs_embeds that are not"),
        pytest.raises(RuntimeError),
    ):
        optimized.generate(inputs_embeds=bad, max_new_tokens=1)
    tiny.assert_parity(optimized, baseline, embedded(3))
