import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import kvpass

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


def test_load_does_not_leave_out_an_adapter_that_transformers_would_apply(tmp_path):
    tiny.saved(base := tiny.model(), tmp_path)
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(base, settings).save_pretrained(tmp_path)
    assert "lora_A" in str(AutoModelForCausalLM.from_pretrained(tmp_path))
    with pytest.raises(kvpass.KVPassError, match="holds an adapter"):
        kvpass.load(tmp_path)
