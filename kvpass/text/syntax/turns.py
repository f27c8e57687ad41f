"""Learns what stands around a reply's thought and its text."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvpass.text.syntax.forms import IN_BLOCKS, TAG, ThoughtSyntax
from kvpass.text.syntax.probes import SWITCHES, TEXT, THOUGHT, Message, Probes, common_start, reply

_FIELDS = "reasoning_content", "reasoning", "thinking", "thought", "tool_plan"
_CLOSING = re.compile(r"</(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/THINK\]")


class Turn(NamedTuple):
    """header [thought] text_opening TEXT ending"""

    header: str  # from the end of the question on
    thought: ThoughtSyntax | None
    text_opening: str
    ending: str  # with all that the template writes after it
    space: str = ""  # in the place of a text's opening

    def without_lead(self, turn: str) -> str:
        """Without its header and an empty thought."""
        turn = turn.removeprefix(common_start(turn, self.header))
        if self.thought is None:
            return turn
        opening, closing = (re.escape(part.strip()) for part in self.thought[:2])
        space = "".join(f"{own}?" for own in self.thought.closing.removeprefix(self.thought.closing.rstrip()))
        return re.sub(rf"^\s*(?:{opening}\s*)?{closing}{space}", "", turn)


def learn_turn(probes: Probes, sources: Iterable[str]) -> Turn:
    """`sources` are the template and the added tokens, which may name a thought's tags."""
    before, _, ending = probes.after_question(reply(TEXT)).partition(TEXT)
    prompt, without = (
        probes.after_question(add_generation_prompt=True, **dict.fromkeys(SWITCHES, on))
        for on in (True, False)
    )
    header = common_start(prompt, before or prompt)
    if (shared := common_start(header, without)).strip():
        header = shared
    turn = next(_from_messages(probes, header, prompt, before, ending), None)
    if turn is None and (tag := next(filter(None, map(_CLOSING.search, sources)), None)):
        opening, closing = map(probes.markers.marked, (tag[0].replace("/", ""), tag[0]))
        header = header.partition(opening)[0].partition(closing)[0]
        turn = Turn(header, ThoughtSyntax(f"{opening}\n", f"\n{closing}\n\n", None), "", ending)
    turn = turn or Turn(header, None, "", ending)
    opening = turn.without_lead(before)
    # Otherwise the prompt and a finished turn differ in ways that are no part of a reply.
    is_in_reply = opening.strip() and not prompt.endswith(opening) and probes.until_end(opening) == opening
    if turn.thought is None and opening.isspace() and before == prompt + opening:
        return turn._replace(space=opening)
    return turn._replace(text_opening=opening if is_in_reply and prompt.startswith(turn.header) else "")


def _from_messages(probes: Probes, header: str, prompt: str, plain: str, ending: str) -> Iterator[Turn]:
    """`plain` leads up to a text that has no thought. Some templates keep a thought only before a call."""
    calls: tuple[Message, ...]
    for calls in ((), ({},)):
        for field, message in _with_thoughts(calls):
            before, found, after = probes.after_question(message).partition(THOUGHT)
            closing = after.partition(TEXT)[0] if TEXT in after else _first_tag(after)
            if not (found and closing.strip()) or re.search("['\"]type['\"]", before):
                continue
            own = common_start(before, header)
            opening = before.removeprefix(own)
            # Then `plain` has an empty thought.
            is_always_there = not plain or _first_tag(closing).strip() in plain.removeprefix(own)
            if not opening.strip() and is_always_there and (tags := list(TAG.finditer(before))):
                own, opening = before[: tags[-1].start()], before[tags[-1].start() :]
            opening = opening if opening.strip() else prompt.removeprefix(own)
            if not is_always_there and (text_opening := plain.removeprefix(own)).strip():
                closing = closing.removesuffix(text_opening)
            if opening.strip() and closing.strip():
                yield Turn(own, ThoughtSyntax(opening, closing, field), "", ending)


def _first_tag(text: str) -> str:
    """With the white space around it."""
    found = re.match(rf"\s*(?:{TAG.pattern})\s*", text)
    return found[0] if found else text if len(text) < 40 else ""


def _with_thoughts(calls: tuple[Message, ...]) -> Iterator[tuple[str, Message]]:
    for field in _FIELDS:
        yield field, reply("" if calls else TEXT, *calls) | {field: THOUGHT}
    yield (
        IN_BLOCKS,
        reply([{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": TEXT}], *calls),
    )
