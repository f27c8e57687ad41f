from contextlib import nullcontext

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import kvpass
from kvpass.runtime.batching.batcher import Job

import tiny


def with_adapters():
    def lora(*targets):
        return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False)

    model = peft.get_peft_model(tiny.model(), lora("q_proj", "v_proj", "up_proj"))
    model.add_adapter("other", lora("k_proj"))
    return model.eval()


def test_a_lora_model_follows_its_adapters_as_they_are_switched_disabled_and_merged():
    optimized, baseline = kvpass.optimize(with_adapters(), strict=True), with_adapters()
    inputs = tiny.prompts(9, 4)
    first = tiny.logits(optimized, inputs)
    tiny.assert_parity(optimized, baseline, inputs)
    with optimized.disable_adapter(), baseline.disable_adapter():
        tiny.assert_parity(optimized, baseline, inputs)
    for change in (lambda model: model.set_adapter("other"), lambda model: model.merge_adapter()):
        change(optimized)
        change(baseline)
        tiny.assert_parity(optimized, baseline, inputs)
        assert not torch.equal(tiny.logits(optimized, inputs), first)


def test_an_adapter_that_is_loaded_again_under_its_old_name_reuses_no_kv(tmp_path):
    optimized, baseline = kvpass.optimize(with_adapters(), strict=True), with_adapters()
    tiny.assert_parity(optimized, baseline, tiny.prompts(70))
    with torch.no_grad():
        for name, parameter in baseline.named_parameters():
            parameter *= -1 if "lora_B" in name else 1
    baseline.save_pretrained(tmp_path)
    optimized.load_adapter(tmp_path, "default")
    tiny.assert_parity(optimized, baseline, tiny.prompts(70))
    assert kvpass.report(optimized).last.reused_tokens == 0


def test_each_adapter_keeps_its_own_kv_within_one_budget(captures):
    limit, prompt = 8 * tiny.BLOCK_BYTES, tiny.prompts(70)
    optimized, baseline = kvpass.optimize(with_adapters(), strict=True, cache_memory=limit), with_adapters()
    for turn, name in enumerate(["default", "other"] * 2):
        optimized.set_adapter(name), baseline.set_adapter(name)
        tiny.assert_parity(optimized, baseline, prompt)
        assert tiny.reuse_of(optimized).tokens == 69 * (turn > 1)
    tiny.assert_parity(optimized, baseline, tiny.prompts(480, seed=1))
    assert len(captures) == 2 and kvpass.cache(optimized).stats().memory_bytes <= limit
    kvpass.cache(optimized).clear()
    assert not any(
        engine.lookup.cache.budget.used_bytes for engine in optimized.get_base_model().generate.engines
    )


def test_an_idle_adapters_engine_follows_a_change_too():
    optimized, baseline = kvpass.optimize(with_adapters(), strict=True), with_adapters()
    for name in ["default", "other", "default"]:
        for model in (optimized, baseline):
            model.set_adapter(name)
            if name == "other":
                model.get_base_model().model.layers[0].mlp.up_proj.lora_B["default"].weight.data.mul_(-2)
        tiny.assert_parity(optimized, baseline, tiny.prompts(70))


def saved_adapter(base, folder, seed=0, rows=None, **settings):
    torch.manual_seed(seed)
    (model := AutoModelForCausalLM.from_pretrained(base)).resize_token_embeddings(rows, mean_resizing=False)
    settings = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture
def base(tmp_path):
    return tiny.saved(tiny.model(), tmp_path / "base")


def test_load_reads_an_adapter_alone_beside_its_base_or_as_an_argument(base, tmp_path):
    baseline = saved_adapter(base, tmp_path / "adapter", modules_to_save=["norm"])
    state = torch.get_rng_state()
    loaded = [kvpass.load(tmp_path / "adapter", strict=True), kvpass.load(base, adapter=tmp_path / "adapter")]
    assert torch.equal(torch.get_rng_state(), state)
    rounded, _ = kvpass.load(tmp_path / "adapter", weights="int8", strict=True)
    baseline.save_pretrained(base)
    for model, tokenizer in [*loaded, kvpass.load(base)]:
        tiny.assert_parity(model, baseline, tiny.prompts(9), max_new_tokens=2)
        assert len(tokenizer) == tiny.VOCABULARY
    tiny.assert_near(rounded, baseline, 0.1)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (
            {"intermediate_size": 80},
            r"layers.0.mlp.down_proj.lora_A.weight' has the shape \[8, 96\], but the model needs",
        ),
        ({"num_hidden_layers": 1}, "layers.1.mlp.down_proj.lora_A.weight' has no place"),
        ({"num_hidden_layers": 3}, "layers.2.mlp.down_proj.lora_A.weight' is missing"),
    ],
)
def test_an_adapter_for_another_base_is_refused_with_the_first_tensor_that_does_not_fit(
    base, tmp_path, other, named
):
    saved_adapter(base, tmp_path / "adapter")
    with pytest.raises(kvpass.KVPassError, match=named):
        kvpass.load(tiny.saved(tiny.model(**other), tmp_path / "other"), adapter=tmp_path / "adapter")


