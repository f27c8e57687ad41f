import copy
import dataclasses
import pickle

import peft
import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import RequestStatus

import kvpass
from kvpass.hf.batching import settings
from kvpass.hf.batching.completion import Completion

import tiny
from batches import PROMPTS, STRICT, alone, small, tokens_of


def test_the_results_are_those_of_transformers():
    model, baseline = tiny.pair(options=STRICT)
    ends = [alone(baseline, PROMPTS)[row][3] for row in (0, 2)]
    config = GenerationConfig(
        max_new_tokens=8, eos_token_id=ends, repetition_penalty=9.0, suppress_tokens=list(range(5, 25))
    )
    ours, theirs = (
        made.generate_batch(PROMPTS, config, small(return_logprobs=True), True) for made in (model, baseline)
    )
    assert list(ours) == list(theirs)
    assert len(set(map(len, tokens_of(ours)))) > 1
    for own, other in zip(ours.values(), theirs.values(), strict=True):
        assert own.logprobs == pytest.approx(other.logprobs, abs=1e-3)
        times = [own.created_time, own.lifespan[0], *own.timestamps, own.lifespan[1]]
        assert (times, len(own.timestamps)) == (sorted(times), len(other.timestamps))
        varying = {
            name: getattr(own, name) for name in ("logprobs", "created_time", "lifespan", "timestamps")
        }
        assert own == dataclasses.replace(other, **varying)
    last = kvpass.report(model).last
    assert (last.accelerated, last.prompt_tokens) == (True, sum(map(len, PROMPTS)))
    assert (last.new_tokens, len(last.reuse)) == (sum(map(len, tokens_of(ours))), len(PROMPTS))
    assert "tokens a step" in str(kvpass.report(model))


@pytest.mark.parametrize("seed", [None, 5])
def test_a_seed_draws_what_transformers_draws_for_one_prompt(seed):
    config = GenerationConfig(max_new_tokens=9, do_sample=True, temperature=2.0, top_p=0.9)
    drawn = []
    for made in tiny.pair(options=STRICT):
        torch.manual_seed(3)
        drawn.append(tokens_of(made.generate_batch(PROMPTS[:1], config, small(seed=seed))))
    assert drawn[0] == drawn[1]


def test_sampled_replies_differ_from_each_other_and_do_not_depend_on_who_runs_together():
    model, baseline = tiny.pair(options=STRICT)
    config = GenerationConfig(max_new_tokens=9, do_sample=True, temperature=3.0, num_return_sequences=3)
    few, many = (
        model.generate_batch(PROMPTS[:1] * 2, config, small(seed=1, max_requests_per_batch=n)) for n in (1, 9)
    )
    assert list(few) == [f"req_{i}{child}" for i in range(2) for child in ("__child#0", "__child#1", "")]
    if tiny.IS_RECENT:  # an older transformers returns none of the children
        assert list(few) == list(baseline.generate_batch(PROMPTS[:1] * 2, config, small()))
    assert tokens_of(few) == tokens_of(many)
    assert len(set(map(tuple, tokens_of(few)))) == 6


@pytest.mark.usefixtures("cheap_nodes")
def test_each_reply_is_the_same_as_alone_though_few_fit_at_once():
    model, baseline = tiny.pair(options=STRICT | {"cache_memory": 4 * tiny.BLOCK_BYTES})
    config = GenerationConfig(no_repeat_ngram_size=2, repetition_penalty=1.5, max_new_tokens=30)
    outputs = model.generate_batch(PROMPTS * 3, config, small(drop_unsupported_processors=False))
    assert (
        tokens_of(outputs) == alone(baseline, PROMPTS, 30, no_repeat_ngram_size=2, repetition_penalty=1.5) * 3
    )


def test_a_bad_request_fails_alone(caplog):
    model, baseline = tiny.pair(options=STRICT | {"cache_memory": 4 * tiny.BLOCK_BYTES})
    *bad, good = model.generate_batch([[], [-1], [2**70], tiny.text(999), [5]], max_new_tokens=6).values()
    for output, cause in zip(bad, ("empty", "vocabulary", "vocabulary", "cache_memory"), strict=True):
        assert (output.status, cause in output.error) == (RequestStatus.FAILED, True)
    assert [good.generated_tokens] == alone(baseline, [[5]])
    assert "4 of 5 requests failed" in caplog.text
    assert model.generate_batch([]) == {}
    assert tokens_of(model.generate_batch(torch.tensor([[5], [6]]), max_new_tokens=0)) == [[], []]
    for inputs in (["a text"], [5, 6], [[1.0]]):
        with pytest.raises(kvpass.KVPassError, match="list of token ids"):
            model.generate_batch(inputs)


