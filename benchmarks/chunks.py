"""What `reuse="chunks"` saves and costs. Run it with nothing else running: `make bench-chunks`."""

import functools
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import mean, median

import torch
import transformers
from torch import Tensor

import kvpass
from benchmarks.arguments import Parser, count
from benchmarks.questions import Case, Question, source_file, towns
from benchmarks.tables import print_header
from kvpass.weights.model_tensors import replicate

_TASKS = {
    "reordered": "documents of an earlier prompt, in a new order",
    "warmed": "documents that were warmed one by one",
    "edited": "a source file after an edit near its top",
}
_REPLY_TOKENS = 24  # for each answer


@dataclass
class Results:
    # To the first token, but not on a hit of the exact prefix.
    seconds: list[float] = field(default_factory=list)
    found: list[float] = field(default_factory=list)  # the share of that prompt
    right: list[bool] = field(default_factory=list)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--weights", choices=["int8", "int4"])
    parser.add_choices("--tasks", _TASKS)
    parser.add_argument("--cases", type=count, default=4, help="each has 26 questions")
    parser.add_argument("--recompute", type=float, nargs="+", default=[None], help="shares to try")
    args = parser.start()
    cold, tokenizer = kvpass.load(args.model, weights=args.weights, strict=True)
    chunked = {
        share: kvpass.optimize(replicate(cold), reuse="chunks", recompute=share, strict=True)
        for share in args.recompute
    }

    results: dict[tuple[str, object], Results] = defaultdict(Results)
    for seed in range(args.cases):
        asked_cold: dict[object, Results] = {}
        for task in args.tasks:
            print(f"case {seed + 1} of {args.cases}: {task}", file=sys.stderr)
            case = (make := source_file if task == "edited" else towns)(seed)
            if make not in asked_cold:
                kvpass.cache(cold).clear()
                asked_cold[make] = ask(cold, tokenizer, case)
            _extend(results[task, "cold"], asked_cold[make])
            for share, model in chunked.items():
                show(model, tokenizer, case, one_by_one=task == "warmed")
                _extend(results[task, share], ask(model, tokenizer, case))

    print_header("task", "`recompute`", "found", "first token", "against cold", "right", "of cold's")
    for (task, share), ours in results.items():
        setting = "default" if share is None else share
        print(f"| {_TASKS[task]} | {setting} | {row(ours, results[task, 'cold'])} |")


def row(ours: Results, cold: Results) -> str:
    speed = median(cold.seconds) / median(ours.seconds)
    return (
        f"{mean(ours.found):.0%} | {median(ours.seconds):.2f} s | {speed:.1f}x | "
        f"{sum(ours.right)} of {len(ours.right)} | {sum(ours.right) / max(1, sum(cold.right)):.0%}"
    )


def show(
    model: torch.nn.Module, tokenizer: transformers.PreTrainedTokenizerBase, case: Case, one_by_one: bool
) -> None:
    """Afterwards the model has seen the case's texts, and nothing else."""
    (cache := kvpass.cache(model)).clear()
    if one_by_one:
        cache.warm(tokenizer(case.seen)["input_ids"])
    else:
        model.generate(**_prompt(tokenizer, case.seen, Question("What is this about?", ())), max_new_tokens=1)


def ask(model: torch.nn.Module, tokenizer: transformers.PreTrainedTokenizerBase, case: Case) -> Results:
    """With prefix reuse, only the first question is cold. With chunks, each is repaired for itself."""
    results = Results()
    for question in case.questions:
        inputs = _prompt(tokenizer, case.asked, question)
        length = inputs["input_ids"].shape[1]
        is_answered = functools.partial(_is_answered, tokenizer, question, length)
        output = model.generate(
            **inputs,
            max_new_tokens=_REPLY_TOKENS * len(question.answers),
            do_sample=False,
            stopping_criteria=[is_answered],
        )
        results.right.append(bool(is_answered(output)))
        if (last := kvpass.report(model).last).approximate_tokens or not results.seconds:
            results.seconds.append(last.ttft_s)
            results.found.append(last.reused_tokens / last.prompt_tokens)
    return results


def _is_answered(
    tokenizer: transformers.PreTrainedTokenizerBase, question: Question, length: int, ids: Tensor, *_: object
) -> Tensor:
    reply = tokenizer.decode(ids[0, length:])
    return torch.tensor([all(answer in reply for answer in question.answers)])


def _prompt(
    tokenizer: transformers.PreTrainedTokenizerBase, parts: list[str], question: Question
) -> dict[str, Tensor]:
    messages = [{"role": "user", "content": "".join(parts) + question.text}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return dict(tokenizer(text, add_special_tokens=False, return_tensors="pt"))


def _extend(results: Results, more: Results) -> None:
    for name, values in vars(more).items():
        getattr(results, name).extend(values)


if __name__ == "__main__":
    main()
