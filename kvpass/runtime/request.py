import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

from torch import Generator, Tensor

from kvpass.kernels.sampling import Truncation
from kvpass.runtime.cache.prefix import Salt
from kvpass.runtime.cache.reuse import Reuse
from kvpass.runtime.draft import Proposer, VerifiedDraft
from kvpass.runtime.overlay import NO_OVERLAY, Overlay
from kvpass.runtime.prefill import Prefill

if TYPE_CHECKING:
    from kvpass.runtime.cache.prefix_cache import PrefixCache

AnyRequest = TypeVar("AnyRequest", bound="Request")


@dataclass(eq=False)
class Request:
    """One sequence. Its owner appends tokens and adds it to the engine, which catches up with them."""

    tokens: list[int]
    salt: Salt = None  # it shares KV only with requests of the same salt
    max_length: int = 0  # the most tokens that it may come to compute, if that is known
    max_step_tokens: int | None = None
    shared_tokens: int = sys.maxsize  # only the KV of so many of its first tokens is reused, or kept
    # A random name for a sender who has no salt, and so does not trust the others who have none. Requests of
    # different clients share whole blocks and whole texts, and no drafts: a guess at one token shows nothing.
    client: bytes | None = None
    overlay: Overlay = NO_OVERLAY
    allows_chunks: bool = False  # its prompt may take approximate KV
    keeps_all_kv: bool = False  # even behind a window, as its owner will read that
    rewinds_to: int = 0  # its owner may yet change its tokens from here on
    proposer: Proposer | None = None
    draws: tuple[Truncation, Generator] | None = None  # how its owner samples, if with one draw for a token
    # `on_logits(position, logits, hidden states)` gets those from `logits_from` on, until the next step.
    logits_from: int = sys.maxsize
    on_logits: Callable[[int, Tensor, Tensor | None], None] | None = None

    # The engine sets the rest.
    arrival: int = field(default_factory=itertools.count().__next__, init=False)  # the younger gives way
    thread: int = field(default=0, init=False)  # that added it last
    computed: int = field(default=0, init=False)  # how many tokens have their KV
    is_ready: bool = field(default=False, init=False)  # it has its logits, or an error
    logits: Tensor | None = field(default=None, init=False)  # [1, vocabulary], after its last token
    # If its proposer reads them: the hidden states of its last few computed tokens, or of a draft's nodes.
    hidden: Tensor | None = field(default=None, init=False)
    error: Exception | None = field(default=None, init=False)
    reuse: Reuse | None = field(default=None, init=False)
    steps: int = field(default=0, init=False)  # since its first logits
    # Its latest draft, of which only the root counts as computed yet.
    verified: VerifiedDraft | None = field(default=None, init=False)
    prefill: Prefill | None = field(default=None, init=False)  # from its look-up, until that has ended

    @property
    def scope(self) -> Salt:
        """What drafters learn from a text serves only the requests of its scope."""
        return self.client or self.salt

    @property
    def pending(self) -> int:
        return self.prefill.pending if self.prefill else len(self.tokens) - self.computed

    def twin(self: AnyRequest) -> AnyRequest:
        """With the same text, and no KV yet."""
        twin = replace(self, tokens=self.tokens.copy())
        for name in ("arrival", "thread", "logits", "reuse", "steps"):
            setattr(twin, name, getattr(self, name))
        return twin

    def table_rows(self, positions: list[int]) -> list[int]:
        """The row of the position table for each of these."""
        return self.overlay.rows_for(positions)

    def draft_limit(self) -> int:
        """The length that a draft may take it to."""
        return self.max_length

    def before_scheduling(self, cache: "PrefixCache") -> None:
        """It has new tokens."""
