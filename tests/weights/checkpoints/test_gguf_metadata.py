"""Each key of a GGUF file that changes an answer is followed, or the file is refused."""

import pytest
import torch
from transformers import GenerationConfig

import kvpass
from kvpass.loading import checkpoint_at

import tiny
from tiny_gguf import SIZES, TOKENS, llama, write

WINDOW, PATTERN = {"attention.sliding_window": 4}, "attention.sliding_window_pattern"


def gemma(*slides):
    kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    return {
        "sliding_window": 4,
        "query_pre_attn_scalar": 64,
        "num_hidden_layers": len(kinds),
        "layer_types": kinds,
    }


@pytest.mark.parametrize(
    ("kind", "model_type", "settings", "keys"),
    [
        ("gemma3", "gemma3_text", gemma(1, 0, 1), WINDOW | {PATTERN: 2, "rope.freq_base": 1e6}),
        ("gemma3", "gemma3_text", gemma(0, 1), WINDOW | {PATTERN: [False, True], "rope.freq_base": 1e6}),
        ("gemma3", "gemma3_text", gemma(0, 0), {"rope.freq_base": 1e6}),
        ("gemma2", "gemma2", gemma(1, 1), WINDOW | {PATTERN: 0}),
        (
            "smollm3",
            "smollm3",
            {"no_rope_layers": [0, 1]},
            {"attention.rope_pattern": [False, True], "rope.freq_base": 2e6},
        ),
        ("granite", "granite", {"attention_multiplier": 0.125}, {"residual_scale": 0.0}),
        (
            "llama",
            "llama",
            {"num_attention_heads": 4, "num_key_value_heads": 1},
            {
                "attention.head_count": [4, 4],
                "attention.head_count_kv": [1, 1],
                "feed_forward_length": [512] * 2,
            },
        ),
        (
            "llama",
            "llama",
            {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "rope_theta": 10000.0,
                    "factor": 4.0,
                    "original_max_position_embeddings": 64,
                    "attention_factor": 2.277259,  # 2 (1 + 0.1 ln 4)
                }
            },
            {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": 4.0,
                "rope.scaling.original_context_length": 64,
                "rope.scaling.attn_factor": 2.0,
            },
        ),
    ],
)
def test_a_key_gives_the_logits_of_the_model_that_it_describes(tmp_path, kind, model_type, settings, keys):
    original = tiny.model(model_type, **SIZES | settings)
    model, _ = kvpass.load(write(tmp_path / "a.gguf", original, kind, keys), strict=True)
    tiny.assert_near(model, original, 1e-4)


