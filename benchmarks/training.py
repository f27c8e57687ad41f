"""Generating while a model is trained: `make bench-training`."""

import argparse
import tempfile
import time
from statistics import median
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import kvpass
from benchmarks import tasks
from benchmarks.arguments import SMALL_MODEL, Parser, count
from benchmarks.tables import median_and_range, print_header, print_row

_SAMPLES = 8


def _lora() -> peft.LoraConfig:
    return peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")


class _TimedTrainer(trl.GRPOTrainer):
    """A rollout is all that lies between the prompts and the completions' tokens."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.remove_callback(transformers.PrinterCallback)
        self.rollouts_s: list[float] = []

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = super()._generate(*args, **kwargs)
        self.rollouts_s.append(time.perf_counter() - started)
        return result


def _trained(
    args: argparse.Namespace, has_lora: bool, optimizes: bool
) -> tuple[list[float], list[Any], float]:
    """The seconds of each rollout, the completions, and the seconds of the whole run."""
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    chats, completions = [[{"role": "user", "content": text}] for text in tasks.OPEN_CHAT], []

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        completions.extend(completion_ids)
        return [len(set(ids)) / len(ids) for ids in completion_ids]

    with tempfile.TemporaryDirectory() as folder:
        settings = trl.GRPOConfig(
            folder,
            num_generations=_SAMPLES,
            per_device_train_batch_size=_SAMPLES,
            max_completion_length=args.tokens,
            max_steps=args.rounds + 1,
            bf16=args.mixed,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        transformers.set_seed(0)
        trainer = _TimedTrainer(
            kvpass.optimize(model, strict=True) if optimizes else model,
            reward,
            settings,
            datasets.Dataset.from_dict({"prompt": chats}),
            peft_config=_lora() if has_lora else None,
        )
        seconds = trainer.train().metrics["train_runtime"]
    kvpass.restore(model)
    return trainer.rollouts_s, completions, seconds


def grpo(args: argparse.Namespace) -> None:
    rows = []
    for name, has_lora in (("all weights", False), ("LoRA", True)):
        (ours, own, own_s), (theirs, other, other_s) = (_trained(args, has_lora, on) for on in (True, False))
        ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
        same = f"{sum(a == b for a, b in zip(own, other, strict=True))} of {len(own)}"
        figures = f"{median(ours[1:]):.2f}", median_and_range(ratios[1:], 2), f"{ratios[0]:.2f}"
        rows.append((name, *figures, f"{other_s / own_s:.2f}", same))
    print_header(
        "GRPO trains", "a rollout, s", "times as fast (range)", "the first", "the run", "same completions"
    )
    for row in rows:
        print_row(*row)


def rebinding(args: argparse.Namespace) -> None:
    print_header("trained", "new tokens", "just after a step, ms", "the next call, ms", "ratio (range)")
    for name in ("LoRA", "all weights"):
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        model = kvpass.optimize(
            peft.get_peft_model(model, _lora()) if name == "LoRA" else model, speculate="off", strict=True
        )
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-5)
        for tokens in (4, 16):
            pairs = []
            for _ in range(3 * args.rounds + 2):
                text, *prompts = torch.randint(100, 10_000, (3, 1, 24))
                model.train()(input_ids=text, labels=text).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                model.eval()
                pairs.append([_seconds(model, prompt, tokens) for prompt in prompts])
            times = (f"{1e3 * median(own):.0f}" for own in zip(*pairs[2:], strict=True))
            print_row(name, tokens, *times, median_and_range([first / then for first, then in pairs[2:]], 2))
        kvpass.restore(model)


def _seconds(model: Any, prompt: torch.Tensor, tokens: int) -> float:
    started = time.perf_counter()
    model.generate(
        input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, eos_token_id=None
    )
    return time.perf_counter() - started


def main() -> None:
    parser, parts = Parser(__doc__, SMALL_MODEL, rounds=4), {"grpo": grpo, "rebinding": rebinding}
    parser.add_choices("--parts", parts)
    parser.add_argument("--tokens", type=count, default=128, help="in a completion, at most")
    parser.add_argument("--mixed", action="store_true", help="GRPO with bf16 autocast, and not in fp32")
    args = parser.start()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
