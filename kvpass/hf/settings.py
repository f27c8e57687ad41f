"""The fields of `GenerationConfig` that the engine serves. A call that sets any other falls back."""

from transformers import GenerationConfig
from transformers.generation import GenerationMode

from kvpass.errors import Unsupported

# For a call of one greedy row, whatever the generation config says.
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
BEAM_MODES = (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
# Assisted generation by prompt lookup only asks for speed, so the engine's own drafters stand in.
_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.ASSISTED_GENERATION,
    *BEAM_MODES,
)
_EXACT_CACHES = (None, "dynamic", "static", "offloaded", "offloaded_static")

# transformers makes processors, criteria or rows of these, or reads them in its beam search.
_PARSED = """
    max_length max_new_tokens min_length min_new_tokens max_time stop_strings bos_token_id eos_token_id
    temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff guidance_scale watermarking_config
    repetition_penalty encoder_repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    bad_words_ids sequence_bias suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id
    exponential_decay_length_penalty renormalize_logits remove_invalid_values
    num_return_sequences num_beams early_stopping length_penalty low_memory
"""
_READ_BY_THE_LOOP = """
    do_sample pad_token_id use_cache prefill_chunk_size return_dict_in_generate output_scores output_logits
"""
# They are about the speed of transformers' own loops, or about a mode or a cache that falls back.
_IDLE = """
    prompt_lookup_num_tokens max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule
    assistant_confidence_threshold assistant_lookbehind target_lookbehind compile_config disable_compile
    max_cache_len cache_config continuous_batching_config decoder_start_token_id transformers_version
"""
_JUDGED_BY_VALUE = """
    cache_implementation
    penalty_alpha dola_layers num_beam_groups diversity_penalty constraints force_words_ids
"""
KNOWN = frozenset((_PARSED + _READ_BY_THE_LOOP + _IDLE + _JUDGED_BY_VALUE).split())
FIELDS = [name for name in vars(GenerationConfig()) if not name.startswith("_")]


def check_config(config: GenerationConfig) -> None:
    if (mode := config.get_generation_mode()) not in _MODES:
        raise Unsupported(f"the call uses {mode.value.replace('_', ' ')}")
    if config.cache_implementation not in _EXACT_CACHES[: 2 if config.return_dict_in_generate else None]:
        raise Unsupported(f"the call sets cache_implementation={config.cache_implementation!r}")
    for name in FIELDS:
        if name not in KNOWN and getattr(config, name, None):
            raise Unsupported(f"the call sets {name}")
