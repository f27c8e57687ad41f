"""`weights="int8"` and `"int4"`."""

import copy
import functools
import gc
import pickle
import weakref

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import kvpass
from kvpass.weights.packed_tensor import PackedTensor, format_of

import tiny

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.05}


def rounded(weights="int4", kind="llama", dtype=torch.float32, options=None, **overrides):
    return tiny.pair(kind, dtype, {"weights": weights, "strict": True} | (options or {}), **WIDE | overrides)


def values_of(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def assert_holds(model, values):
    assert all(torch.equal(p, values[name]) for name, p in model.named_parameters())


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2", "phi3", "gpt2", "opt"])
@pytest.mark.parametrize(("weights", "error", "size"), [("int8", 0.03, 0.3), ("int4", 0.25, 0.18)])
def test_rounded_weights_are_small_and_close(kind, weights, error, size):
    optimized, baseline = rounded(weights, kind, max_position_embeddings=48)
    tiny.assert_near(optimized, baseline, error)
    assert kvpass.report(optimized).weight_bytes < (size + 0.03) * sum(
        p.nbytes for p in baseline.parameters()
    )
    # Its own forward runs on the unpacked values, so only the activations' rounding is between them.
    tiny.assert_near(optimized, optimized, 0.02)


@pytest.mark.parametrize("backend", tiny.BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_odd_sizes_work_on_every_backend(backend, dtype):
    optimized, baseline = rounded("int8", "phi3", dtype, {"backend": backend}, **tiny.ODD)
    tiny.assert_near(optimized, baseline, 0.04)


@pytest.mark.parametrize("kv", [None, "int4"])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_logits_do_not_depend_on_hits_neighbours_chunks_drafts_or_threads(weights, kv):
    prompt = tiny.text(150)
    plain, _ = rounded(weights, options={"kv": kv, "reuse": "off", "speculate": "off"})
    _, expected = tiny.answer(plain, prompt, 8)
    torch.set_num_threads(3)
    model, _ = rounded(weights, options={"kv": kv})
    for settings in ({"prefill_chunk_size": 7}, {}):
        assert torch.equal(tiny.answer(model, prompt, 8, **settings)[1], expected)
    assert kvpass.report(model).last.reused_tokens
    assert torch.equal(
        tiny.logits(model, tiny.batch([tiny.text(9, 1), prompt]), max_new_tokens=8)[1], expected
    )


def test_an_outlier_channel_costs_little():
    model = tiny.model(**WIDE)
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[5] *= 300
        layer.mlp.gate_proj.weight.data[:, 5] /= 300
        layer.mlp.up_proj.weight.data[:, 5] /= 300
    tiny.assert_near(kvpass.optimize(copy.deepcopy(model), weights="int8"), model, 0.03)


def test_the_head_and_narrow_matrices_keep_more_bits_and_stay_tied():
    model, _ = rounded(tie_word_embeddings=True)
    attention = model.model.layers[0].self_attn
    assert [format_of(m.weight).bits for m in (model.lm_head, attention.v_proj, attention.q_proj)] == [
        6,
        6,
        4,
    ]
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_originals_are_freed_and_nothing_is_drawn():
    model = tiny.model(**WIDE)
    original, state = weakref.ref(model.lm_head.weight), torch.get_rng_state()
    kvpass.optimize(kvpass.optimize(model), weights="int4")
    gc.collect()
    assert original() is None and torch.equal(torch.get_rng_state(), state)


def test_weights_are_never_rounded_twice_or_to_more_bits():
    model, _ = rounded()
    before = values_of(model)
    for options in ({"weights": "int4"}, {"weights": "int8"}, {}):
        assert_holds(kvpass.optimize(model, **options), before)
    narrowed = kvpass.optimize(rounded("int8")[0], weights="int4")
    assert kvpass.report(narrowed).weight_bytes == kvpass.report(model).weight_bytes


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_restore_and_save_pretrained_leave_the_rounded_values(kind, tmp_path):
    model, _ = rounded(kind=kind, tie_word_embeddings=True)
    values = values_of(model)
    model.save_pretrained(tmp_path)
    assert_holds(AutoModelForCausalLM.from_pretrained(tmp_path), values)
    assert_holds(kvpass.restore(model), values)
    assert all(type(p) is torch.nn.Parameter and p.requires_grad for p in model.parameters())
    assert (
        "save_pretrained" not in vars(model) and model.lm_head.weight is model.get_input_embeddings().weight
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_packed_and_gives_the_same_bits(clone):
    model, _ = rounded()
    twin = clone(model)
    assert torch.equal(tiny.logits(twin, tiny.prompts(9)), tiny.logits(model, tiny.prompts(9)))
    assert kvpass.report(twin).weight_bytes == kvpass.report(model).weight_bytes


def test_a_change_of_dtype_keeps_the_weights_packed():
    model, baseline = rounded("int8")
    model.to(torch.bfloat16)
    assert isinstance(model.lm_head.weight, PackedTensor) and model.lm_head.weight.dtype == torch.bfloat16
    tiny.assert_near(model, baseline, 0.04)


def test_it_works_in_inference_mode_and_afterwards():
    with torch.inference_mode():
        model, baseline = rounded("int8")
        inside = tiny.logits(model, tiny.prompts(9))
    assert torch.equal(tiny.logits(model, tiny.prompts(9)), inside)
    with torch.no_grad():
        tiny.assert_near(model, baseline, 0.03)


def test_a_call_that_falls_back_runs_on_the_unpacked_values():
    model, _ = rounded(options={"strict": False})
    call = tiny.prompts(9) | {"output_hidden_states": True, "max_new_tokens": 5}
    with pytest.warns(kvpass.FallbackWarning):
        text = model.generate(**call)
    assert torch.equal(text, kvpass.restore(model).generate(**call))


def test_an_adapter_trains_and_runs_on_packed_weights_but_cannot_be_merged():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=64, target_modules=["q_proj"], init_lora_weights=False)
    model = kvpass.optimize(
        peft.get_peft_model(tiny.model(**WIDE), config).eval(), weights="int8", strict=True
    )
    tiny.assert_near(model.get_base_model(), model, 0.03)
    ids = tiny.prompts(9)["input_ids"]
    model(ids, labels=ids).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora" in name)
    with pytest.raises(kvpass.KVPassError, match=r"kvpass\.restore"):
        model.merge_adapter()
    kvpass.restore(model).merge_adapter()


def test_an_edit_in_place_is_refused_and_not_lost():
    model, baseline = rounded()
    weight = model.lm_head.weight.data
    views = [
        weight,
        weight[:4],
        weight[3],
        weight[:, 5],
        weight.T[2:],
        weight.view(-1),
        weight[3][1:].detach(),
    ]
    views += [
        *weight.chunk(2, 1),
        *weight.unsafe_chunk(2),
        weight.unbind()[0],
        weight.diagonal(),
        weight[None],
        weight[3].data,
    ]
    for view in views:
        for edit in (
            view.zero_,
            functools.partial(view.__setitem__, 0, 1),
            functools.partial(torch.neg, torch.ones(view.shape), out=view),
            functools.partial(torch._foreach_mul_, [view], 2),
        ):
            with pytest.raises(kvpass.KVPassError, match="restore"):
                edit()
        with pytest.raises(ValueError, match="read-only"):
            view.numpy()[0] = 1
    with pytest.raises(kvpass.KVPassError, match="restore"):
        model.lm_head.weight.data = torch.zeros(weight.shape)
    with pytest.raises(kvpass.KVPassError, match="no memory to share"):
        torch.from_dlpack(weight)
    assert weight[3].clone().zero_().sum() == 0 and torch.equal(weight[3], weight.dequantize()[3])
    with pytest.raises(RuntimeError, match="restore"):
        model.load_state_dict(baseline.state_dict())


def test_weights_that_are_not_finite_are_refused_and_the_model_is_as_it_was():
    model = tiny.model(**WIDE)
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.inf
    before = values_of(model)
    with pytest.raises(kvpass.KVPassError, match=r"layers\.1\.mlp\.up_proj"):
        kvpass.optimize(model, weights="int8")
    assert_holds(model, before)


def test_a_model_that_falls_back_keeps_its_weights_and_says_so():
    model = tiny.model(is_causal=False)
    before = values_of(model)
    with pytest.raises(kvpass.KVPassError, match="strict"):
        kvpass.optimize(model, weights="int4", strict=True)
    assert_holds(model, before)
    with pytest.warns(kvpass.FallbackWarning):
        assert_holds(kvpass.optimize(model, weights="int4"), before)
    assert any("was not applied" in reason for reason in kvpass.report(model).fallbacks)


def test_the_disk_tier_tells_the_formats_apart(tmp_path):
    for weights, reused in [("int8", False), ("int4", False), (None, False), ("int4", True)]:
        model, _ = rounded(weights, options={"cache_dir": tmp_path})
        tiny.answer(model, tiny.text(140))
        kvpass.cache(model).flush()
        assert bool(kvpass.report(model).last.reused_tokens) == reused
