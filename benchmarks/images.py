"""A model with a vision tower, against transformers: `make bench-images`."""

import random
import time
from collections import defaultdict
from statistics import median
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from transformers import AutoModelForImageTextToText

import kvpass
from benchmarks.arguments import DTYPES, Parser, count
from benchmarks.tables import median_and_range, print_header, print_row

_QUESTIONS = "Describe this picture in detail.", "Which colours does it have, and where are they?"


class Reply(NamedTuple):
    tokens: list[int]
    first_token_s: float
    token_s: float


def _picture(seed: int) -> Image.Image:
    """Of a photo's usual shape."""
    draw, picture = random.Random(seed).randrange, Image.new("RGB", (1024, 768), "white")
    for _ in range(5):
        x, y, size = draw(800), draw(550), 80 + draw(200)
        ImageDraw.Draw(picture).ellipse((x, y, x + size, y + size), (draw(256), draw(256), draw(256)))
    return picture


def _reply(model: Any, inputs: Any, tokens: int) -> Reply:
    times = [time.perf_counter()]

    def note(ids: Tensor, _: Any, **__: Any) -> Tensor:
        times.append(time.perf_counter())
        return torch.tensor([False])

    ids = model.generate(**inputs, max_new_tokens=tokens, eos_token_id=None, stopping_criteria=[note])
    return Reply(ids[0, -tokens:].tolist(), times[1] - times[0], (times[-1] - times[1]) / (tokens - 1))


def main() -> None:
    parser = Parser(__doc__, "HuggingFaceTB/SmolVLM-256M-Instruct", rounds=3)
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--peer-dtype", choices=DTYPES, help="of transformers, if it is faster in another")
    parser.add_argument("--tokens", type=count, default=48, help="in a reply")
    args = parser.start()
    ours, processor = kvpass.load(args.model, dtype=DTYPES[args.dtype], speculate="off", strict=True)
    theirs = AutoModelForImageTextToText.from_pretrained(
        args.model, dtype=DTYPES[args.peer_dtype or args.dtype]
    )

    def inputs_for(picture: Image.Image, question: str) -> Any:
        content = [{"type": "image", "image": picture}, {"type": "text", "text": question}]
        settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        return processor.apply_chat_template(
            [{"role": "user", "content": content}], **settings, return_tensors="pt"
        )

    for model in (ours, theirs):
        _reply(model, inputs_for(Image.new("RGB", (512, 32)), _QUESTIONS[0]), 2)
    seconds, same = defaultdict[str, list[tuple[float, float]]](list), 0
    for seed in range(args.rounds):
        for name, question in zip(("a new image", "a known image"), _QUESTIONS, strict=True):
            inputs = inputs_for(_picture(seed), question)
            own, other = (_reply(model, inputs, max(2, args.tokens)) for model in (ours, theirs))
            seconds[f"the first token, on {name}"].append((own.first_token_s, other.first_token_s))
            seconds["each later token"].append((own.token_s, other.token_s))
            same += own.tokens == other.tokens
    print_header("time to", "kvpass, ms", "transformers, ms", "times as fast (range)")
    for name, pairs in sorted(seconds.items(), reverse=True):
        times = (f"{1e3 * median(own):,.0f}" for own in zip(*pairs, strict=True))
        print_row(name, *times, median_and_range([other / own for own, other in pairs], 2))
    print(f"\nThe prompts have {inputs['input_ids'].shape[1]} tokens.")
    print(f"{same} of {2 * args.rounds} replies have transformers' tokens.")


if __name__ == "__main__":
    main()
