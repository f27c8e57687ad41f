"""A model that is trained between calls: new values are bound, and nothing is captured again."""

import copy
import gc
import inspect
from types import MethodType

import datasets
import hybrids
import peft
import pytest
import torch
import transformers
import trl

import kvpass
from kvpass.compiler import compile as compiler

import tiny

INPUTS, SHORT = tiny.prompts(70, 5), {"max_new_tokens": 3}


@pytest.fixture
def recordings(monkeypatch):
    seen, record = [], compiler.record
    monkeypatch.setattr(compiler, "record", lambda model: seen.append(1) or record(model))
    return seen


def adapted(model, **settings):
    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **settings)
    )


CHECKPOINTING = "activation_checkpointing" if tiny.IS_RECENT else "gradient_checkpointing"
MODELS = {
    "lora": lambda: adapted(tiny.model()),
    "weights that begin as bf16 values": lambda: tiny.model("gemma2").bfloat16().float(),
    "turned matrices and learned positions": lambda: tiny.model(
        "gpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
    ),
    "recurrent layers": lambda: hybrids.model("qwen3_5_text"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_optimizer_steps_and_switches_of_mode_capture_nothing(kind, recordings, cheap_nodes, tmp_path):
    baseline = MODELS[kind]().eval()
    optimized = kvpass.optimize(copy.deepcopy(baseline), strict=True, cache_dir=tmp_path)
    optimizers = [torch.optim.AdamW(m.parameters(), 0.02, fused=True) for m in (optimized, baseline)]
    for step in range(5):
        for model, optimizer in zip((optimized, baseline), optimizers, strict=True):
            getattr(model.train(), f"{CHECKPOINTING}_enable")()
            model(**INPUTS, labels=INPUTS["input_ids"], use_cache=False).loss.backward()
            optimizer.step(), optimizer.zero_grad()
            getattr(model.train(step % 2 == 0), f"{CHECKPOINTING}_disable")()
        # The first steps show each mode once, and fill what began as zeros.
        recordings.clear()
        tiny.assert_parity(optimized, baseline, tiny.batch([[3, 4] * 35]))
        assert tiny.reuse_of(optimized).tokens == 0 and (step < 2 or not recordings)
    assert all(map(torch.equal, optimized.parameters(), baseline.parameters()))
    kvpass.cache(optimized).flush()
    later = kvpass.optimize(baseline, cache_dir=tmp_path)
    assert torch.equal(*(tiny.logits(model, tiny.batch([[3, 4] * 35])) for model in (optimized, later)))
    assert tiny.reuse_of(later).disk_tokens >= 64


def test_a_new_adapters_first_step_needs_no_second_self_check(recordings):
    model = kvpass.optimize(adapted(tiny.model()), strict=True)
    before = tiny.logits(model, INPUTS)
    recordings.clear()
    model(**INPUTS, labels=INPUTS["input_ids"]).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not torch.equal(tiny.logits(model, INPUTS), before) and not recordings


def test_a_garbage_collectors_callback_is_not_taken_for_the_models_code(recordings, request):
    model, collections = kvpass.optimize(tiny.model(), strict=True), []
    gc.callbacks.append(lambda phase, _: collections.append(phase))
    request.addfinalizer(gc.callbacks.pop)
    model.train().generate(**INPUTS, **SHORT)
    recordings.clear(), gc.collect()
    model.generate(**INPUTS, **SHORT)
    assert not recordings


def test_dropout_falls_back_only_while_it_is_active(recordings):
    model = kvpass.optimize(tiny.model(attention_dropout=0.5))
    with pytest.warns(kvpass.FallbackWarning, match="dropout"):
        for _ in range(2):
            recordings.clear()
            for trains in (False, True):
                model.train(trains).generate(**INPUTS, **SHORT)
                assert kvpass.report(model).last.accelerated is not trains
    model.eval().generate(**INPUTS, **SHORT)
    assert not recordings and kvpass.report(model).last.reused_tokens and not kvpass.report(model).fallbacks


def test_the_forward_that_accelerate_leaves_when_it_unwraps_is_no_patch():
    optimized, baseline = tiny.pair(options={"strict": True})
    optimized.forward = MethodType(inspect.unwrap(type(optimized).forward), optimized)
    tiny.assert_parity(optimized, baseline, INPUTS, **SHORT)


def test_a_cache_from_before_a_step_is_not_taken_for_the_models_own():
    model = kvpass.optimize(tiny.model(), strict=True)
    output = tiny.detailed(model, tiny.prompts(9), **SHORT)
    model.lm_head.weight.data.mul_(2)
    with pytest.raises(kvpass.KVPassError, match="not as this optimized model left them"):
        model.generate(output.sequences, past_key_values=tiny.cache_of(output), **SHORT)


def settings_for(folder, **more):
    return {
        "output_dir": folder,
        "report_to": [],
        "use_cpu": True,
        "save_strategy": "no",
        "disable_tqdm": True,
    } | more


@pytest.mark.parametrize(("has_lora", "is_mixed"), [(False, False), (True, False), (False, True)])
def test_grpo_needs_no_other_change(has_lora, is_mixed, tmp_path, recordings):
    folder, runs = tiny.saved_for_chat(tmp_path / "model"), []
    data = datasets.Dataset.from_dict(
        {"prompt": [f"Count up from {n}, and do not stop:" * 2 for n in range(8)]}
    )
    for optimizes in (False, True)[is_mixed:]:
        model, completions, counts = transformers.AutoModelForCausalLM.from_pretrained(folder), [], []

        def reward(completion_ids, seen=completions, counts=counts, **_):
            seen.extend(completion_ids), counts.append(len(recordings))
            return [float(sum(ids) % 7) for ids in completion_ids]

        sizes = {
            "num_generations": 4,
            "per_device_train_batch_size": 8,
            "max_completion_length": 6,
            "max_steps": 4,
        }
        settings = settings_for(tmp_path, bf16=is_mixed, beta=0.1, learning_rate=1e-3, **sizes)
        transformers.set_seed(0)
        trl.GRPOTrainer(
            kvpass.optimize(model, strict=True) if optimizes else model,
            reward,
            trl.GRPOConfig(**settings, gradient_checkpointing=True),
            data,
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if has_lora else None,
        ).train()
        runs.append(completions)
    last = kvpass.report(model).last
    assert last.accelerated and last.reused_tokens > 0.7 * last.prompt_tokens and counts[1] == counts[-1]
    assert len(runs[0]) == 32 and runs[0] == runs[-1]


def test_a_trainer_generates_and_scores_in_its_evaluation(tmp_path):
    ids, results = tiny.prompts(*[12] * 4)["input_ids"].tolist(), []
    data = datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * 12] * 4, "labels": ids})
    settings = settings_for(tmp_path, predict_with_generate=True, generation_max_length=16, max_steps=2)
    for model in tiny.pair(options={"strict": True}):
        arguments = transformers.Seq2SeqTrainingArguments(**settings, learning_rate=0.01)
        (trainer := transformers.Seq2SeqTrainer(model, arguments, train_dataset=data)).train()
        results.append(trainer.predict(data))
    assert (results[0].predictions == results[1].predictions).all()
    assert results[0].metrics["test_loss"] == pytest.approx(results[1].metrics["test_loss"], abs=1e-4)
