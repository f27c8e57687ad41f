"""Reuse and speculation on a model with recurrent layers: `make bench-hybrids`.

With random weights it cannot edit. So a trained model writes the edits, and a logits processor follows them.
"""

import argparse
import random
from statistics import median
from typing import Any

import torch
from torch import Tensor

import kvpass
from benchmarks import tasks
from benchmarks.architectures import RANDOM, source_of
from benchmarks.arguments import MODEL, Parser, count
from benchmarks.tables import median_and_range, print_header, print_row

_QUESTION, _REPLY, _REWRITTEN = 25, 100, 4  # tokens


def _ask(model: Any, prompt: list[int], tokens: int = 1, **settings: Any) -> tuple[list[int], Any]:
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=tokens, eos_token_id=None, **settings)
    return ids[0].tolist(), kvpass.report(model).last


def reuse(model: Any, args: argparse.Namespace) -> None:
    def new(tokens: int) -> list[int]:
        return random.choices(range(model.config.vocab_size), k=tokens)

    kvpass.optimize(model, speculate="off", strict=True)
    cases: dict[str, list[tuple[int, float]]] = {}
    for _ in range(args.rounds):
        kvpass.cache(model).clear()
        # Of several lengths, as what is computed again depends on where the blocks end.
        document = new(args.document + random.randrange(64))
        text, cold = _ask(model, first := document + new(_QUESTION), _REPLY)
        follow_ups = {
            "the next turn": (len(text) - 1, text + new(_QUESTION)),
            "the next turn, with the last rewritten": (
                len(first) - _REWRITTEN,
                first[:-_REWRITTEN] + text[-_QUESTION:] + new(_QUESTION),
            ),
            "a second question": (len(document), document + new(_QUESTION)),
        }
        for name, (known, prompt) in follow_ups.items():
            warm = _ask(model, prompt)[1]
            cases.setdefault(name, []).append((known - warm.reused_tokens, cold.ttft_s / warm.ttft_s))
    print_header("prompt", "most known tokens computed again", "first token, times as soon as cold (range)")
    for name, results in cases.items():
        print_row(name, max(again for again, _ in results), median_and_range([ratio for _, ratio in results]))


def _edits(kind: str, wanted: int) -> list[tuple[list[int], list[int]]]:
    """Prompts, each with the text that it grows to."""
    writer, tokenizer = kvpass.load(MODEL, dtype=torch.bfloat16)
    edits = []
    for request in tasks.code_edits() if kind == "code" else tasks.text_edits():
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": request}], add_generation_prompt=True, return_tensors="pt"
        )
        text, length = writer.generate(**inputs, max_new_tokens=192)[0].tolist(), inputs["input_ids"].shape[1]
        edits += [] if tasks.loops(text[length:]) or len(text) < length + 2 else [(text[:length], text)]
        if len(edits) == wanted:
            break
    return edits


def editing(model: Any, args: argparse.Namespace) -> None:
    print_header("edits of", "plain tokens/s", "with drafts", "times plain (range)", "tokens a step")
    for kind in ("code", "text"):
        plain, drafted = [], []
        for prompt, text in _edits(kind, args.count):

            def follow(ids: Tensor, scores: Tensor, text: list[int] = text) -> Tensor:
                scores[0, text[ids.shape[1]]] = torch.inf
                return scores

            for calls, speculate in ((plain, "off"), (drafted, "auto")):
                kvpass.optimize(model, speculate=speculate, strict=True)  # anew, so that nothing is left
                calls.append(_ask(model, prompt, len(text) - len(prompt), logits_processor=[follow])[1])
        ratios = [
            ours.tokens_per_s / theirs.tokens_per_s for ours, theirs in zip(drafted, plain, strict=True)
        ]
        speeds = (f"{median(call.tokens_per_s for call in calls):.1f}" for calls in (plain, drafted))
        print_row(
            kind, *speeds, median_and_range(ratios), f"{median(c.tokens_per_step for c in drafted):.1f}"
        )


def chats(model: Any, args: argparse.Namespace) -> None:
    kvpass.optimize(model, speculate="off", cache_memory=args.cache_memory, strict=True)
    texts, most = [], 0
    for _ in range(100):
        texts.append(_ask(model, random.choices(range(model.config.vocab_size), k=args.chat))[0])
        most = max(most, (stats := kvpass.cache(model).stats()).memory_bytes)
    resumed = next((n for n, text in enumerate(texts[::-1]) if not _ask(model, text)[1].reused_tokens), 100)
    print_header("cache_memory, MiB", "most in use", "states kept", "latest chats that go on")
    print_row(stats.memory_limit >> 20, most >> 20, stats.states, resumed)


def main() -> None:
    parser, parts = (
        Parser(__doc__, model=None, rounds=5),
        {"reuse": reuse, "editing": editing, "chats": chats},
    )
    parser.add_argument("--model", default="qwen3.5-0.8b", help=f"a trained one, or of {', '.join(RANDOM)}")
    parser.add_choices("--parts", parts)
    parser.add_argument("--document", type=count, default=3000, help="its tokens")
    parser.add_argument("--count", type=count, default=5, help="edits of each kind")
    parser.add_argument("--chat", type=count, default=600, help="tokens in each of 100 chats")
    parser.add_argument("--cache-memory", default="2GiB", help="for those")
    args = parser.start()
    random.seed(0)
    model, _ = kvpass.load(
        source_of(args.model) if args.model in RANDOM else args.model, dtype=torch.bfloat16
    )
    for part in args.parts:
        parts[part](model, args)


if __name__ == "__main__":
    main()
