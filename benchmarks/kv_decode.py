"""How fast a long text decodes with each `kv=`: `make bench-kv_decode`."""

import torch
from transformers import AutoModelForCausalLM

from benchmarks.arguments import Parser, count
from benchmarks.contestants import Generate, in_turns
from benchmarks.tables import median_and_range, median_ratio, print_header, print_row
from kvpass.kernels.sealed import BITS
from kvpass.weights.model_tensors import replicate


def main() -> None:
    parser = Parser(__doc__, rounds=7)
    parser.add_choices("--formats", BITS)
    parser.add_argument("--prompt", type=count, default=4096, help="tokens")
    parser.add_argument("--decode", type=count, default=16, help="tokens to generate after it")
    args = parser.start()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    contestants = [
        Generate(kv or "16-bit", replicate(model), options={"kv": kv}) for kv in (None, *args.formats)
    ]
    prompt = contestants[0].new_prompt(args.prompt)
    rates = in_turns(contestants, args.rounds, lambda own: own.decode_after(prompt, args.decode))
    print_header("kv", "tokens/s", "against 16-bit")
    for name, own in rates.items():
        print_row(name, median_and_range(own), f"{median_ratio(own, rates['16-bit']):.2f}x")


if __name__ == "__main__":
    main()
