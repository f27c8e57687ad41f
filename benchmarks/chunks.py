"""What `reuse="chunks"` saves and costs, on texts that it was not tuned on: `make bench-chunks`.

Answers are the same bits on a busy machine, but times need a quiet one. So the two can be measured apart.
"""

import functools
import json
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

import kvpass
from benchmarks import held_out
from benchmarks.arguments import Parser, count
from benchmarks.prompts import read_text
from benchmarks.questions import Case, Question
from benchmarks.tables import print_header, print_row
from kvpass.weights.model_tensors import replicate

# The texts, and whether they were warmed one by one or seen in an earlier prompt.
_TASKS = {
    "alike": (held_out.ships, False),
    "alike-warmed": (held_out.ships, True),
    "subjects": (held_out.subjects, False),
    "subjects-warmed": (held_out.subjects, True),
    "edited": (held_out.module, False),
}
_REPLY_TOKENS = 28  # for each answer
_TOGETHER = 7  # questions in a batch, which changes no answer
_DEFAULT, _COLD = "default", "cold"
Record = dict[str, Any]  # of one case and setting, with lists that have an item for each question or round


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--text", type=Path, help="prose, in place of Python's language reference")
    parser.add_argument("--tasks", nargs="*", choices=_TASKS, default=list(_TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="each makes a case")
    parser.add_argument("--questions", type=int, default=25, help="of each case, up to 25")
    parser.add_argument("--rounds", type=int, default=2, help="of timing, in each case")
    parser.add_argument("--recompute", nargs="+", default=[_DEFAULT], help=f"shares, or {_DEFAULT}")
    parser.add_argument("--records", type=Path, help="a JSON Lines file to add to; all in it is shown")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--batch", type=count, default=_TOGETHER, help="questions at a time")
    args = parser.start()
    records = list(map(json.loads, args.records.open())) if args.records and args.records.exists() else []
    for record in _measure(args, records) if args.tasks else ():
        records.append(record)
        if args.records:
            with args.records.open("a") as file:
                print(json.dumps(record), file=file)
    _show(records)
    if args.plot:
        _plot(records, args.plot)


def _measure(args: Any, known: list[Record]) -> Iterator[Record]:
    cold, tokenizer = kvpass.load(args.model, strict=True, speculate="off")
    models = {_COLD: cold}
    for setting in args.recompute:
        share = None if setting == _DEFAULT else float(setting)
        options = {"reuse": "chunks", "recompute": share, "speculate": "off", "strict": True}
        models[setting] = kvpass.optimize(replicate(cold), **options)
    prose = read_text(args.text)
    for seed in args.seeds:
        for task in args.tasks:
            print(f"seed {seed}: {task}", file=sys.stderr)
            make, is_warmed = _TASKS[task]
            # Other texts for each task, so that their answers are independent.
            case = make(2 * seed + is_warmed, prose)
            questions = random.Random(seed).sample(case.questions, len(case.questions))
            names = {"model": args.model, "task": task, "seed": seed}
            answered = {r["setting"] for r in known if names.items() <= r.items() and r.get("right")}
            for setting, model in models.items():
                if asks := args.questions and setting not in answered:
                    kvpass.cache(model).clear()
                if setting != _COLD and (asks or args.rounds):
                    _show_texts(model, tokenizer, case, is_warmed)
                if asks:
                    asked = _answers(model, tokenizer, case, questions[: args.questions], args.batch)
                    yield names | {"setting": setting} | asked
            times = [_first_tokens(models, tokenizer, case, asked) for asked in questions[: args.rounds]]
            for setting in args.recompute if times else ():
                yield names | {"setting": setting, "faster": [own[_COLD] / own[setting] for own in times]}


def _show_texts(model: Any, tokenizer: PreTrainedTokenizerBase, case: Case, one_by_one: bool) -> None:
    """Afterwards the model has seen the case's texts, and nothing else."""
    (cache := kvpass.cache(model)).clear()
    if one_by_one:
        cache.warm(tokenizer(case.seen)["input_ids"])
    else:
        model.generate(**_prompts(tokenizer, case.seen, [Question("What is this?", ())]), max_new_tokens=1)


def _answers(
    model: Any, tokenizer: PreTrainedTokenizerBase, case: Case, questions: list[Question], batch: int
) -> Record:
    """The cold model computes the documents once. With chunks, each question has a repair of its own."""
    right, recomputed = dict[int, bool](), []
    by_length = sorted(range(len(questions)), key=lambda index: len(questions[index].answers))
    for start in range(0, len(questions), batch):
        own = [questions[index] for index in by_length[start : start + batch]]
        inputs = _prompts(tokenizer, case.asked, own)
        judge = functools.partial(_are_right, tokenizer, own, inputs["input_ids"].shape[1])
        most = _REPLY_TOKENS * max(len(question.answers) for question in own)
        output = model.generate(**inputs, max_new_tokens=most, do_sample=False, stopping_criteria=[judge])
        right |= zip(by_length[start:], judge(output).tolist(), strict=False)
        # If nothing is borrowed, all is computed.
        reuses = kvpass.report(model).last.reuse
        recomputed += [
            r.recomputed_tokens / r.approximate_tokens if r.approximate_tokens else 1 for r in reuses
        ]
    return {"right": [right[index] for index in sorted(right)], "recomputed": recomputed}


def _are_right(
    tokenizer: PreTrainedTokenizerBase, questions: list[Question], length: int, ids: Tensor, *_: object
) -> Tensor:
    replies = (
        tokenizer.decode(row[length:][: _REPLY_TOKENS * len(question.answers)]).lower()
        for row, question in zip(ids, questions, strict=True)
    )
    pairs = zip(replies, questions, strict=True)
    return torch.tensor([all(answer.lower() in reply for answer in own.answers) for reply, own in pairs])


def _first_tokens(
    models: dict[str, Any], tokenizer: PreTrainedTokenizerBase, case: Case, question: Question
) -> dict[str, float]:
    kvpass.cache(models[_COLD]).clear()
    seconds = {}
    for setting, model in models.items():
        model.generate(**_prompts(tokenizer, case.asked, [question]), max_new_tokens=1)
        seconds[setting] = kvpass.report(model).last.ttft_s
    return seconds


def _prompts(tokenizer: PreTrainedTokenizerBase, parts: list[str], questions: list[Question]) -> Any:
    chats = [[{"role": "user", "content": "".join(parts) + question.text}] for question in questions]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return tokenizer(texts, add_special_tokens=False, return_tensors="pt", padding=True, padding_side="left")


class _Summary:
    """Of one model and setting, on some tasks."""

    def __init__(self, records: list[Record], model: str, tasks: list[str], setting: str) -> None:
        chosen = [r for r in records if r["model"] == model and r["task"] in tasks]
        cold = {(r["task"], r["seed"]): r["right"] for r in chosen if r["setting"] == _COLD}
        own = [r for r in chosen if r["setting"] == setting]
        self.pairs = [
            pair
            for r in own
            for pair in zip(cold.get((r["task"], r["seed"]), ()), r.get("right", ()), strict=False)
        ]
        self.cold, self.right = (sum(pair[side] for pair in self.pairs) for side in (0, 1))
        self.recomputed = [share for r in own for share in r.get("recomputed", ())]
        self.faster = [ratio for r in own for ratio in r.get("faster", ())]

    def accuracy(self) -> tuple[float, float, float]:
        """Against the cold run's, and its 95% interval.

        That is the delta method's on the paired answers, with half a pair more of each kind that differs.
        """
        differing = sum(cold != right for cold, right in self.pairs) + 1
        spread = 1.96 * math.sqrt(differing / (self.cold * max(1, self.right)))
        ratio = self.right / self.cold
        return ratio, ratio * math.exp(-spread), ratio * math.exp(spread)


def _settings(records: list[Record]) -> list[str]:
    return sorted({record["setting"] for record in records} - {_COLD})


def _show(records: list[Record]) -> None:
    figures = "recomputed", "first token sooner by", "right: cold, with chunks", "lost, gained", "of cold's"
    print_header("model", "task", "`recompute`", *figures)
    groups = {task: [task] for task in _TASKS} | {"all documents": [t for t in _TASKS if t != "edited"]}
    for model in dict.fromkeys(record["model"] for record in records):
        for (name, tasks), setting in ((g, s) for g in groups.items() for s in _settings(records)):
            own, speed, answers = _Summary(records, model, tasks, setting), "", [""] * 3
            if own.faster:
                speed = f"{median(own.faster):.1f}x ({min(own.faster):.1f} to {max(own.faster):.1f})"
            if own.cold:
                lost, gained = (own.pairs.count((side, not side)) for side in (True, False))
                answers = [f"{own.cold}, {own.right} of {len(own.pairs)}", f"{lost}, {gained}"]
                answers.append("{:.0%} ({:.0%} to {:.0%})".format(*own.accuracy()))
            if own.faster or own.cold:
                share = f"{fmean(own.recomputed):.0%}" if own.recomputed else ""
                print_row(model.split("/")[-1], name, setting, share, speed, *answers)


def _plot(records: list[Record], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "kvpass"}
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    kinds = {"look-alike documents": "alike", "different subjects": "subjects", "an edited file": "edited"}
    model = records[0]["model"]
    for colour, (label, start) in enumerate(kinds.items()):
        tasks = [task for task in _TASKS if task.startswith(start)]
        for setting in _settings(records):
            if (own := _Summary(records, model, tasks, setting)).cold and own.faster:
                ratio, low, high = (100 * value for value in own.accuracy())
                point, is_default = (median(own.faster), ratio), setting == _DEFAULT
                style = {"marker": "*" if is_default else "o", "markersize": 15 if is_default else 5}
                bars = {"yerr": [[ratio - low], [high - ratio]], "elinewidth": 0.7}
                axes.errorbar(
                    *point, **bars, **style, color=f"C{colour}", label=label if is_default else None
                )
                axes.annotate(setting, point, (8, -3), textcoords="offset points", fontsize=8)
    axes.axhline(100, color="0.5", linewidth=0.8)
    axes.set(
        title=f"{model}, by `recompute`, with 95% intervals", xlabel="first token sooner by", xlim=(1, None)
    )
    axes.set(ylabel="right answers, in % of the cold run's", xmargin=0.1)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