def test_an_adapter_that_cannot_be_read_names_the_cause(base, tmp_path):
    saved_adapter(base, folder := tmp_path / "adapter")
    base.rename(moved := tmp_path / "moved")
    with pytest.raises(kvpass.KVPassError, match="pass the adapter as adapter="):
        kvpass.load(folder)
    (weights := folder / "adapter_model.safetensors").write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(kvpass.KVPassError, match="cannot be read"):
        kvpass.load(moved, adapter=folder)
    weights.rename(folder / "adapter_model.bin")
    with pytest.raises(kvpass.KVPassError, match="no pickled weights"):
        kvpass.load(moved, adapter=folder)


def _other_embeddings(model):
    model.get_input_embeddings().weight.data.mul_(-1)


CHANGING = {
    "pissa": ({"init_lora_weights": "pissa"}, None),
    "olora": ({"init_lora_weights": "olora"}, None),
    "trained embeddings": ({}, _other_embeddings),
    "copies": ({"modules_to_save": ["embed_tokens", "lm_head"], "rows": 140}, None),
    "added tokens": ({}, lambda model: model.resize_token_embeddings(140, mean_resizing=False)),
}


@pytest.mark.parametrize("kind", CHANGING)
def test_an_adapter_that_changes_its_base_changes_no_other_load(base, tmp_path, kind):
    plain, (settings, change) = saved_adapter(base, tmp_path / "plain"), CHANGING[kind]
    baseline = saved_adapter(base, folder := tmp_path / "changing", **settings)
    if change:
        change(baseline), baseline.save_pretrained(folder, save_embedding_layers=True)
    for name, expected in (("plain", plain), ("changing", baseline), ("plain", plain)):
        tiny.assert_near(kvpass.load(tmp_path / name, weights="int8", strict=True)[0], expected, 0.1)
    with pytest.raises(kvpass.KVPassError, match="changing changes its base"):
        kvpass.load(base, adapter={"a": tmp_path / "plain", "b": folder})


def test_adapters_with_and_without_copies_of_modules_are_switched(base, tmp_path):
    baselines = {
        "a": saved_adapter(base, tmp_path / "a"),
        "b": saved_adapter(base, tmp_path / "b", modules_to_save=["lm_head"]),
    }
    baselines["a"].save_pretrained(tmp_path / "a", save_embedding_layers=True)  # as the base has them
    baselines["b"].lm_head.modules_to_save["default"].weight.data.mul_(-1)
    baselines["b"].save_pretrained(tmp_path / "b")
    model, _ = kvpass.load(base, adapter={name: tmp_path / name for name in "ab"}, strict=True)
    with (tmp_path / "a" / "adapter_model.safetensors").open("r+b") as file:
        file.seek(-999, 2), file.write(bytes(999))
    for name in "aba":
        model.set_adapter(name)
        tiny.assert_parity(model, baselines[name], tiny.prompts(9), max_new_tokens=2)


def test_an_adapter_that_only_pefts_wrapper_applies_is_refused(base, tmp_path):
    saved_adapter(base, tmp_path / "adapter", alora_invocation_tokens=[5, 6], task_type="CAUSAL_LM")
    with pytest.raises(kvpass.KVPassError, match="PeftModel"):
        kvpass.load(tmp_path / "adapter")


class Greedy(Job):
    def __init__(self, prompt, adapter):
        super().__init__(prompt, 5, adapter=adapter)
        self.logits = []

    def choose(self, logits):
        self.logits.append(logits.clone())
        return int(logits.argmax()) if len(self.logits) < self.max_tokens else None

    def end(self, error):
        assert error is None


def logits_of(batcher, prompt, adapters):
    batcher.waiting.extend(jobs := [Greedy(prompt, adapter) for adapter in adapters])
    while any(batcher.load):
        batcher.advance()
    return [torch.stack(job.logits) for job in jobs]


@pytest.mark.parametrize(
    "third", [{"use_rslora": True}, {"use_dora": True}], ids=["in one step", "one at a time"]
)
def test_requests_for_several_adapters_are_each_answered_as_alone(base, tmp_path, third, cheap_nodes):
    settings = {"a": {"r": 4}, "b": {"target_modules": "all-linear", "lora_alpha": 3}, "c": third}
    baselines = [
        saved_adapter(base, tmp_path / name, seed, **own) for seed, (name, own) in enumerate(settings.items())
    ]
    model, _ = kvpass.load(base, adapter={name: tmp_path / name for name in settings})
    with (
        pytest.warns(kvpass.FallbackWarning, match="one at a time") if "use_dora" in third else nullcontext()
    ):
        batcher = model.generate.batcher(8, adapters=[*settings])
    prompt, names = [3, 4] * 35, [*settings, None]
    together = logits_of(batcher, prompt, names)
    assert batcher.max_running == (1 if "use_dora" in third else 8)
    for name, logits, baseline in zip(names, together, [*baselines, tiny.model()], strict=True):
        torch.testing.assert_close(logits, tiny.answer(baseline, prompt, 5)[1], rtol=0, atol=1e-3)
        assert torch.equal(logits, *logits_of(batcher, prompt, [name]))
