"""Where borrowed KV loses answers: `make bench-chunk_losses`.

Some of it is replaced by the cold run's, which is the best that any repair of the same tokens could do.
"""

from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

import kvpass
from benchmarks.arguments import Parser, count
from benchmarks.questions import Question, towns
from benchmarks.tables import print_header, print_row
from kvpass.kernels.step import Step
from kvpass.runtime.chunks import selection
from kvpass.runtime.chunks.repair import interest_of
from kvpass.runtime.request import Request

_SHARE = 0.25
KV = list[tuple[Tensor, Tensor]]  # by layer


class _Trial:
    """Documents whose KV can be set at will, and questions after them."""

    def __init__(self, engine: Any, tokens: list[int], allows_chunks: bool) -> None:
        self.tokens, self._decoder = tokens, engine.decoder
        # In a step of their own, these leave the documents' KV as it was borrowed.
        request = Request([*tokens, *[0] * 16], allows_chunks=allows_chunks, shared_tokens=len(tokens))
        engine.run([request])
        with engine.exclusive() as cache:
            cache.allocate(request, len(tokens) + 128)
            self._tables = cache.tables_of(request)
        self.kv = self._read(len(tokens))

    def _read(self, length: int) -> KV:
        layers = range(len(self._decoder.plan.layers))
        return [self._decoder.kv.read(layer, self._tables, length) for layer in layers]

    def ask(self, kv: KV, more: list[int], watches: bool = False) -> tuple[Tensor, np.ndarray]:
        """The next token's probabilities, and the new tokens' interest in the documents."""
        start, end = len(self.tokens), len(self.tokens) + len(more)
        for layer, (keys, values) in enumerate(kv):
            self._decoder.kv.write(layer, self._tables, 0, keys, values)
        step = Step(more, list(range(start, end)), [len(more)], [self._tables[0].exact], [len(more) - 1])
        layers = range(len(kv) // 4, len(kv) * 7 // 8) if watches else range(0)
        logits, queries = self._decoder.watch(step, layers)
        interest = torch.zeros(end)
        for layer, own in zip(layers, queries, strict=True):
            interest += interest_of(own, self._decoder.kv.read(layer, self._tables, end)[0])
        return logits[0].softmax(-1), interest[:start].numpy()


@torch.inference_mode()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--questions", type=count, default=12)
    args = parser.start()
    with torch.inference_mode(False):
        model, tokenizer = kvpass.load(args.model, reuse="chunks", recompute=0, strict=True)
    engine, case = model.generate.current_engine(), towns(0)
    chat = [{"role": "user", "content": "\0"}]
    head, tail = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False).split("\0")

    def ids(*texts: str) -> list[int]:
        return [token for text in texts for token in tokenizer(text, add_special_tokens=False)["input_ids"]]

    kvpass.cache(model).warm(ids(head, *case.seen))
    stale, cold = (_Trial(engine, ids(head, *case.asked), borrows) for borrows in (True, False))
    results: dict[str, list[tuple[float, float]]] = {}
    for question in case.questions[: args.questions]:
        lead, answer = ids(question.lead), ids(f" {question.answers[0]}")
        # A number begins with a blank, and a year with 1.
        lead, answer = (lead + answer[:2], answer[2]) if len(answer) > 4 else (lead, answer[0])
        asked = ids(question.text + tail)
        for name, kv, found in _mixtures(stale, cold, asked, lead, _sentence_of(question, ids, cold.tokens)):
            results.setdefault(name, []).append((float(stale.ask(kv, asked + lead)[0][answer]), found))
    print_header("the cold run's KV in", "probability of the answer", "of the need, found")
    for name, own in results.items():
        print_row(name, *(f"{fmean(column):.0%}" for column in zip(*own, strict=True)))


def _sentence_of(question: Question, ids: Callable[[str], list[int]], tokens: list[int]) -> np.ndarray:
    """The positions of the one that has the answer."""
    sentence = ids(f" {question.lead} {question.answers[0]}.")[1:]
    start = next(at for at in range(len(tokens)) if tokens[at : at + len(sentence)] == sentence)
    return np.arange(start - 1, start + len(sentence))


def _mixtures(
    stale: _Trial, cold: _Trial, asked: list[int], lead: list[int], sentence: np.ndarray
) -> Iterator[tuple[str, KV, float]]:
    """A token's need is its deviation, times the attention that it gets up to the answer, stale and cold."""
    pairs, every = list(zip(stale.kv, cold.kv, strict=True)), np.arange(len(cold.tokens))
    deviation = sum((ours[0].float() - true[0]).square().sum((0, 2)) for ours, true in pairs).sqrt().numpy()
    read = sum(np.sqrt(stale.ask(own.kv, asked + lead, watches=True)[1]) for own in (stale, cold))
    need, by_question = read * deviation, stale.ask(stale.kv, asked, watches=True)[1] * (deviation > 0)

    def best(worth: np.ndarray, share: float = _SHARE) -> np.ndarray:
        return selection.best(worth, every, round(share * len(every)))

    choices = {
        "no token": every[:0],
        "the sentence with the answer": sentence,
        f"the {_SHARE:.0%} that deviate most": best(deviation),
        "the 15% that the question reads most": best(by_question, 0.15),
        f"{_SHARE:.0%}, in spans around those": best(selection.worth_of(by_question)),
        f"the {_SHARE:.0%} with the greatest need": best(need),
        "all tokens": every,
    }
    for name, chosen in choices.items():
        mask = torch.from_numpy(np.isin(every, chosen))[:, None]
        kv = [(true[0].where(mask, ours[0]), true[1].where(mask, ours[1])) for ours, true in pairs]
        yield name, kv, np.square(need[chosen]).sum() / np.square(need).sum()
    for eighths in (3, 6):
        layers = len(pairs) * eighths // 8
        yield f"the first {layers} layers", cold.kv[:layers] + stale.kv[layers:], np.nan


if __name__ == "__main__":
    main()
