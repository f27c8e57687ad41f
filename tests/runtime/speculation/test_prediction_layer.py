"""Drafts from a checkpoint's own multi-token prediction layer."""

import copy
import warnings

import hybrids
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import kvpass
from kvpass.hf import speculation
from kvpass.runtime.speculation import room
from kvpass.runtime.speculation.common_tokens import CommonTokens
from kvpass.runtime.speculation.prediction_layer import PredictionLayer

import tiny

pytestmark = [
    pytest.mark.usefixtures("cheap_nodes"),
    pytest.mark.skipif(not tiny.IS_RECENT, reason="an older transformers cannot read the layer"),
]
DEEP = {"layer_types": ["linear_attention", "full_attention"] * 3, "num_hidden_layers": 6}


def with_layer(folder, made, last, fc=None):
    """Saves the model with a copy of its layer `last`, as Qwen's checkpoints have theirs."""
    tiny.saved(made, folder)
    stored, width = load_file(file := folder / "model.safetensors"), made.config.hidden_size
    block = {n.partition(f"layers.{last}.")[2]: t for n, t in stored.items() if f"layers.{last}." in n}
    norm = made.model.norm.weight.detach()
    layer = {f"layers.0.{name}": tensor for name, tensor in block.items()}
    layer |= {f"{name}.weight": norm for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    layer["fc.weight"] = torch.randn(width, 2 * width) / 8 if fc is None else fc
    save_file(stored | {f"mtp.{name}": tensor.clone() for name, tensor in layer.items()}, file)
    return folder


@pytest.fixture
def predictable(tmp_path, monkeypatch):
    """A token follows from the one before it, through the last layer alone. So the prediction is right."""
    monkeypatch.setattr(speculation, "default_drafters", lambda: [CommonTokens()])
    made = hybrids.model(**DEEP)
    for name, parameter in made.named_parameters():
        if "o_proj" in name or "out_proj" in name or ("down_proj" in name and "layers.5." not in name):
            parameter.data.zero_()
    table = made.get_input_embeddings().weight.data.normal_()
    table /= table.square().mean(1, keepdim=True).sqrt()
    made.model.norm.weight.data.zero_()  # to which this norm adds 1
    return with_layer(tmp_path / "model", made, 5, fc=torch.eye(64, 128))


def tokens_per_step(model, folder, **settings):
    plain = kvpass.optimize(AutoModelForCausalLM.from_pretrained(folder).to(model.dtype), speculate="off")
    results = []
    for made in (plain, model):
        torch.manual_seed(0)
        results.append(tiny.answer(made, tiny.text(9), new=80, **settings))
    assert results[0][0] == results[1][0] and torch.equal(results[0][1], results[1][1])
    return kvpass.report(model).last.tokens_per_step


@pytest.mark.parametrize("loaded", [False, True], ids=["optimize", "load"])
def test_the_layer_drafts_by_default_and_changes_no_token(predictable, loaded):
    made, state = AutoModelForCausalLM.from_pretrained(predictable), torch.get_rng_state()
    model = kvpass.load(predictable, strict=True)[0] if loaded else kvpass.optimize(made, strict=True)
    assert torch.equal(state, torch.get_rng_state())
    assert 0 < kvpass.report(model).draft_bytes < 0.35 * kvpass.report(model).weight_bytes
    assert tokens_per_step(model, predictable) > 5
    assert tokens_per_step(model, predictable, do_sample=True, temperature=0.5) > 1.3

    texts = [tiny.text(length, seed=length) for length in (4, 11, 70)]
    rows = model.generate(**tiny.batch(texts), max_new_tokens=40)[:, -40:].tolist()
    assert kvpass.report(model).last.tokens_per_step > 2
    assert rows == [tiny.answer(model, text, new=40)[0][-40:] for text in texts]


def test_it_drafts_for_packed_weights_too_if_it_is_small_beside_them(predictable, monkeypatch):
    assert kvpass.report(kvpass.load(predictable, weights="int8")[0]).draft_bytes == 0
    monkeypatch.setattr(room, "MOST_SHARE", 1)
    model, _ = kvpass.load(predictable, weights="int8", strict=True)
    tiny.answer(model, tiny.text(9), new=40)
    assert kvpass.report(model).last.tokens_per_step > 3


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next"])
def test_its_guesses_are_those_of_transformers_own_layer(kind, tmp_path, monkeypatch):
    from transformers.modeling_layers import MtpModel

    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    folder = with_layer(tmp_path, tiny.model(kind, **hybrids.SETTINGS["qwen3_5_text"] | DEEP | experts), 5)
    plain = AutoModelForCausalLM.from_pretrained(folder)
    model, runs, run = kvpass.optimize(copy.deepcopy(plain), strict=True), [], PredictionLayer.run

    def noting(drafter, requests, paths):
        run(drafter, requests, paths)
        runs.append((len(requests[0].tokens), paths[0], drafter._twins[requests[0]].logits[0]))

    monkeypatch.setattr(PredictionLayer, "run", noting)
    text = model.generate(torch.tensor([tiny.text(9)]), max_new_tokens=10)

    plain.config.num_mtp_layers, plain.config.mtp_layer_types = 1, ["full_attention"]
    theirs, hidden = MtpModel.from_pretrained(plain), plain.model(text).last_hidden_state
    assert {len(path) for _, path, _ in runs} >= {0, 1}
    for length, path, logits in runs:
        tokens, states = text[:, 9:length], hidden[:, 8 : length - 1]
        for token in (*path, 0):
            out = theirs.forward_layer(0, states, torch.arange(tokens.shape[1])[None], None, tokens)
            tokens, states = (
                torch.cat([tokens, torch.tensor([[token]])], 1),
                torch.cat([states, out[:, -1:]], 1),
            )
        torch.testing.assert_close(logits, plain.lm_head(out[0, -1]), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("spoil", ["absent", "partial", "misshapen", "quantised", "gone", "ngram"])
def test_without_a_layer_to_use_the_model_runs_with_no_warning(predictable, spoil):
    file = predictable / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    model = AutoModelForCausalLM.from_pretrained(predictable)
    fc = stored.pop("mtp.fc.weight")
    file.unlink()
    stored |= {"mtp.fc.weight": fc.to(torch.float8_e4m3fn)} if spoil == "quantised" else {}
    stored |= {"mtp.fc.weight": fc if spoil == "ngram" else fc[:3]} if spoil in ("misshapen", "ngram") else {}
    if spoil != "gone":
        save_file({n: t for n, t in stored.items() if spoil != "absent" or "mtp" not in n}, file)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        kvpass.optimize(model, strict=True, speculate="ngram" if spoil == "ngram" else "auto")
        tiny.answer(model, tiny.text(9), new=12)
    assert kvpass.report(model).draft_bytes == 0


def test_a_change_to_the_model_leaves_the_right_tokens(predictable):
    model, _ = kvpass.load(predictable, strict=True)
    tokens_per_step(model, predictable)
    tokens_per_step(model.to(torch.bfloat16), predictable)
    model.resize_token_embeddings(200, mean_resizing=False)
    model.generate(torch.tensor([[199]]), max_new_tokens=12, suppress_tokens=list(range(tiny.VOCABULARY)))
    model.set_input_embeddings(copy.deepcopy(model.get_input_embeddings()))
    tiny.answer(model, tiny.text(9), new=12)
    assert kvpass.report(model).draft_bytes == 0
