"""Latent attention and shared KV on long prompts, against transformers: `make bench-attention`."""

import argparse
import copy
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kvpass
from benchmarks.arguments import Parser, count
from benchmarks.contestants import Generate, in_turns
from benchmarks.tables import median_and_range, median_ratio, print_header, print_row

_SIZES = {"vocab_size": 8192, "vocab_size_per_layer_input": 8192}
# The first layers of published configs, with random weights and a small vocabulary.
MODELS: dict[str, dict[str, Any]] = {
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2",
        "num_hidden_layers": 3,
        "first_k_dense_replace": 3,  # which is as much work as its experts
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
    },
    "minicpm3-4b": {"model_type": "minicpm3", "num_hidden_layers": 3},
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_key_value_heads": 1,
    },
}


def contest(args: argparse.Namespace, name: str) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**MODELS[name] | _SIZES)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ours = Generate("kvpass", copy.deepcopy(model), options={"reuse": "off"})
    both = ours, Generate("transformers", model)
    stored = kvpass.report(ours.model).kv_bytes_per_token
    measures = {
        "prefill": lambda contestant: contestant.prefill(args.prompt),
        "decode": lambda contestant: contestant.decode_after(contestant.new_prompt(args.prompt), args.decode),
    }
    for phase, measure in measures.items():
        rates = in_turns(both, args.rounds, measure).values()
        print_row(name, stored, phase, *map(median_and_range, rates), f"{median_ratio(*rates):.2f}x")


def main() -> None:
    parser = Parser(__doc__, model=None, rounds=3)
    parser.add_choices("--models", MODELS)
    parser.add_argument("--prompt", type=count, default=2048, help="tokens")
    parser.add_argument("--decode", type=count, default=8, help="tokens to generate after it")
    args = parser.start()
    print_header("model", "KV bytes a token", "phase", "kvpass, tokens/s", "transformers", "kvpass is")
    for name in args.models:
        contest(args, name)


if __name__ == "__main__":
    main()
