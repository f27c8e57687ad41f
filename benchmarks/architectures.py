"""Hybrids and mixtures of experts, against transformers and llama.cpp: `make bench-architectures`."""

import argparse
import json
import shutil
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import kvpass
from benchmarks.arguments import Parser, count
from benchmarks.contestants import Generate, in_turns
from benchmarks.llama_cpp import LlamaCpp, gguf_file
from benchmarks.machine import WORK
from benchmarks.tables import median_and_range, median_ratio, print_header, print_row

TRAINED = {"granite-3.1-1b-a400m": "ibm-granite/granite-3.1-1b-a400m-instruct"}
# Published configs, where they differ from transformers' defaults. Their weights are random.
RANDOM: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "lfm2-1.2b": {
        "model_type": "lfm2",
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "granite-4.0-h-1b": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100352,
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "shared_intermediate_size": 4096,
        "num_hidden_layers": 40,
        "layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "attention_multiplier": 0.0078125,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
    },
    # gpt-oss-20b has 24 layers of 32 experts. The vocabulary is cut too, or the head would be most of it.
    "gpt-oss-1b": {
        "model_type": "gpt_oss",
        "vocab_size": 49280,
        "num_hidden_layers": 4,
        "num_local_experts": 8,
    },
}
# By bits a weight: kvpass's `weights`, and llama.cpp's file types.
_FORMATS = {16: (None, ("bf16", "f16")), 8: ("int8", ("q8_0",)), 4: ("int4", ("q4_0",))}
PEERS = ("gguf", "llama.cpp", "transformers")


def source_of(name: str) -> str:
    """A model with random weights is made once, and kept with the peers."""
    if name in TRAINED:
        return TRAINED[name]
    if not (folder := WORK / name).exists():
        partial = folder.with_name(f"{name}.partial")
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**RANDOM[name]), dtype=torch.bfloat16)
        model.save_pretrained(partial)
        # The converter wants a tokenizer that it knows, and the config's published spellings.
        AutoTokenizer.from_pretrained(*TRAINED.values()).save_pretrained(partial)
        config = partial / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | RANDOM[name]))
        shutil.move(partial, folder)
    return str(folder)


def contest(args: argparse.Namespace, name: str, bits: int) -> None:
    source, (weights, file_types) = source_of(name), _FORMATS[bits]
    # Replies to random prompts loop, and speculation would race through them.
    options = {"dtype": torch.bfloat16, "speculate": "off", "strict": True}
    contestants: list[Any] = [Generate("kvpass", kvpass.load(source, weights=weights, **options)[0])]
    if "gguf" in args.peers and weights:
        model, _ = kvpass.load(gguf_file(source, file_types[0]), **options)
        contestants.append(Generate(f"kvpass, from the {file_types[0].upper()} file", model))
    if "llama.cpp" in args.peers:
        contestants += [LlamaCpp(source, file_type, args.threads) for file_type in file_types]
    if "transformers" in args.peers:
        contestants.append(Generate("transformers, bf16", source, torch.bfloat16))

    decode = in_turns(contestants, args.rounds, lambda contestant: contestant.decode(args.decode))
    prefill = in_turns(contestants, args.rounds, lambda contestant: contestant.prefill(args.prefill))
    print_header(
        f"{name}, {bits} bits", "decode (range)", "kvpass is", f"prefill {args.prefill}", "kvpass is"
    )
    for contestant in decode:
        cells = []
        for rates in (decode, prefill):
            ratio = median_ratio(rates["kvpass"], rates[contestant])
            cells += [median_and_range(rates[contestant]), "" if contestant == "kvpass" else f"{ratio:.2f}x"]
        print_row(contestant, *cells)


def main() -> None:
    parser = Parser(__doc__, model=None, rounds=3)
    parser.add_choices("--models", [*TRAINED, *RANDOM])
    parser.add_choices("--bits", _FORMATS, type=int)
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="gguf is kvpass on their file"
    )
    parser.add_argument("--prefill", type=count, default=512, help="tokens in the prompt")
    parser.add_argument("--decode", type=count, default=32, help="tokens to generate")
    args = parser.start()
    for name in args.models:
        for bits in args.bits:
            contest(args, name, bits)


if __name__ == "__main__":
    main()
