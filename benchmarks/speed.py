"""kvpass against its peers at 16 bits a weight. Run it with nothing else running: `make bench`."""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from statistics import median

import torch
import transformers

import kvpass
from benchmarks.contestants import Contestant, Generate
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.machine import Ceilings, describe_cpu, output_of
from kvpass.weights.matrices import matrices_of

Rates = dict[str, list[float]]  # a contestant's tokens a second in each round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--prefill", type=int, default=512, help="tokens in the prompt")
    parser.add_argument("--decode", type=int, default=128, help="tokens to generate")
    parser.add_argument("--no-llama-cpp", action="store_true", help="leave out the peer that must be built")
    args = parser.parse_args()
    if min(args.rounds, args.threads, args.prefill, args.decode) < 1:
        parser.error("rounds, threads and token counts must be at least 1")
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()

    transformers.AutoTokenizer.from_pretrained(args.model)  # llama.cpp's converter reads its files
    ours = Generate("kvpass", args.model, torch.bfloat16, options={})
    # On a CPU without bf16 arithmetic, fp32 is transformers' better setting.
    dtypes = {"bf16": torch.bfloat16, "fp32": torch.float32}
    peers: list[Contestant] = [
        Generate(f"transformers {name}", args.model, dtype) for name, dtype in dtypes.items()
    ]
    if not args.no_llama_cpp:
        peers += [LlamaCpp(args.model, file_type, args.threads) for file_type in ("bf16", "f16")]

    ceilings: list[Ceilings] = []
    decode: Rates = defaultdict(list)
    prefill: Rates = defaultdict(list)
    for number in range(args.rounds):
        print(f"round {number + 1} of {args.rounds}", file=sys.stderr)
        ceilings.append(machine := Ceilings(args.threads))
        ours.interlude = machine.sample_reads
        for contestant in [ours, *peers][:: -1 if number % 2 else 1]:
            decode[contestant.name].append(contestant.decode(args.decode))
        for contestant in [ours, *peers][:: -1 if number % 2 else 1]:
            if contestant is ours:
                machine.sample_arithmetic()
            prefill[contestant.name].append(contestant.prefill(args.prefill))

    backend = kvpass.report(ours.model).backend
    print(f"\n{args.model}, {args.threads} threads of {describe_cpu()}, backend {backend}")
    print(f"Medians of {args.rounds} rounds, in tokens/s. A ratio is the median of the rounds' ratios.\n")
    _print_rates({"decode": decode, f"prefill {args.prefill}": prefill})
    _print_shares(ours.model, ceilings, decode["kvpass"], prefill["kvpass"], args)
    _print_startup(args.model, args.threads)


def _print_rates(tests: dict[str, Rates]) -> None:
    print("| contestant | " + " | ".join(f"{test} (range) | kvpass is" for test in tests) + " |")
    print("|---" * (1 + 2 * len(tests)) + "|")
    for name in next(iter(tests.values())):
        cells = [name]
        for rates in tests.values():
            ratio = median(a / b for a, b in zip(rates["kvpass"], rates[name], strict=True))
            cells.append(f"{median(rates[name]):.1f} ({min(rates[name]):.1f} to {max(rates[name]):.1f})")
            cells.append("" if name == "kvpass" else f"{ratio:.2f}x")
        print("| " + " | ".join(cells) + " |")


def _print_shares(
    model: transformers.PreTrainedModel,
    ceilings: list[Ceilings],
    decode: list[float],
    prefill: list[float],
    args: argparse.Namespace,
) -> None:
    config = model.config
    head = model.get_output_embeddings().weight
    embeddings = [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    layers = sum(
        p.numel() for p in model.parameters() if not any(p is other for other in (head, *embeddings))
    )
    # A token meets only the experts that it chooses.
    stacks = [matrix for matrix in matrices_of(model).values() if matrix.experts]
    layers -= sum(m.weight.numel() * (m.experts - config.num_experts_per_tok) // m.experts for m in stacks)
    # A step reads the layers, the head, and on average half of the final KV.
    step_bytes = 2 * (layers + head.numel()) + kvpass.report(model).kv_bytes_per_token * args.decode / 2
    # The last layer is counted only up to its attention: the rest of it runs for one token.
    last_layer = layers / config.num_hidden_layers
    qkv = (
        config.hidden_size**2
        + config.hidden_size * kvpass.report(model).kv_bytes_per_token / 2 / config.num_hidden_layers
    )
    attention = config.num_hidden_layers * config.hidden_size * args.prefill
    token_flops = 2 * (layers - last_layer + qkv + attention)

    def line(what: str, unit: str, reached: list[float], limits: list[float]) -> str:
        share = median(a / b for a, b in zip(reached, limits, strict=True))
        return f"{what} {median(reached):.1f} {unit} of {median(limits):.1f}: {share:.0%} of the machine's"

    reads = [rate * step_bytes / 1e9 for rate in decode]
    flops = [rate * token_flops / 1e9 for rate in prefill]
    peaks = [c.gflop_s for c in ceilings]
    print("\n" + line("Decode reads", "GB/s", reads, [c.read_gb_s for c in ceilings]), "read bandwidth.")
    print(line("Prefill computes", "GFLOP/s", flops, peaks), "arithmetic peak.")


def _print_startup(source: str, threads: int) -> None:
    with tempfile.TemporaryDirectory() as empty:
        command = sys.executable, "-m", "benchmarks.startup", source, threads
        first, later = (json.loads(output_of(*command, env={"KVPASS_HOME": empty})) for _ in range(2))
    for when, run in (("The first time", first), ("In a later process", later)):
        print(
            f"{when}: {run['seconds']:.2f} s from optimize to the first token; "
            f"memory after a reply, beyond imports and KV, {run['memory']:.3f}x the weights."
        )


if __name__ == "__main__":
    main()
