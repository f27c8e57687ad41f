"""Models with a vision tower, against unoptimized transformers."""

import copy

import pytest
import torch
import vision

import kvpass
from kvpass.hf.images.tower import Tower

import tiny

SHORT = {"max_new_tokens": 4}


@pytest.fixture
def runs(monkeypatch):
    """Grows whenever a tower runs."""
    seen, run = [], Tower._run
    monkeypatch.setattr(Tower, "_run", lambda tower, pixels: seen.append(pixels) or run(tower, pixels))
    return seen


@pytest.mark.parametrize("kind", vision.KINDS)
def test_each_family_gives_the_baselines_tokens_and_the_same_bits_on_a_hit(kind, runs, cheap_nodes):
    optimized, baseline = vision.pair(kind)
    batch = vision.inputs(kind, [55, "cat", 4, "horse", 50], [7], [3, "cat", 2, "cat", 1])
    cold = tiny.logits(optimized, batch)
    tiny.assert_parity(optimized, baseline, batch)
    assert (
        torch.equal(tiny.logits(optimized, batch), cold)
        and kvpass.report(optimized).last.reused_tokens >= 128
    )
    alone = vision.inputs(kind, [55, "cat", 4, "horse", 50])
    kvpass.cache(optimized).clear()
    assert len(runs) == 2 and torch.equal(tiny.logits(optimized, alone)[0], cold[0])
    tiny.assert_parity(
        optimized, baseline, vision.inputs(kind, [5, "cat", 4], [3, "dog", 2]), num_beams=2, **SHORT
    )
    tiny.assert_parity(optimized, baseline, vision.inputs(kind, [9], [4]), **SHORT)


@pytest.mark.parametrize(
    ("kind", "text"),
    [("gemma3", {"sliding_window": 99}), ("gemma4", {"sliding_window": 99}), ("qwen3_vl", {})],
)
def test_padding_on_the_right_is_served(kind, text):
    inputs = vision.inputs(kind, [5, "cat", 14], [3, "dog", 2], side="right")
    tiny.assert_parity(*vision.pair(kind, **text), inputs, **SHORT)


@pytest.mark.parametrize(("kind", "kv"), [("gemma3", None), ("gemma3", "int8"), ("gemma4", "int8")])
def test_no_step_and_no_hit_cuts_an_image_that_sees_itself(kind, kv, monkeypatch):
    optimized, _ = vision.pair(kind, options={"kv": kv}, sliding_window=40)
    inputs = vision.inputs(kind, [55, "cat", 47, "dog", 30])
    expected, scheduler = tiny.logits(optimized, inputs), optimized.generate.current_engine().scheduler
    for step_tokens, earlier in [
        (7, [55, "cat", 2]),
        (61, [55, "cat", 47, "dog", 3]),
        (125, [55, "horse", 47]),
    ]:
        kvpass.cache(optimized).clear()
        monkeypatch.setattr(scheduler, "_step_tokens", step_tokens)
        optimized.generate(**vision.inputs(kind, earlier), **SHORT)
        assert torch.equal(tiny.logits(optimized, inputs), expected)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton)])
def test_other_backends_let_an_image_see_itself(backend):
    pair = vision.pair("gemma4", options={"backend": backend})
    tiny.assert_parity(*pair, vision.inputs("gemma4", [2, "cat", 2]), max_new_tokens=1)


def test_one_pixel_is_a_miss_and_the_blocks_before_the_image_still_hit(runs):
    optimized, baseline = vision.pair()
    inputs = vision.inputs("llava", [126, "cat", 70])
    optimized.generate(**inputs, **SHORT)
    inputs["pixel_values"][0, 1, 9, 3] += 3
    tiny.assert_parity(optimized, baseline, inputs, **SHORT)
    assert len(runs) == 2 and tiny.reuse_of(optimized).tokens == 64
    optimized.generate(**inputs, **SHORT, cache_salt="another tenant")
    assert len(runs) == 3 and tiny.reuse_of(optimized).tokens == 0


def test_features_stay_within_cache_memory(runs):
    optimized, _ = vision.pair(options={"cache_memory": (limit := 3 * tiny.BLOCK_BYTES)})
    for name in [*"abcdefghijklmnopqrstuvwxyz", "z", "a"]:
        optimized.generate(**vision.inputs("llava", [3, name, 2]), max_new_tokens=1)
        assert kvpass.cache(optimized).stats().memory_bytes <= limit
    assert len(runs) == 27


@pytest.mark.parametrize("options", [{"cache_codec": "compact"}, {"reuse": "chunks"}])
def test_keys_after_an_image_are_never_turned_as_if_their_positions_counted_up(options):
    optimized, baseline = vision.pair("qwen2_5_vl", options=options | {"cache_memory": 8 * tiny.BLOCK_BYTES})
    inputs = vision.inputs("qwen2_5_vl", [5, "a" * 30, 250])
    optimized.generate(**inputs, **SHORT)
    tiny.assert_parity(optimized, baseline, tiny.batch([inputs["input_ids"][0, -250:].tolist()]), **SHORT)
    tiny.assert_parity(optimized, baseline, inputs, **SHORT)


def _halve_activations(model, patch):
    kind = type(model.model.multi_modal_projector)
    if not hasattr(kind.forward, "is_halved"):
        forward = kind.forward
        patch.setattr(kind, "forward", lambda self, x: forward(self, x) / 2)
        kind.forward.is_halved = True


