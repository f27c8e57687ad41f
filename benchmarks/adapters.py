"""Clients that ask one server for different LoRA adapters: `make bench-adapters`."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import peft
import torch
from transformers import AutoModelForCausalLM

from benchmarks import tasks
from benchmarks.arguments import Parser, count
from benchmarks.clients import KvpassServer, body_for, post
from benchmarks.tables import median_ratio, print_header, print_row

_CLIENTS, _NAMES, _TOKENS = 16, "abcd", 128


def _save_adapter(model: str, rank: int, folder: Path) -> None:
    """On every linear, and strong enough to change a reply."""
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=rank, target_modules="all-linear")
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), settings)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
    adapted.save_pretrained(folder)


def _timed(server: KvpassServer, bodies: list[bytes], clients: int) -> tuple[float, list[str]]:
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda body: post(server.port, body), bodies))
    return sum(reply.tokens for reply in replies) / (time.perf_counter() - started), [r.text for r in replies]


def main() -> None:
    parser = Parser(__doc__, rounds=3)
    parser.add_argument("--rank", type=count, default=16)
    parser.add_argument("--weights", choices=["int8", "int4"])
    args = parser.start()
    torch.manual_seed(0)
    flags = [f"--weights={args.weights}"] * bool(args.weights)
    with tempfile.TemporaryDirectory() as folder:
        for name in _NAMES:
            _save_adapter(args.model, args.rank, Path(folder, name))
        given = [f"--adapter={name}={Path(folder, name)}" for name in _NAMES]
        plain, one, four = (KvpassServer("", args.model, args.threads, *flags, *given[:n]) for n in (0, 1, 4))
    cases = {
        "no adapter": (plain, [args.model]),
        "one adapter": (one, _NAMES[:1]),
        "four adapters": (four, _NAMES),
    }
    rates, same, compared = {name: list[float]() for name in cases}, 0, 0
    for number in range(args.rounds):
        chats = [[{"role": "user", "content": f"{number}. {text}"}] for text in tasks.OPEN_CHAT[:_CLIENTS]]
        for name, (server, models) in cases.items():
            bodies = [
                body_for(chat, _TOKENS, ignore_eos=True, model=models[index % len(models)])
                for index, chat in enumerate(chats)
            ]
            rate, replies = _timed(server, bodies, _CLIENTS)
            rates[name].append(rate)
        alone = _timed(four, bodies[: len(_NAMES)], 1)[1]
        same, compared = same + sum(map(str.__eq__, alone, replies)), compared + len(alone)
    print_header(f"{_CLIENTS} clients on", "tokens/s", "of the rate on one")
    for name, own in rates.items():
        print_row(name, f"{median(own):.0f}", f"{median_ratio(own, rates['one adapter']):.0%}")
    print(f"\n{same} of {compared} replies were the same alone and among the others.")


if __name__ == "__main__":
    main()
