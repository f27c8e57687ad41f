"""Promise 3: what cannot be served runs on the original code, with one warning that names the cause."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode
from transformers import AttentionInterface, AttentionMaskInterface, StaticCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import kvpass
from kvpass.kernels import ops
from kvpass.kernels.cpu import program

import tiny

INPUTS = tiny.prompts(9, 5)


@contextlib.contextmanager
def warns_once(model, cause):
    with pytest.warns(kvpass.FallbackWarning) as caught:
        yield
    (warning,) = (w for w in caught if w.category is kvpass.FallbackWarning)
    (reason,) = kvpass.report(model).fallbacks
    assert cause in reason and reason in str(warning.message)
    assert Path(warning.filename).is_relative_to(Path(tiny.__file__).parent)


CALLS = {
    "assistant_ensemble_weight": lambda model: (
        tiny.prompts(9) | {"assistant_model": tiny.model(seed=1), "assistant_ensemble_weight": 0.5}
    ),
    "past_key_values": lambda model: INPUTS | {"past_key_values": StaticCache(model.config, 20)},
    "position_ids": lambda model: INPUTS | {"position_ids": torch.arange(5, 14).expand(2, -1)},
    "output_hidden_states": lambda model: INPUTS | {"output_hidden_states": True},
    "custom_generate": lambda model: INPUTS | {"custom_generate": type(model)._sample},
    "not a 0 or 1": lambda model: INPUTS | {"attention_mask": 2 * INPUTS["attention_mask"]},
}


@pytest.mark.parametrize("cause", CALLS)
def test_a_call_that_is_not_served_falls_back_and_the_next_is_fast_again(cause):
    optimized, baseline = tiny.pair()
    with warns_once(optimized, cause):
        for _ in range(2):
            ours, theirs = (
                model.generate(**CALLS[cause](model), max_new_tokens=5) for model in (optimized, baseline)
            )
            assert torch.equal(ours, theirs)
    last = kvpass.report(optimized).last
    assert not last.accelerated and last.new_tokens == 5 * len(ours)
    tiny.assert_parity(optimized, baseline, INPUTS)


@pytest.mark.parametrize("cause", CALLS)
def test_strict_raises_instead(cause):
    optimized, baseline = tiny.pair(options={"strict": True})
    with pytest.raises(kvpass.KVPassError, match=cause):
        optimized.generate(**CALLS[cause](optimized), max_new_tokens=5)
    tiny.assert_parity(optimized, baseline, INPUTS)


def test_a_streamer_gets_the_prompt_once_when_a_call_falls_back_late():
    optimized, baseline = tiny.pair()
    seen = {optimized: [], baseline: []}
    with warns_once(optimized, "not a 0 or 1"):
        for model, calls in seen.items():
            streamer = type("Streamer", (), {"put": calls.append, "end": lambda self: None})()
            model.generate(**CALLS["not a 0 or 1"](model), max_new_tokens=3, streamer=streamer)
    assert [t.tolist() for t in seen[optimized]] == [t.tolist() for t in seen[baseline]]


def test_holes_in_the_mask_fall_back_only_under_a_window():
    inputs = tiny.prompts(12)
    inputs["attention_mask"][0, 6:9] = 0
    tiny.assert_parity(*tiny.pair(), inputs)
    optimized, baseline = tiny.pair("mistral", sliding_window=5)
    with warns_once(optimized, "holes"):
        tiny.assert_parity(optimized, baseline, inputs, accelerated=False)


def test_autocast_changes_no_bit():
    optimized, cold = tiny.warm_and_cold(options={"backend": "torch"})
    with torch.autocast("cpu"):
        logits = tiny.logits(optimized, INPUTS)
    assert torch.equal(logits, tiny.logits(cold, INPUTS))


def test_guidance_is_served_and_its_second_pass_is_named():
    optimized, baseline = tiny.pair()
    with warns_once(optimized, "guidance_scale"):
        tiny.assert_parity(optimized, baseline, tiny.prompts(9), guidance_scale=2.0)


def test_token_type_ids_fall_back_and_leave_no_kv():
    optimized, baseline = tiny.pair("gpt2")
    inputs = tiny.prompts(70)
    with warns_once(optimized, "token_type_ids"):
        typed = inputs | {"token_type_ids": torch.ones_like(inputs["input_ids"])}
        tiny.assert_parity(optimized, baseline, typed, accelerated=False)
    tiny.assert_parity(optimized, baseline, inputs)
    assert kvpass.report(optimized).last.reused_tokens == 0


@pytest.mark.parametrize("from_length", [1, 6], ids=["in the prompt", "in the reply"])
def test_a_class_whose_generate_changes_the_inputs_falls_back(from_length):
    plain = tiny.model("gpt2")

    class Shifted(type(plain)):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
            return inputs | {"position_ids": inputs["position_ids"] + 2 * (input_ids.shape[1] >= from_length)}

    plain.__class__ = Shifted
    with pytest.raises(kvpass.KVPassError, match="its generate gives forward other inputs"):
        kvpass.optimize(plain, strict=True)


@pytest.mark.parametrize(
    "index", [(slice(None), slice(8), slice(32)), (slice(None), slice(-64, None)), (..., slice(9, None), 0)]
)
def test_a_slice_of_more_tokens_than_were_traced_falls_back(index):
    class Doubling(torch.nn.Module):
        def forward(self, x):
            y = x.clone()
            y[index] *= 2
            return y

    baseline = tiny.model()
    baseline.model.layers[0].mlp = Doubling()
    with pytest.raises(kvpass.KVPassError, match="picks tokens by their place"):
        kvpass.optimize(baseline, strict=True)


def test_dynamic_rope_is_served_up_to_its_switch():
    rope = {"rope_type": "dynamic", "factor": 4.0}
    optimized, baseline = tiny.pair(rope_parameters=rope, max_position_embeddings=32)
    limit = 31  # at exactly its maximum, it keeps the frequencies of the call before
    tiny.assert_parity(optimized, baseline, tiny.prompts(20), max_new_tokens=limit - 19)
    with warns_once(optimized, f"may pass {limit} tokens"):
        for new in (limit - 18, 30):
            tiny.assert_parity(optimized, baseline, tiny.prompts(20), accelerated=False, max_new_tokens=new)
    tiny.assert_parity(optimized, baseline, tiny.prompts(20), max_new_tokens=limit - 19)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("llama", {"is_causal": False}, "not causal"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("llama", {"sliding_window": 4}, "cache keeps fewer keys"),
        ("llama", {"dtype": torch.float64}, "fp32, bf16 or fp16"),
    ],
)
def test_a_model_that_cannot_be_compiled_keeps_working(kind, settings, cause):
    baseline = tiny.model(kind, **settings)
    model = copy.deepcopy(baseline)
    with pytest.raises(kvpass.KVPassError, match="strict=True"):
        kvpass.optimize(model, strict=True)
    assert "generate" not in vars(model)
    with warns_once(model, cause):
        tiny.assert_parity(kvpass.optimize(model), baseline, INPUTS, accelerated=False)
    assert kvpass.report(model).backend == "transformers"


class Odd(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def fails_when_recorded(x):
    if _get_current_dispatch_mode():
        raise ZeroDivisionError("an unlucky line")
    return x


@pytest.mark.parametrize(
    ("function", "hidden"),
    [
        (lambda x: x.cummax(1).values, "aten.cummax"),
        (lambda x: x - x.mean(1, keepdim=True), "aten.slice"),
        (lambda x: x * len(x.nonzero()), "aten.nonzero"),
        (fails_when_recorded, "ZeroDivisionError: an unlucky line"),
        (torch.erf, "aten.erf"),
    ],
    ids=["in a pass", "rewritten first", "in capture", "an error", "no kernel"],
)
def test_a_fallback_names_the_part_the_cost_and_a_remedy_and_only_debug_output_names_ops(
    function, hidden, monkeypatch, capsys
):
    model = tiny.model()
    model.model.layers[1].mlp.act_fn = Odd(function)
    with pytest.raises(kvpass.KVPassError, match="strict=True") as refusal:
        kvpass.optimize(model, strict=True)
    assert hidden not in capsys.readouterr().err
    monkeypatch.setenv("KVPASS_DEBUG", "fallbacks")
    with warns_once(model, ", so "):
        kvpass.optimize(model)
    assert hidden in capsys.readouterr().err
    cost = (
        "that part alone runs on torch"
        if function is torch.erf
        else "no prefix reuse, drafts, weights= or kv="
    )
    for text in (str(refusal.value), *kvpass.report(model).fallbacks):
        assert (
            "model.layers.1.mlp.act_fn (Odd) is not served" in text and cost in text and "report it" in text
        )
        assert "aten" not in text and "Error" not in text


@pytest.mark.parametrize("backend", tiny.NATIVE_BACKENDS)
def test_an_op_with_no_kernel_runs_on_torch_between_native_stretches(backend):
    baseline = tiny.model(hidden_act="laplace")
    model = copy.deepcopy(baseline)
    with warns_once(model, "model.layers.0.mlp.act_fn (LaplaceActivation) is not served and that part alone"):
        kvpass.optimize(model, backend=backend)
    tiny.assert_parity(model, baseline, tiny.prompts(40, 3), prefill_chunk_size=16)


@pytest.mark.parametrize(("kind", "settings"), [("gpt2", {}), ("llama", {"attention_dropout": 0.5})])
def test_dropout_falls_back_with_the_baselines_draws_until_eval(kind, settings):
    optimized, baseline = tiny.pair(kind, **settings)
    texts = []
    with warns_once(optimized, "model.eval()"):
        for model in (optimized, baseline):
            torch.manual_seed(1)
            texts.append(model.train().generate(**INPUTS, max_new_tokens=5))
    assert torch.equal(*texts)
    tiny.assert_parity(optimized.eval(), baseline.eval(), INPUTS)
    assert kvpass.report(optimized).fallbacks == []


def test_training_mode_without_dropout_is_served():
    optimized, baseline = tiny.pair()
    tiny.assert_parity(optimized.train(), baseline.train(), INPUTS)


def test_a_hook_added_later_is_called_until_it_is_removed():
    optimized, baseline = tiny.pair()
    handles = [
        m.model.layers[0].mlp.register_forward_hook(lambda _, x, y: y * 2) for m in (optimized, baseline)
    ]
    with warns_once(optimized, "'model.layers.0.mlp' has a forward hook"):
        tiny.assert_parity(optimized, baseline, INPUTS, accelerated=False)
    for handle in handles:
        handle.remove()
    tiny.assert_parity(optimized, baseline, INPUTS)


def test_a_global_hook_falls_back():
    optimized, baseline = tiny.pair()
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        warns_once(optimized, "global"),
    ):
        tiny.assert_parity(optimized, baseline, INPUTS, accelerated=False)


def test_a_replaced_forward_falls_back():
    optimized, baseline = tiny.pair()
    for model in (optimized, baseline):
        model.model.layers[1].mlp.forward = torch.zeros_like
    with warns_once(optimized, "forward replaced"):
        tiny.assert_parity(optimized, baseline, INPUTS, accelerated=False)


def test_a_class_patched_later_is_compiled_again(monkeypatch):
    optimized, baseline = tiny.pair()
    monkeypatch.setattr(
        type(baseline.model.layers[0].mlp), "forward", lambda self, x: self.down_proj(self.up_proj(x))
    )
    tiny.assert_parity(optimized, baseline, INPUTS)


def test_the_users_own_attention_function_is_not_replaced():
    AttentionInterface.register("users_own", sdpa_attention_forward)
    AttentionMaskInterface.register("users_own", sdpa_mask)
    model = tiny.model(attn_implementation="users_own")
    with warns_once(model, "custom attention 'users_own'"):
        kvpass.optimize(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_catches_a_miscompiled_model(monkeypatch, dtype):
    attend = program.KERNELS[ops.Attend]
    monkeypatch.setitem(program.KERNELS, ops.Attend, lambda op, out: attend(ops.changed(op, cos=None), out))
    baseline = tiny.model(dtype=dtype)
    model = copy.deepcopy(baseline)
    with warns_once(model, "self-check"):
        tiny.assert_parity(kvpass.optimize(model), baseline, INPUTS, accelerated=False)


def test_the_hook_that_gradient_checkpointing_leaves_is_no_obstacle():
    baseline = tiny.model()
    baseline.enable_input_require_grads()
    tiny.assert_parity(kvpass.optimize(copy.deepcopy(baseline), strict=True), baseline, INPUTS)


def test_a_misspelt_argument_is_transformers_error_and_no_fallback():
    optimized, _ = tiny.pair(options={"strict": True})
    with pytest.raises(ValueError, match="max_new_token"):
        optimized.generate(**INPUTS, max_new_token=5)
    assert kvpass.report(optimized).fallbacks == []


def test_a_warning_points_at_the_callers_line():
    optimized, _ = tiny.pair()
    with pytest.warns(kvpass.FallbackWarning) as caught:
        optimized.generate(**INPUTS, output_hidden_states=True, max_new_tokens=2)
        optimized.generate(**CALLS["not a 0 or 1"](optimized), max_new_tokens=2)
    assert [w.filename for w in caught if w.category is kvpass.FallbackWarning] == [__file__] * 2


def test_a_cache_with_a_layout_of_its_own_is_only_ever_returned_by_the_original():
    optimized, baseline = tiny.pair("diffllama")
    tiny.assert_parity(optimized, baseline, INPUTS, use_cache=False)
    with pytest.warns(kvpass.FallbackWarning, match="layout of its own"):
        tiny.assert_parity(optimized, baseline, INPUTS, accelerated=False)
