"""kvpass against transformers on a GPU, with random weights of real shapes: `make gpu-check`."""

import argparse
import copy
import itertools
import sys
import time
from collections import defaultdict
from statistics import median
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, StaticCache

import kvpass
from benchmarks.arguments import count
from benchmarks.tables import median_ratio, print_header, print_row
from kvpass.upstream.transformers_private import CACHE_ARGUMENT

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
# Those of Llama 3.2 1B and Llama 3.1 8B.
SHAPES = {"1B": (2048, 8192, 16, 32, 8), "8B": (4096, 14336, 32, 32, 8)}
VOCABULARY, SHORT_PROMPT = 128256, 8


def random_model(size: str) -> PreTrainedModel:
    shape = dict(zip(_FIELDS, SHAPES[size], strict=True))
    settings = {
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 1 << 17,
        "tie_word_embeddings": size == "1B",
    }
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(**shape, **settings), dtype=torch.bfloat16
        ).eval()
    # An end id that never comes, so that looking for one is timed too.
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = VOCABULARY, 0
    return model


class Contestant:
    def __init__(self, model: PreTrainedModel, cache: StaticCache | None = None) -> None:
        """With a static cache, `generate` compiles its decode step with inductor and CUDA graphs."""
        self.model, self._cache = model, cache

    def prefill(self, tokens: int) -> float:
        return tokens / self._seconds(tokens, 1)

    def decode(self, tokens: int, after: int = SHORT_PROMPT) -> float:
        """From two calls, since a streamer would make transformers wait for the device once more a token."""
        return tokens / (self._seconds(after, tokens + 1) - self._seconds(after, 1))

    def _seconds(self, prompt: int, new: int) -> float:
        ids = torch.randint(1, VOCABULARY, (1, prompt), device="cuda")
        settings: dict[str, Any] = {
            "attention_mask": torch.ones_like(ids),
            "max_new_tokens": new,
            "do_sample": False,
        }
        if self._cache is not None and prompt + new <= self._cache.get_max_length():
            self._cache.reset()
            settings[CACHE_ARGUMENT] = self._cache
        if "generate" in vars(self.model):
            kvpass.cache(self.model).clear()  # or it would grow, and record its graphs again, in some rounds
        torch.cuda.synchronize()
        start = time.perf_counter()
        self.model.generate(ids, **settings)
        torch.cuda.synchronize()
        return time.perf_counter() - start


def read_bandwidth() -> float:
    """Bytes a second, by the faster of a sum and a copy, which counts what it writes too."""
    source, target = torch.rand(2, 1 << 29, device="cuda")
    rates = []
    for work, size in ((source.sum, source.nbytes), (lambda: target.copy_(source), 2 * source.nbytes)):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
        for event in events:
            work()
            event.record()
        torch.cuda.synchronize()
        rates.append(size / median(a.elapsed_time(b) / 1e3 for a, b in itertools.pairwise(events)))
    return max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SHAPES, default="1B")
    parser.add_argument("--rounds", type=count, default=5)
    parser.add_argument("--decode", type=count, default=128, help="tokens to generate")
    parser.add_argument("--context", type=count, default=4096, help="tokens before the second decode test")
    parser.add_argument("--options", nargs="*", default=["weights=int8", "weights=int4", "kv=int8"])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    transformers.logging.disable_progress_bar()

    model = random_model(args.size)
    # Replies to random prompts loop, and speculation would race through them.
    ours = {
        f"kvpass {named}".strip(): dict([named.split("=")] if named else [], speculate="off", strict=True)
        for named in ["", *args.options]
    }
    contestants = {
        name: Contestant(kvpass.optimize(copy.deepcopy(model), **options)) for name, options in ours.items()
    }
    # As short a cache as the test allows, which is the peer's best case. The other tests do not fit in it.
    static = StaticCache(config=model.config, max_cache_len=SHORT_PROMPT + args.decode + 1)
    contestants |= {"transformers": Contestant(model), "transformers, compiled": Contestant(model, static)}
    tests = {
        "decode": lambda contestant: contestant.decode(args.decode),
        f"decode after {args.context}": lambda contestant: contestant.decode(args.decode, args.context),
        "prefill 512": lambda contestant: contestant.prefill(512),
        f"prefill {args.context}": lambda contestant: contestant.prefill(args.context),
    }

    rates: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in contestants}
    for number in range(-2, args.rounds):  # two to compile and record
        print(f"round {number + 1} of {args.rounds}" if number >= 0 else "warming up", file=sys.stderr)
        for name, contestant in contestants.items():
            for test in ["decode"] if name.endswith("compiled") else tests:
                if (rate := tests[test](contestant)) and number >= 0:
                    rates[name][test].append(rate)

    if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        raise SystemExit("transformers did not compile its steps, so the comparison would be unfair.")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"\n{args.size} at bf16, one sequence, {torch.cuda.get_device_name()}, {versions}.")
    print(f"Medians of {args.rounds} rounds, in tokens/s.")
    print_header("contestant", *tests)
    for name, of_test in rates.items():
        print_row(name, *(f"{median(r):.0f}" if (r := of_test[t]) else "" for t in tests))

    decode, report = rates["kvpass"]["decode"], kvpass.report(contestants["kvpass"].model)
    table = model.get_input_embeddings().weight
    read = report.weight_bytes - table.nbytes * (table is not model.get_output_embeddings().weight)
    reached, ceiling = median(decode) * (read + report.kv_bytes_per_token * args.decode / 2), read_bandwidth()
    ratio = median_ratio(decode, rates["transformers, compiled"]["decode"])
    share = f"{reached / ceiling:.0%} of the {ceiling / 1e9:.0f} that a plain loop reaches"
    print(f"\nDecode reads {reached / 1e9:.0f} GB/s, {share}.")
    print(f"It is {ratio:.2f}x as fast as transformers with a static cache and torch.compile.")


if __name__ == "__main__":
    main()
