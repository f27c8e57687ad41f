"""kvpass against its peers, at equal bits and threads. Run it with nothing else running: `make bench`."""

import argparse
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

import kvpass
from benchmarks import tasks
from benchmarks.arguments import Parser, count
from benchmarks.contestants import Compiled, Generate, in_turns
from benchmarks.kvboost_peer import KvBoost
from benchmarks.llama_cpp import LlamaCpp, LlamaServer, completion_command
from benchmarks.machine import Ceilings, figures_of, seconds_to_output
from benchmarks.openvino_peer import OpenVino
from benchmarks.overhead import share_outside_kernels
from benchmarks.plot import draw
from benchmarks.prompts import read_prompts
from benchmarks.roofline import Roofline
from benchmarks.tables import median_and_range, median_ratio, print_header, print_row

TESTS = ("decode", "prefill", "long", "replies", "overhead", "startup", "shell")
PEERS = ("llama.cpp", "openvino", "transformers", "compiled", "kvboost")
# By bits a weight: kvpass's `weights`, llama.cpp's file types and OpenVINO's format.
_FORMATS = {
    16: (None, ("bf16", "f16"), "fp16"),
    8: ("int8", ("q8_0",), "int8"),
    4: ("int4", ("q4_0",), "int4"),
}
_TOP_P = {"do_sample": True, "temperature": 0.8, "top_k": 0, "top_p": 0.95}

Rates = dict[str, list[float]]  # a contestant's tokens a second in each round; kvpass comes first


