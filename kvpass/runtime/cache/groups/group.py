from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from kvpass.kernels.step import Step
from kvpass.runtime.cache.index import Entry
from kvpass.runtime.request import Request


class StateGroup(ABC):
    """The state of some layers: for each running request, and for the entries of the index."""

    @abstractmethod
    def first_block(self, request: Request, position: int) -> int:
        """The index of the first whose state the request needs, to go on from this position's block."""

    @abstractmethod
    def serves(self, request: Request, entries: Sequence[Entry]) -> int:
        """After how many of a text's entries it can go on, at most."""

    @abstractmethod
    def attach(self, request: Request, entries: Sequence[Entry]) -> None:
        """Starts a request after entries that it serves."""

    @abstractmethod
    def needs(self, request: Request, end: int, reserved: int) -> int:
        """The bytes that `allocate` would take."""

    @abstractmethod
    def allocate(self, request: Request, end: int, reserved: int) -> None:
        """Room for a step up to `end`, and for what it will keep of the first `reserved` tokens."""

    def fit_draft(self, request: Request, nodes: int) -> int:
        """For how many of a draft's nodes it has room, once their positions are allocated."""
        return nodes

    @abstractmethod
    def add_to(self, step: Step, request: Request, rows: range) -> None:
        """Tells the step where the state of these rows, which are the request's, comes from and goes."""

    @abstractmethod
    def keep_draft(self, request: Request, root: int, path: list[int]) -> None:
        """The text has taken these nodes of the draft whose root has this position."""

    @abstractmethod
    def rewind(self, request: Request, length: int) -> int:
        """Takes the request back to at most so many tokens, and returns to how many."""

    @abstractmethod
    def publish(self, request: Request, index: int, entry: Entry) -> None:
        """Gives the entry one of the request's blocks. If it has its own, the request takes that."""

    @abstractmethod
    def advance(self, request: Request, filled: range) -> None:
        """These blocks have just filled. Releases what the request will not read again."""

    def trim(self, request: Request) -> None:  # noqa: B027
        """Frees what lies beyond the request's computed tokens."""

    def shrink(self, request: Request) -> None:  # noqa: B027
        """Frees what the request, which has no draft, keeps only to go faster."""

    def store(self, entries: Sequence[Entry]) -> None:  # noqa: B027
        """A request has left this text. Tiers of the group's own may keep it."""

    @abstractmethod
    def fork(self, parent: Request, child: Request) -> None:
        """Shares what is published, and copies the rest, which takes `own_bytes`."""

    @abstractmethod
    def own_bytes(self, request: Request) -> int: ...

    @abstractmethod
    def release(self, request: Request) -> None: ...

    @abstractmethod
    def hold(self, entries: Iterable[Entry]) -> None:
        """Their state is not evicted until `let_go`."""

    @abstractmethod
    def let_go(self, entries: Iterable[Entry]) -> None: ...

    @abstractmethod
    def evict(self, entry: Entry) -> None:
        """Frees its state for an entry that no one holds."""

    @abstractmethod
    def kept_by(self, entry: Entry) -> tuple[bool, int]:
        """The kind and the number of the entry's block, which may be the null block."""

    @abstractmethod
    def footprint(self, request: Request, length: int) -> int:
        """The most bytes that a text of this length holds at once."""

    @abstractmethod
    def reset(self, entries: Iterable[Entry]) -> None:
        """Forgets all requests and holders. These entries are left."""