CHANGES = [
    lambda model, patch: model.model.vision_tower.pre_layrnorm.weight.data.mul_(2),
    lambda model, patch: setattr(model.model.vision_tower.pre_layrnorm, "eps", 9.0),
    lambda model, patch: setattr(model.config, "vision_feature_layer", -1),
    _halve_activations,
]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_change_to_the_tower_is_followed(on_disk, tmp_path, monkeypatch):
    optimized, baseline = vision.pair(options={"cache_dir": tmp_path} if on_disk else {})
    inputs = vision.inputs("llava", [3, "cat", 70])
    for change in CHANGES:
        before = tiny.logits(optimized, inputs, **SHORT)
        change(optimized, monkeypatch), change(baseline, monkeypatch)
        tiny.assert_parity(optimized, baseline, inputs, **SHORT)
        assert (tiny.logits(optimized, inputs, **SHORT) - before).abs().max() > 0.01


def test_what_a_tower_computes_while_it_is_changed_is_not_kept(tmp_path, monkeypatch):
    optimized, baseline = vision.pair(options={"cache_dir": tmp_path})
    inputs, run = vision.inputs("llava", [3, "cat", 70]), Tower._run
    weight = optimized.model.vision_tower.pre_layrnorm.weight.data
    with monkeypatch.context() as patch:
        patch.setattr(Tower, "_run", lambda *given: (weight.mul_(2), run(*given))[1])
        optimized.generate(**inputs, **SHORT)
    weight.div_(2)
    tiny.assert_parity(optimized, baseline, inputs, **SHORT)


def test_another_process_finds_features_and_kv_on_the_disk(runs, tmp_path):
    first, baseline = vision.pair("qwen3_vl", options={"cache_dir": tmp_path})
    inputs = vision.inputs("qwen3_vl", [3, "cat", 70])
    expected = tiny.logits(first, inputs)
    kvpass.cache(first).flush()
    second = kvpass.optimize(copy.deepcopy(baseline), cache_dir=tmp_path, strict=True)
    assert torch.equal(tiny.logits(second, inputs), expected)
    assert len(runs) == 1 and tiny.reuse_of(second).disk_tokens == inputs["input_ids"].shape[1] - 1
    kvpass.cache(second).flush()
    for file in tmp_path.rglob("*.kv"):
        file.write_bytes(file.read_bytes()[:-20])
    assert torch.equal(tiny.logits(kvpass.optimize(baseline, cache_dir=tmp_path), inputs), expected)
    kvpass.cache(baseline).clear()
    assert len(runs) == 2 and not list(tmp_path.rglob("*.kv"))


def test_what_is_not_served_falls_back_aloud():
    (optimized, baseline), inputs = (
        vision.pair("qwen2_5_vl", options={"strict": False}),
        vision.inputs("qwen2_5_vl", [3, "cat", 4]),
    )
    video = {
        "input_ids": inputs["input_ids"].where(inputs["input_ids"] != vision.IMAGE, vision.VIDEO),
        "mm_token_type_ids": 2 * inputs["mm_token_type_ids"],
        "pixel_values_videos": inputs["pixel_values"],
        "video_grid_thw": inputs["image_grid_thw"],
    }
    with pytest.warns(kvpass.FallbackWarning, match="other than an image"):
        tiny.assert_parity(optimized, baseline, video, accelerated=False, **SHORT)
    earlier = tiny.detailed(optimized, inputs, **SHORT)
    with pytest.warns(kvpass.FallbackWarning, match="from a call with images"):
        optimized.generate(earlier.sequences, past_key_values=tiny.cache_of(earlier), **SHORT)
    inputs["input_ids"][0, 5] = 7
    with (
        pytest.warns(kvpass.FallbackWarning, match="placeholders"),
        pytest.raises(ValueError, match="do not match"),
    ):
        optimized.generate(**inputs, **SHORT)


def test_a_model_that_does_more_with_an_image_fails_the_self_check(monkeypatch):
    optimized, baseline = vision.pair("qwen3_vl", options={"strict": False})
    kind = type(baseline.model.language_model)
    add = kind._deepstack_process
    monkeypatch.setattr(
        kind, "_deepstack_process", lambda self, x, where, more: add(self, x, where, 1.1 * more)
    )
    with pytest.warns(kvpass.FallbackWarning, match="takes an image otherwise"):
        tiny.assert_parity(
            optimized, baseline, vision.inputs("qwen3_vl", [3, "cat", 4]), accelerated=False, **SHORT
        )


def test_dropout_in_the_tower_falls_back_and_draws_what_the_baseline_does():
    outputs = []
    for model in (pair := vision.pair(options={"strict": False})):
        model.train().model.vision_tower.encoder.layers[0].self_attn.dropout = 0.5
        torch.manual_seed(0)
        with pytest.warns(kvpass.FallbackWarning, match="dropout") if model is pair[0] else torch.no_grad():
            outputs.append(tiny.logits(model, vision.inputs("llava", [3, "cat", 4]), **SHORT))
    assert torch.equal(*outputs)


def test_rounding_leaves_the_tower_alone():
    optimized, _ = vision.pair(dtype=torch.bfloat16, options={"weights": "int8"})
    assert all(type(weight) is torch.nn.Parameter for weight in optimized.model.vision_tower.parameters())
    optimized.generate(**vision.inputs("llava", [3, "cat", 4]), **SHORT)
    assert kvpass.report(optimized).last.accelerated
