from dataclasses import dataclass, field

from torch import Tensor


@dataclass(eq=False)
class Request:
    """One sequence. Its owner appends tokens, and the engine catches up with them."""

    tokens: list[int]
    chunk: int | None = None  # the most of its tokens in one step
    computed: int = 0  # how many tokens have their KV in `blocks`
    blocks: list[int] = field(default_factory=list)
    logits: Tensor | None = None  # [vocabulary], after the last computed token

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed
