"""Models that accelerate has offloaded."""

import copy

import accelerate
import pytest
import torch
from transformers import AutoModelForCausalLM

import kvpass
from kvpass.weights import dispatched

import tiny

DEEP = {"num_hidden_layers": 5}


def device_map(made, on_disk):
    """`on_disk` is asked about each layer, and each other part of the model."""
    parts = (name for name, module in made.named_modules() if module._parameters or module._buffers)
    blocks = {".".join(name.split(".")[:3]) for name in parts}
    return {name: "disk" if on_disk(name) else "cpu" for name in blocks}


def later_layers(name):
    return name[-1] in "234"


def nearly_all(name):
    return name[-1] != "0"


def loaded(made, folder, on_disk=later_layers, **settings):
    where = {"device_map": device_map(made, on_disk), "offload_folder": folder / "offload"}
    return AutoModelForCausalLM.from_pretrained(tiny.saved(made, folder), **where, **settings)


def assert_streams_like(offloaded, resident):
    kvpass.optimize(offloaded, strict=True), kvpass.optimize(resident)
    assert torch.equal(*(tiny.logits(m, tiny.prompts(70, 5)) for m in (offloaded, resident)))
    report = kvpass.report(offloaded)
    assert report.last.accelerated and report.streamed_bytes > 0


@pytest.mark.parametrize("kind", ["llama", "gpt2", pytest.param("phi3", marks=pytest.mark.slow)])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("on_disk", [later_layers, nearly_all])
@pytest.mark.slow
def test_what_from_pretrained_left_on_disk_is_streamed(tmp_path, kind, tied, on_disk):
    made = tiny.model(kind, **DEEP, tie_word_embeddings=tied)
    assert_streams_like(loaded(made, tmp_path, on_disk), made)


@pytest.mark.parametrize(
    ("stored", "wanted"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)], ids=str
)
def test_weights_are_converted_as_accelerate_would(tmp_path, stored, wanted):
    offloaded = loaded(tiny.model(dtype=stored, **DEEP), tmp_path, dtype=wanted)
    assert_streams_like(offloaded, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=wanted))


def test_a_checkpoint_is_read_where_it_lies(tmp_path, monkeypatch):
    copied, write = [], dispatched.in_scratch_file
    monkeypatch.setattr(dispatched, "in_scratch_file", lambda *a: copied.extend(a[0]) or write(*a))
    made = tiny.model(dtype=torch.bfloat16, **DEEP)
    assert_streams_like(loaded(made, tmp_path), made)
    assert not copied


@pytest.mark.parametrize(
    "offload",
    [
        lambda m, folder: accelerate.dispatch_model(m, device_map(m, later_layers), offload_dir=folder),
        lambda m, folder: accelerate.disk_offload(m, folder, execution_device="cpu"),
        lambda m, folder: accelerate.disk_offload(m, folder, execution_device="cpu", offload_buffers=True),
        lambda m, folder: accelerate.cpu_offload(m, execution_device="cpu"),
    ],
    ids=["dispatch_model", "disk_offload", "with buffers", "cpu_offload"],
)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_accelerates_own_ways_to_offload(tmp_path, offload, kind):
    made = tiny.model(kind, **DEEP, tie_word_embeddings=True)
    assert_streams_like(offload(copy.deepcopy(made), tmp_path), made)


def test_it_stays_an_offloaded_model(tmp_path):
    made = tiny.model(**DEEP)
    offloaded, ids = kvpass.optimize(loaded(made, tmp_path, nearly_all)), torch.tensor([tiny.text(70)])
    tiny.assert_parity(offloaded, made, tiny.prompts(70))
    torch.testing.assert_close(offloaded(ids).logits, made(ids).logits)
    # accelerate has put new parameters in the place of the offloaded ones, which is no change of weights.
    tiny.assert_parity(offloaded, made, tiny.prompts(70))
    assert tiny.reuse_of(offloaded).tokens == 69
    assert kvpass.verify(offloaded, tiny.tokenizer(), prompts=["Once upon a time"]).ok
    kvpass.restore(offloaded)
    assert offloaded.model.layers[3].mlp.up_proj.weight.is_meta
    assert torch.equal(tiny.logits(offloaded, tiny.prompts(9)), tiny.logits(made, tiny.prompts(9)))


def test_weight_memory_keeps_more_of_it_resident(tmp_path):
    offloaded = loaded(made := tiny.model(**DEEP), tmp_path)
    assert kvpass.report(kvpass.optimize(offloaded, weight_memory="1GiB")).streamed_bytes == 0
    tiny.assert_parity(offloaded, made, tiny.prompts(9))


def test_offloaded_models_share_blocks_on_disk_only_if_their_weights_are_the_same(tmp_path):
    made, changed = tiny.model(**DEEP), tiny.model(**DEEP)
    changed.model.layers[3].mlp.up_proj.weight.data[0, 0] += 1
    for index, (source, from_disk) in enumerate([(made, 0), (changed, 0), (made, 69)]):
        offloaded = kvpass.optimize(loaded(source, tmp_path / str(index)), cache_dir=tmp_path / "kv")
        tiny.assert_parity(offloaded, source, tiny.prompts(70))
        kvpass.cache(offloaded).flush()
        assert tiny.reuse_of(offloaded).disk_tokens == from_disk


@pytest.mark.parametrize("store", ["memory", "file"])
def test_an_edit_of_an_offloaded_weight_is_followed(tmp_path, store):
    made, name = tiny.model(**DEEP), "model.layers.2.mlp.up_proj.weight"
    plain, inputs, values = copy.deepcopy(made), tiny.prompts(70), made.state_dict()
    if store == "memory":
        accelerate.cpu_offload(made, execution_device="cpu", state_dict=values)
    else:
        accelerate.disk_offload(made, tmp_path, execution_device="cpu")
    tiny.assert_parity(kvpass.optimize(made, strict=True), plain, inputs)
    if store == "file":
        values[name] = torch.from_file(str(tmp_path / f"{name}.dat"), True, 96 * 64).view(96, 64)
    values[name].numpy()[5, 7] = plain.get_parameter(name).data[5, 7] = 9
    tiny.assert_parity(made, plain, inputs)


def test_offloaded_weights_are_not_quantised(tmp_path):
    offloaded = loaded(made := tiny.model(**DEEP), tmp_path)
    with pytest.warns(kvpass.FallbackWarning, match="accelerate holds the offloaded weights"):
        kvpass.optimize(offloaded, weights="int8")
    tiny.assert_parity(offloaded, made, tiny.prompts(9))


def test_a_hook_of_the_users_own_falls_back(tmp_path):
    offloaded = loaded(made := tiny.model(**DEEP), tmp_path)
    accelerate.hooks.add_hook_to_module(offloaded.model.layers[3], accelerate.hooks.ModelHook(), append=True)
    with pytest.warns(kvpass.FallbackWarning):
        kvpass.optimize(offloaded)
    tiny.assert_parity(offloaded, made, tiny.prompts(9), accelerated=False)


def test_a_16_bit_model_verifies_and_drafts_for_itself(tmp_path):
    offloaded = loaded(tiny.model(dtype=torch.bfloat16, **DEEP, hidden_size=256), tmp_path, nearly_all)
    kvpass.optimize(offloaded, speculate="self", strict=True)
    assert kvpass.verify(offloaded, tiny.tokenizer(), prompts=["Once upon a time"]).ok