def test_with_no_limit_a_reply_fails_once_it_has_filled_the_cache():
    model = kvpass.optimize(tiny.model(), cache_memory=2 * tiny.BLOCK_BYTES)
    [output] = model.generate_batch([tiny.text(120)]).values()
    assert (len(output.generated_tokens), "Set max_new_tokens" in output.error) == (9, True)


def test_prompts_share_a_prefix_only_under_one_salt():
    model = kvpass.optimize(tiny.model(), strict=True)
    reused = []
    for salt in ("a", "b", None, "a"):
        model.generate_batch([PROMPTS[3]], max_new_tokens=1, cache_salt=salt)
        reused.append(kvpass.report(model).last.reused_tokens)
    assert reused == [0, 0, 0, 129]


def test_after_ctrl_c_no_kv_is_held_and_the_next_call_is_right(monkeypatch):
    model, baseline = tiny.pair(options=STRICT)
    choose = Completion.choose

    def interrupted(job, logits):
        if len(job.tokens) == 3:
            raise KeyboardInterrupt
        return choose(job, logits)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Completion, "choose", interrupted)
        model.generate_batch(PROMPTS, max_new_tokens=6)
    assert model.generate.batcher(1).budget.held_bytes == 0
    assert tokens_of(model.generate_batch(PROMPTS, max_new_tokens=6)) == alone(baseline, PROMPTS)


def test_it_follows_copies_edits_adapters_and_restore():
    model, baseline = tiny.pair(options=STRICT)
    before = alone(baseline, PROMPTS)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_dropout=0.5)
    adapted = []
    for made in (model, baseline):
        made.lm_head.weight.data.neg_()
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(made, lora))
    with torch.autocast("cpu"):
        outputs = adapted[0].generate_batch(PROMPTS, max_new_tokens=6)
    assert tokens_of(outputs) == alone(adapted[1].eval(), PROMPTS) != before
    for made in copies:
        assert tokens_of(made.generate_batch(PROMPTS, max_new_tokens=6)) == before
        assert kvpass.report(made).last.accelerated
    assert not vars(kvpass.restore(model)).keys() & {"generate_batch", "init_continuous_batching"}


def test_every_field_of_the_batching_config_is_known():
    assert {field.name for field in dataclasses.fields(ContinuousBatchingConfig)} <= settings.KNOWN


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_an_unknown_setting_falls_back_aloud_and_the_model_is_accelerated_afterwards(monkeypatch, attention):
    monkeypatch.setattr(settings, "KNOWN", settings.KNOWN - {"seed"})
    model, baseline = tiny.pair(attn_implementation=attention)
    with pytest.warns(kvpass.FallbackWarning, match="sets seed") as warned:
        outputs = model.generate_batch(PROMPTS, None, small(seed=1), max_new_tokens=6)
    assert tokens_of(outputs) == alone(baseline, PROMPTS)
    report = kvpass.report(model)
    assert (len(warned), len(report.fallbacks), report.last.accelerated) == (1, 1, False)
    tiny.assert_parity(model, baseline, tiny.prompts(9))
    with pytest.raises(kvpass.KVPassError, match="sets seed"):
        kvpass.optimize(model, strict=True).generate_batch(PROMPTS, None, small(seed=1))


def test_a_request_that_the_engine_declines_runs_on_the_original_code():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model, baseline = tiny.pair(rope_parameters=rope, max_position_embeddings=100)
    with pytest.warns(kvpass.FallbackWarning, match="that request runs on the original code"):
        assert tokens_of(model.generate_batch(PROMPTS, max_new_tokens=6)) == alone(baseline, PROMPTS)
    strict = kvpass.optimize(tiny.model(rope_parameters=rope, max_position_embeddings=100), strict=True)
    with pytest.raises(kvpass.KVPassError, match="strict=True"):
        strict.generate_batch(PROMPTS, max_new_tokens=6)


def test_a_paged_generate_call_leaves_nothing_in_the_unsalted_cache():
    model = kvpass.optimize(tiny.model())
    model.generation_config.continuous_batching_config = small()
    with pytest.warns(kvpass.FallbackWarning, match="paged"):
        model.generate(
            torch.tensor(PROMPTS[:1]), cache_implementation="paged", max_new_tokens=2, cache_salt="a"
        )
    model.generate_batch(PROMPTS[:1], max_new_tokens=1)
    assert kvpass.report(model).last.reused_tokens == 0
