"""Rows that are padded on the right, as transformers continues them.

It takes the first token from the logits of the row's last pad, which sees the prompt but not itself. The pad
has position 0, so the reply's positions begin at 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from kvpass.kernels.plan import Plan
from kvpass.kernels.step import BLOCK_SIZE, Patch
from kvpass.runtime.engine import Engine
from kvpass.runtime.overlay import Span
from kvpass.runtime.request import Request


@dataclass(eq=False)
class RightPadded(Request):
    """Its `shared_tokens` are its prompt's."""

    with_pad: Request | None = None  # the prompt, and then the pad

    @property  # type: ignore[misc]
    def logits(self) -> Tensor | None:
        own = vars(self).get("_logits")
        is_first = own is not None and len(self.tokens) == self.shared_tokens
        return self.with_pad.logits if is_first and self.with_pad else own

    @logits.setter
    def logits(self, logits: Tensor | None) -> None:
        self._logits = logits


def right_padded(plan: Plan, prompt: Request, pad: Tensor, position: int) -> RightPadded:
    """`pad` is its id or its embedding."""
    length, overlay = len(prompt.tokens), prompt.overlay
    rows = overlay.rows_for(list(range(length)))
    # With the token before it, whose block is still exact only in its own step.
    start = min([length - 1, *(span.start for span in overlay.spans if span.end == length)])
    spans = [*(span for span in overlay.spans if span.end < length), Span(start, length + 1, length - 1)]
    patches = [
        *overlay.patches,
        *([Patch(plan.embeddings, length, pad[None])] if pad.dim() and plan.embeddings else ()),
    ]
    fields: dict[str, Any] = {
        "salt": prompt.salt,
        "shared_tokens": length,
        "max_step_tokens": prompt.max_step_tokens,
    }
    with_pad = Request(
        [*prompt.tokens, 0 if pad.dim() else int(pad)],
        overlay=replace(overlay, patches=patches, spans=spans, table_rows=[*rows, position]),
        logits_from=length - 1,
        **fields,
    )
    later = replace(overlay, table_rows=[*rows, position + 1])
    return RightPadded(
        prompt.tokens, max_length=prompt.max_length, overlay=later, with_pad=with_pad, **fields
    )


def read_pads(engine: Engine, requests: Sequence[Request]) -> None:
    """Computes the pads' logits, and leaves the prompts cached."""
    pairs = [(r, r.with_pad) for r in requests if isinstance(r, RightPadded) and r.with_pad]
    if not (padded := [with_pad for _, with_pad in pairs]):
        return
    with engine.serving(padded):
        engine.run(padded)
        with engine.exclusive() as cache:
            for request, with_pad in pairs:
                request.reuse = with_pad.reuse
                if with_pad.computed % BLOCK_SIZE:  # else the pad has filled a block, which may be sealed
                    cache.rewind(with_pad, request.shared_tokens)
