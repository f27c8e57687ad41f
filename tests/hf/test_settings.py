"""Every field of `GenerationConfig` is served like the baseline, or sent to fallback."""

import pytest
import torch
from transformers import CompileConfig, GenerationConfig, WatermarkingConfig

import kvpass
from kvpass.errors import Unsupported
from kvpass.hf import settings

import tiny

SAMPLING = {"do_sample": True, "temperature": 2.0}
ENDING = {"eos_token_id": list(range(20, 60))}
# Each is one call, and a field counts as tried if a call sets it.
SERVED = [
    {"max_new_tokens": None, "max_length": 14, "min_length": 13, **ENDING},
    {"min_new_tokens": 4, "pad_token_id": 5, "bos_token_id": 6, **ENDING},
    {"max_time": 1e-9},
    {"stop_strings": ["a", "Z"], "eos_token_id": 2},
    *({name: 0.3, **SAMPLING} for name in ("top_p", "min_p", "top_h", "typical_p")),
    *({name: 0.02, **SAMPLING} for name in ("epsilon_cutoff", "eta_cutoff")),
    {"top_k": 3, "num_return_sequences": 2, **SAMPLING},
    {"watermarking_config": WatermarkingConfig(bias=4.0)},
    {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1},
    {"encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 2},
    {"sequence_bias": [[[7], 9.0]], "bad_words_ids": [[7, 7]]},
    {"suppress_tokens": list(range(60)), "begin_suppress_tokens": list(range(100))},
    {"forced_bos_token_id": 9, "forced_eos_token_id": 8},
    {"exponential_decay_length_penalty": (2, 3.0), "eos_token_id": 9},
    {"renormalize_logits": True, "remove_invalid_values": True, "output_scores": True},
    {"num_beams": 3, "early_stopping": True, "length_penalty": 0.3, "low_memory": False, **ENDING},
    {"use_cache": False, "return_dict_in_generate": True, "output_logits": True},
    {"prefill_chunk_size": 4},
    {"cache_implementation": "static", "max_cache_len": 40, "return_dict_in_generate": False},
    {"compile_config": CompileConfig(), "disable_compile": True, "cache_config": {"nbits": 2}},
    {"continuous_batching_config": {}, "decoder_start_token_id": 4, "transformers_version": "5.0"},
    {"num_assistant_tokens": 3, "num_assistant_tokens_schedule": "heuristic", "assistant_lookbehind": 3},
    {"assistant_confidence_threshold": 0.1, "target_lookbehind": 3, "max_matching_ngram_size": 3},
    {"num_beam_groups": 1, "diversity_penalty": 0.0, "penalty_alpha": 0.0},
]
# These have tests of their own.
SERVED_ELSEWHERE = {"guidance_scale", "prompt_lookup_num_tokens"}
FALLING_BACK = [
    *({name: True} for name in ("token_healing", "is_assistant", "use_mtp")),
    *({name: True} for name in ("output_attentions", "output_hidden_states")),
    {"assistant_early_exit": 1},
    {"assistant_ensemble_weight": 0.5},
    {"speculation_type": "dflash"},
    {"cache_implementation": "quantized"},
    {"penalty_alpha": 0.5, "top_k": 4},
    {"dola_layers": "high"},
    {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0},
    {"num_beams": 2, "force_words_ids": [[5]]},
    {"num_beams": 2, "constraints": ["any"]},
]


@pytest.fixture(scope="module")
def models():
    return tiny.pair(options={"strict": True})


def test_no_field_is_left_out():
    tried = {name for call in (*SERVED, *FALLING_BACK) for name in call} | SERVED_ELSEWHERE
    assert {name for name in vars(GenerationConfig()) if name[0] != "_"} <= tried


@pytest.mark.parametrize("call", SERVED, ids=" ".join)
def test_a_served_field_gives_the_baselines_output(models, call):
    outputs = []
    for model in models:
        torch.manual_seed(1)
        call = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_scores": True} | call
        outputs.append(model.generate(**tiny.prompts(9, 4), **call, tokenizer=tiny.tokenizer()))
    ours, theirs = (
        (out.sequences, out.scores) if call["return_dict_in_generate"] else out for out in outputs
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)
    assert kvpass.report(models[0]).last.accelerated


@pytest.mark.parametrize("call", FALLING_BACK, ids=" ".join)
def test_any_other_field_falls_back(models, call):
    with pytest.raises(kvpass.KVPassError, match=r"the call (sets|uses|passes) "):
        models[0].generate(**tiny.prompts(9), max_new_tokens=2, **call)


def test_a_field_of_a_later_release_falls_back_only_when_it_is_set(monkeypatch):
    monkeypatch.setattr(settings, "FIELDS", [*settings.FIELDS, "top_z"])
    settings.check_config(GenerationConfig(top_z=None, a_note_of_the_models_makers="hello"))
    with pytest.raises(Unsupported, match="the call sets top_z"):
        settings.check_config(GenerationConfig(top_z=0.5))
