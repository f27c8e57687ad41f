"""The engine's side of a beam search. transformers' own loop chooses the beams."""

import torch
from torch import Tensor

from kvpass.hf.progress import Progress
from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request


class Beams:
    """`requests` begins with one for each prompt, and always lists those that hold KV."""

    def __init__(self, engine: Engine, requests: list[Request], beams: int, progress: Progress) -> None:
        self._engine = engine
        self._requests = requests
        self._progress = progress
        self._prompts = len(requests)
        # Rows with the same text have the same request.
        self.rows = [request for request in requests for _ in range(beams)]

    def reorder(self, parents: Tensor) -> None:
        self.rows = [self.rows[parent] for parent in parents.tolist()]

    def logits(self, ids: Tensor) -> Tensor:
        """After the prompts the first time, and from then on after each row's last token."""
        progress = self._progress
        if progress.new_tokens:
            self._append(ids[:, -1].tolist())
            progress.rounds += 1
            progress.steps += self._engine.run(self._requests)
        else:
            self._engine.run(self._requests)
            progress.reuse = [request.reuse for request in self._requests if request.reuse]
        progress.add_tokens(self._prompts)
        return torch.stack([request.logits for request in self.rows])  # type: ignore[misc]

    def _append(self, tokens: list[int]) -> None:
        """A beam's first child is the same request, and any other a fork."""
        parents = set(self.rows)
        self._engine.release([request for request in self._requests if request not in parents], keep=False)
        self._requests[:] = dict.fromkeys(self.rows)
        children: dict[tuple[Request, int], Request] = {}
        for parent, token in dict.fromkeys(zip(self.rows, tokens, strict=True)):
            if parent in parents:
                parents.remove(child := parent)
            else:
                child = parent.twin()
                self._requests.append(child)
                self._engine.fork(parent, child)
            children[parent, token] = child
        for (_, token), child in children.items():
            child.tokens.append(token)
        self.rows = [children[key] for key in zip(self.rows, tokens, strict=True)]
