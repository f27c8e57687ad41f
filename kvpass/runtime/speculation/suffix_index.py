from collections.abc import Sequence

import numpy as np

from kvpass.runtime.cache.prefix import Salt
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.drafter import Candidate, Drafter, Path, Source, context_of

# By a suffix's length: the odds that it goes on as it did before, if it has only ever gone on one way.
_ODDS = {16: 30.0, 8: 6.0, 5: 2.5, 3: 1.2, 2: 0.45, 1: 0.2}
_LONGEST = max(_ODDS)
_SURE = {length: Source(f"a suffix of {length}", odds) for length, odds in _ODDS.items()}
_MIXED = {
    length: Source(f"a suffix of {length} that has gone on in several ways", odds**0.5 / 5)
    for length, odds in _ODDS.items()
}
# 4 MiB, for the suffixes of about the last 50,000 tokens.
_ENTRIES = 1 << 19
# An entry is 31 bits of its suffix's hash, whether it is mixed, and the token that followed it last.
_CHECK, _IS_MIXED, _TOKEN = (1 << 64) - (1 << 33), 1 << 32, (1 << 32) - 1
_RUN = 64


class SuffixIndex(Drafter):
    """What followed the text's last tokens before, in this text or an earlier one.

    It is a hash table of fixed size, in which a new suffix takes the place of an old one.
    """

    def __init__(self) -> None:
        self._entries = np.zeros(_ENTRIES, np.uint64).data

    def read(self, request: Request, start: int) -> None:
        tokens = request.tokens
        for first in range(start, len(tokens), _RUN):
            run = range(first, min(first + _RUN, len(tokens)))
            # A chat's history comes again with every turn.
            if len(run) < _RUN or not all(self._knows(request, position) for position in run[::-_LONGEST]):
                for position in run:
                    self._add(
                        request.scope, tuple(tokens[max(0, position - _LONGEST) : position]), tokens[position]
                    )

    def candidates(self, requests: Sequence[Request], paths: Sequence[Path]) -> list[list[Candidate]]:
        return [
            self._candidates(r.scope, context_of(r, path, _LONGEST))
            for r, path in zip(requests, paths, strict=True)
        ]

    def _candidates(self, scope: Salt, context: Path) -> list[Candidate]:
        """Each token counts once, for the longest suffix that it followed."""
        candidates: dict[int, Candidate] = {}
        for length in _ODDS:
            if length <= len(context) and (entry := self._find(scope, context[-length:])):
                sources = _MIXED if entry & _IS_MIXED else _SURE
                candidates.setdefault(entry & _TOKEN, Candidate(entry & _TOKEN, sources[length]))
        return list(candidates.values())

    def _knows(self, request: Request, position: int) -> bool:
        entry = self._find(request.scope, tuple(request.tokens[max(0, position - _LONGEST) : position]))
        return entry > 0 and entry & _TOKEN == request.tokens[position]

    def _find(self, scope: Salt, suffix: Path) -> int:
        key = hash((scope, suffix))
        entry: int = self._entries[key % _ENTRIES]
        return entry if entry & _CHECK == key & _CHECK else 0

    def _add(self, scope: Salt, context: Path, token: int) -> None:
        for length in _ODDS:
            if length <= len(context):
                key = hash((scope, context[-length:]))
                new, old = key & _CHECK | token & _TOKEN, self._entries[key % _ENTRIES]
                is_mixed = old != new and old & _CHECK == key & _CHECK
                self._entries[key % _ENTRIES] = new | _IS_MIXED if is_mixed else new
