"""A SentencePiece vocabulary's scores, as a list of merges.

SentencePiece joins the two neighbours that make the token with the best score, and among equals the leftmost.
The `tokenizers` library joins the pair that comes first in its list.
"""

from collections import defaultdict
from collections.abc import Container, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import groupby

Merge = tuple[str, str]
_LONGEST_TOKEN = 1024  # characters. The work for each is the square of its length.


def merges_of(scores: Mapping[str, float], vocabulary: Container[str]) -> list[Merge]:
    """`scores` has the tokens that merges may make. Raises ValueError if no list gives the same tokens."""
    if len(longest := max(scores, key=len, default="")) > _LONGEST_TOKEN:
        raise ValueError(f"a token has {len(longest):,} characters, and the limit is {_LONGEST_TOKEN:,}")
    _check_characters(scores, vocabulary)
    pairs = {token: found for token in scores if (found := _pairs_of(token, scores))}
    merges: list[Merge] = []
    tied: set[str] = set()
    for _, group in groupby(sorted(pairs, key=scores.__getitem__, reverse=True), scores.__getitem__):
        if len(tokens := list(group)) == 1:
            merges += pairs[tokens[0]]  # only one of them ever arises, so their order is of no account
        else:
            merges += _leftmost_first([pair for token in tokens for pair in pairs[token]])
            tied.update(tokens)
    # A better token would join as soon as its tied part is there, and cut in on the other ties.
    for token, found in pairs.items() if tied else ():
        if all(any(part in tied and scores[part] < scores[token] for part in pair) for pair in found):
            raise _no_order(token, *found[0])
    return merges


def _pairs_of(token: str, tokens: Container[str]) -> list[Merge]:
    cuts = range(len(token) - 1, 0, -1)
    return [(token[:cut], token[cut:]) for cut in cuts if token[:cut] in tokens and token[cut:] in tokens]


def _no_order(*tokens: str) -> ValueError:
    examples = ", ".join(repr(token[:30]) for token in tokens)
    return ValueError(f"tokenizer.ggml.scores has ties that give no order to tokens such as {examples}")


def _check_characters(tokens: Mapping[str, float], vocabulary: Container[str]) -> None:
    """A character that is no token becomes bytes, and no merge can join those."""
    if unknown := {character for character in set("".join(tokens)) if character not in vocabulary}:
        for token in tokens:
            for character, rest in ((token[0], token[1:]), (token[-1], token[:-1])):
                if character in unknown and (rest in tokens or len(rest) == 1):
                    raise ValueError(f"it has the token {token!r}, but not {character!r}")


def _leftmost_first(pairs: list[Merge]) -> list[Merge]:
    """Of pairs with one score, (a, b) must come before (b, c), and before any pair with ab in it."""
    order: TopologicalSorter[tuple[str, object]] = TopologicalSorter()
    placed: dict[tuple[str, object], list[Merge]] = defaultdict(list)
    for pair in pairs:
        left, right, joined = map(_repeated, (*pair, "".join(pair)))
        order.add(("free", left), ("taken from the left", left))
        if left == right:
            node: tuple[str, object] = ("free", left)
        else:
            order.add(node := ("pair", pair), ("free", left), ("made", left), ("made", right))
            order.add(("taken from the left", right), node)
        if joined != left:
            order.add(("made", joined), node)
        placed[node].append(pair)
    try:
        nodes = list(order.static_order())
    except CycleError:
        raise _no_order("".join(pairs[0]), "".join(pairs[-1])) from None
    # A run grows at its start for as long as it can.
    return [pair for node in nodes for pair in sorted(placed[node], key=lambda pair: -len(pair[0]))]


def _repeated(token: str) -> str:
    """All runs of one character count as that character."""
    return token if token.strip(token[0]) else token[0]