class Contest:
    """At one width of the weights. Each contestant is started when a test first needs it."""

    def __init__(self, args: argparse.Namespace, bits: int) -> None:
        self.args, self.bits = args, bits
        self.results: dict[str, Rates] = {}
        self._weights, self._file_types, self._openvino_format = _FORMATS[bits]

    def decode(self) -> None:
        tokens, shares = self.args.decode, []

        def measure(contestant: Any) -> float:
            if contestant is not self._ours:
                return contestant.decode(tokens)
            contestant.interlude = (machine := Ceilings(self.args.threads)).sample_reads
            rate, contestant.interlude = contestant.decode(tokens), None
            shares.append(rate * Roofline(contestant.model).step_bytes(tokens // 2) / 1e9 / machine.read_gb_s)
            return rate

        compiled = (
            [Compiled("transformers, compiled", self.args.model, tokens)] if self._has("compiled") else []
        )
        contestants = [self._ours, *self._llamas, *self._openvino, *self._on_torch, *compiled]
        self._show("decode", in_turns(contestants, self.args.rounds, measure))
        print(f"That is {median(shares):.0%} of the read bandwidth.")

    def prefill(self) -> None:
        self._prefill(self.args.prefill, self.args.rounds, [*self._llamas, *self._openvino, *self._on_torch])

    def long(self) -> None:
        """The peers decode after the prompt that they have just computed."""
        peers = [*self._servers, *self._openvino]
        prompt = self._prefill(self.args.long, self.args.long_rounds, peers + self._on_torch[:1])
        (ours := self._optimized('kvpass, kv="int8"', kv="int8", speculate="off")).first_token(prompt)
        rates = in_turns([ours, *peers], self.args.rounds, lambda c: c.decode_after(prompt, 32))
        self._show(f"decode after {self.args.long}", rates)

    def replies(self) -> None:
        """With everyone's defaults. A rate is all tokens after the first, over all their seconds."""
        args, ours = self.args, self._optimized("kvpass")
        peers = [*(server for server in self._servers if server.flash_attention), *self._openvino]
        chat = read_prompts(args.prompts, tasks.OPEN_CATEGORIES) if args.prompts else tasks.OPEN_CHAT
        edits = [text for pair in zip(tasks.code_edits(), tasks.text_edits(), strict=False) for text in pair]
        for kind, texts in (("open chat", random.Random(0).sample(chat, len(chat))), ("edits", edits)):
            replies: dict[str, list[tuple[int, float]]] = defaultdict(list)
            for text in texts:
                message = [{"role": "user", "content": text}]
                prompt = self._tokenizer.apply_chat_template(message, add_generation_prompt=True)["input_ids"]
                reply = ours.reply(prompt, args.decode)
                if reply[0] and not tasks.loops(ours.latest_text):
                    replies[ours.name].append(reply)
                    for peer in peers:
                        replies[peer.name].append(peer.reply(prompt, args.decode))
                if len(replies[ours.name]) == args.replies:
                    break
            totals = {name: [sum(part) for part in zip(*own, strict=True)] for name, own in replies.items()}
            self._show(kind, {name: [tokens / seconds] for name, (tokens, seconds) in totals.items()})

    def overhead(self) -> None:
        greedy, top_p = (share_outside_kernels(self._ours, settings) for settings in ({}, _TOP_P))
        print(f"\nOutside the kernels: {greedy:.1%} of a greedy step, and {top_p:.1%} with top-p sampling.")

    def startup(self) -> None:
        command = "startup", self.args.model, self.args.threads, self._weights or ""
        with tempfile.TemporaryDirectory() as empty:
            # Offline, as the hub's answers are not kvpass's time.
            first, *later = (figures_of(*command, KVPASS_HOME=empty, HF_HUB_OFFLINE="1") for _ in range(4))
        print(
            f"\nFrom load to the first token: {first['seconds']:.2f} s the first time, and then "
            f"{median(run['seconds'] for run in later):.2f} s. Memory after a reply, beyond imports and KV: "
            f"{median(run['memory'] for run in later):.2f}x the weights."
        )

    def shell(self) -> None:
        """From a command's start to its first token, with all files in the page cache."""
        args, prompt = self.args, "A compiler is a program that"
        ours = ["generate", args.model, prompt, "--raw", "--max-new-tokens", 1, "--threads", args.threads]
        imports = "from transformers import AutoTokenizer, LlamaForCausalLM; print(flush=True)"
        commands = {
            "kvpass": [
                sys.executable,
                "-m",
                "kvpass",
                *ours,
                *["--weights", self._weights] * bool(self._weights),
            ],
            "only importing transformers": [sys.executable, "-c", f"import gc; gc.disable(); {imports}"],
        }
        if self._has("llama.cpp"):
            commands["llama.cpp"] = completion_command(args.model, self._file_types[0], args.threads, prompt)
        rounds = [list(map(seconds_to_output, commands.values())) for _ in range(1 + args.rounds)][1:]
        print_header(f"{self.bits} bits: from a shell to the first token", "seconds (range)")
        for name, own in zip(commands, zip(*rounds, strict=True), strict=True):
            print_row(name, median_and_range(own, 2))

    def close(self) -> None:
        for peer in (*vars(self).get("_servers", ()), *vars(self).get("_openvino", ())):
            peer.close()

    def _prefill(self, tokens: int, rounds: int, peers: Sequence[Any]) -> list[int]:
        """Each round has a new prompt. Returns the last."""
        prompts, shares = [self._ours.new_prompt(tokens) for _ in range(rounds)], []
        unseen = {contestant.name: iter(prompts) for contestant in (self._ours, *peers)}

        def measure(contestant: Any) -> float:
            if contestant is not self._ours:
                return tokens / contestant.first_token(next(unseen[contestant.name]))
            (machine := Ceilings(self.args.threads)).sample_all()
            seconds = contestant.first_token(next(unseen[contestant.name]))
            machine.sample_all()
            shares.append(Roofline(contestant.model).prefill_seconds(tokens, machine) / seconds)
            return tokens / seconds

        self._show(f"prefill {tokens}", in_turns([self._ours, *peers], rounds, measure))
        print(f"That is {median(shares):.0%} of the roofline.")
        return prompts[-1]

    def _show(self, test: str, rates: Rates) -> None:
        self.results[test] = rates
        ours = next(iter(rates.values()))
        print_header(f"{self.bits} bits: {test}", "tokens/s (range)", "kvpass is")
        for name, own in rates.items():
            print_row(name, median_and_range(own), "" if own is ours else f"{median_ratio(ours, own):.2f}x")

    def _has(self, peer: str) -> bool:
        return peer in self.args.peers and (self.bits == 16 or peer in ("llama.cpp", "openvino"))

    def _optimized(self, name: str, **options: Any) -> Generate:
        options |= {"weights": self._weights, "dtype": torch.bfloat16, "strict": True}
        return Generate(name, kvpass.load(self.args.model, **options)[0])

    @cached_property
    def _tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.args.model)

    @cached_property
    def _ours(self) -> Generate:
        # Replies to random prompts loop, and speculation would race through them.
        return self._optimized("kvpass", speculate="off")

    @cached_property
    def _llamas(self) -> list[LlamaCpp]:
        types = self._file_types if self._has("llama.cpp") else ()
        return [LlamaCpp(self.args.model, file_type, self.args.threads) for file_type in types]

    @cached_property
    def _servers(self) -> list[LlamaServer]:
        types = self._file_types if self._has("llama.cpp") else ()
        return [
            LlamaServer(self.args.model, t, self.args.threads, "f16", on)
            for t in types
            for on in (True, False)
        ]

    @cached_property
    def _openvino(self) -> list[OpenVino]:
        formats = [self._openvino_format] if self._has("openvino") else []
        return [OpenVino(self.args.model, weights, self.args.threads) for weights in formats]

    @cached_property
    def _on_torch(self) -> list[Generate]:
        """In bf16, or on a CPU that has no arithmetic for it in fp32."""
        variant = self._ours.model.generate.current_engine().decoder.backend.variant
        dtype = torch.bfloat16 if "bf16" in variant or variant == "amx" else torch.float32
        kinds = {"transformers": Generate, "kvboost": KvBoost}
        return [kind(name, self.args.model, dtype) for name, kind in kinds.items() if self._has(name)]


def main() -> None:
    parser = Parser(__doc__, rounds=5)
    parser.add_choices("--bits", _FORMATS, type=int)
    parser.add_choices("--tests", TESTS)
    parser.add_avx2()
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="the last three at 16 bits")
    parser.add_argument("--no-llama-cpp", action="store_true", help="leave out the peer that must be built")
    parser.add_argument("--long-rounds", type=count, default=1, help="of the long prompt's prefill")
    parser.add_argument("--replies", type=count, default=6, help="of each kind, not counting loops")
    parser.add_argument("--prefill", type=count, default=512, help="tokens in the prompt")
    parser.add_argument("--long", type=count, default=4096, help="tokens in the long prompt")
    parser.add_argument("--decode", type=count, default=128, help="tokens to generate")
    parser.add_argument("--prompts", type=Path, help="Spec-Bench's questions, for open chat")
    parser.add_argument("--plot", type=Path, help="an image file to draw the results in")
    args = parser.start()
    args.peers = [peer for peer in args.peers if not (args.no_llama_cpp and peer == "llama.cpp")]
    results = {}
    for bits in args.bits:
        contest = Contest(args, bits)
        for test in args.tests:
            getattr(contest, test)()
        contest.close()
        results[bits] = contest.results
    if args.plot:
        draw(results, args.title, args.plot)


if __name__ == "__main__":
    main()