def test_keys_that_change_nothing_are_passed_over(tmp_path):
    keys = {
        "vocab_size": len(TOKENS),
        "attention.causal": True,
        "attention.scale": 0.125,
        "attention.sliding_window": 2**20,
        "expert_count": 0,
        "expert_used_count": 0,
        "rope.scaling.finetuned": False,
        "vision.block_count": 27,
    }
    others = {"general.license": "mit", "quantize.imatrix.file": "a.dat", "somebody.version": "2"}
    plain = checkpoint_at(write(tmp_path / "a.gguf", llama())).skeleton.config
    assert (
        checkpoint_at(write(tmp_path / "b.gguf", llama(), keys=keys, metadata=others)).skeleton.config
        == plain
    )


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("llama", "llama.attention.head_count_kv", [2, 1]),
        ("llama", "llama.attention.head_count_kv", [2, 2, 2]),
        ("llama", "llama.feed_forward_length", [512, 0]),
        ("llama", "llama.attention.value_length", 32),
        ("llama", "llama.attention.causal", False),
        ("llama", "llama.attention.scale", 0.5),
        ("llama", "llama.attention.sliding_window", 4),
        ("llama", "llama.attention.max_alibi_bias", 8.0),
        ("llama", "llama.attention.rope_pattern", [True, False]),
        ("llama", "llama.logit_scale", 2.0),
        ("llama", "llama.rope.freq_base", float("nan")),
        ("llama", "llama.rope.scaling.attn_factor", 2.0),
        ("llama", "llama.rope.dimension_sections", [16, 8, 8]),
        ("llama", "llama.invented_next_year", 1),
        ("granite", "granite.rope.scaling.finetuned", False),
        ("gemma2", "gemma2.rope.freq_base_swa", 500.0),
        ("gemma3", f"gemma3.{PATTERN}", [True]),
        ("llama", "prism.hadamard.version", 1),
        ("llama", "tokenizer.ggml.eos_token_id", 9999),
        ("llama", "tokenizer.ggml.tokens", [*TOKENS, "more"]),
        ("llama", "tokenizer.ggml.token_type", [1, 1]),
        ("llama", "general.sampling.mirostat", 2),
        ("llama", "general.sampling.xtc_probability", 0.5),
        ("llama", "general.sampling.penalty_last_n", 16),
        ("llama", "general.sampling.sequence", "penalties;top_p;temperature"),
        ("llama", "general.sampling.temp", "hot"),
        ("llama", "general.sampling.invented_next_year", 1),
    ],
)
def test_a_key_that_cannot_be_followed_is_refused_by_name(tmp_path, kind, key, value):
    own = key.removeprefix(f"{kind}.")
    others = sampling(temp=0.5, top_p=0.9, penalty_repeat=1.1) | ({key: value} if own == key else {})
    model = tiny.model({"gemma3": "gemma3_text"}.get(kind, kind), **SIZES)
    path = write(tmp_path / "a.gguf", model, kind, {} if own == key else {own: value}, metadata=others)
    with pytest.raises(kvpass.KVPassError, match=rf"a\.gguf.*{key} (is|has)"):
        kvpass.load(path)


def sampling(**keys):
    return {f"general.sampling.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("metadata", "fields"),
    [
        ({}, {}),
        (
            sampling(
                temp=0.6, top_k=20, top_p=0.95, min_p=0.05, penalty_repeat=1.1, mirostat=0, mirostat_tau=5.0
            ),
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05}
            | {"repetition_penalty": 1.1},
        ),
        (sampling(temp=0.0, top_k=20), {}),
        (sampling(top_k=-1), {"do_sample": True, "top_k": 0}),
        (sampling(penalty_repeat=1.1, penalty_last_n=-1), {"repetition_penalty": 1.1}),
        (sampling(penalty_repeat=1.1, penalty_last_n=0), {}),
        (
            sampling(temp=0.5, top_k=20, top_p=0.9, sequence="top_k;temp"),
            {"do_sample": True, "temperature": 0.5, "top_k": 20, "top_p": 1},
        ),
        ({"tokenizer.ggml.eos_token_ids": [0, 1]}, {"eos_token_id": [0, 1, 2]}),
        ({"tokenizer.ggml.suppress_tokens": [5, 9999]}, {"suppress_tokens": [5]}),
    ],
)
def test_the_files_sampling_is_the_generation_config(tmp_path, metadata, fields):
    config = checkpoint_at(write(tmp_path / "a.gguf", llama(), metadata=metadata)).generation_config
    config.validate(strict=True)
    assert config == GenerationConfig(**{"eos_token_id": [0, 2]} | fields)


def test_a_seed_draws_what_the_original_draws_with_the_files_sampling(tmp_path):
    original, prompt = llama(), torch.tensor([[5, 6, 7]])
    model, _ = kvpass.load(
        write(tmp_path / "a.gguf", original, metadata=sampling(temp=0.7, top_k=5)), strict=True
    )
    torch.manual_seed(0)
    theirs = original.generate(
        prompt, max_new_tokens=8, do_sample=True, temperature=0.7, top_k=5, eos_token_id=[0, 2]
    )
    torch.manual_seed(0)
    assert torch.equal(model.generate(prompt, max_new_tokens=8), theirs)
