"""Learns how a template spells tool calls. Raises Unreadable where they fit none of the forms."""

import json
import re
from typing import Any, Literal

from kvpass.text.syntax.forms import FILLER, ID, INDEX, NAME, SLOTS, TAG, CallSyntax, Head, Pairs, ValueForm
from kvpass.text.syntax.probes import IDS, NAMES, TEXT, Probes, common_end, common_start, reply
from kvpass.text.syntax.turns import Turn

_VALUE, _NUMBER = "probe_value", 77
_SLOT = f"[{''.join(SLOTS)}]"
_JSON = rf'\{{\s*"key_a":\s*"{_VALUE}"\s*\}}'
_ONE = {"key_a": _VALUE}


class Unreadable(Exception):
    pass


class CallWriter:
    """Has the template write calls. It takes their arguments `as_text` or not, beside this empty content."""

    def __init__(self, probes: Probes, turn: Turn, as_text: bool, content: str | None) -> None:
        self._probes, self._turn, self.as_text, self.content = probes, turn, as_text, content

    def write(self, *arguments: Any, text: str | None = None) -> str:
        """As the model would, up to its end token."""
        probes, turn = self._probes, self._turn
        whole = probes.after_question(reply(text or self.content, *arguments, as_text=self.as_text))
        if (own := probes.until_end(whole := turn.without_lead(whole))) == whole:
            # The tokenizer does not know what ends a turn, but a text's end shows it.
            own = own.removesuffix(common_end(own, turn.ending))
            if (tag := TAG.search(turn.ending)) and not turn.text_opening:
                own = own.partition(tag[0])[0]
        return own.rstrip()

    def with_slots(self, *arguments: Any, text: str | None = None) -> str:
        spelt = re.sub("|".join(IDS), ID, re.sub("|".join(NAMES), NAME, self.write(*arguments, text=text)))
        return re.sub(r"(?<![^\W_])[012](?!\w)", INDEX, spelt)


def learn_calls(writer: CallWriter, text_opening: str) -> CallSyntax:
    one, two = writer.with_slots(_ONE), writer.with_slots(_ONE, _ONE)
    as_json = re.search(_JSON, one)
    arguments = as_json[0] if as_json else one[one.find("key_a") : one.find(_VALUE) + len(_VALUE)]
    start, _, end = _split(one, arguments)
    if NAME not in start:
        raise Unreadable
    opening, name, first = _match(f"(.*?)({_SLOT}(?:.*{_SLOT})?)(.*)", start)
    call = re.escape(name + first + arguments)
    found = re.fullmatch(f"(?s){re.escape(opening)}{call}(.*){call}{re.escape(end)}", two)
    more = found[1] if found else None
    opening, gap = _opening_and_gap(writer.with_slots(_ONE, text=TEXT), opening, name + first, text_opening)
    head = Head(opening, name, first)
    syntax = CallSyntax((head, *_reordered(head, text_opening)), more, end, gap)
    if as_json:
        return syntax._replace(spacing=_spacing(writer.write({"key_e": {"k": [_NUMBER, _NUMBER]}})))
    return _with_pairs(writer, syntax, start)


def _with_pairs(writer: CallWriter, syntax: CallSyntax, start: str) -> CallSyntax:
    def parts(arguments: dict[str, Any]) -> tuple[str, ...]:
        """What stands after each key, and after each value."""
        pattern = "".join(f"{key}(.+?){value}(.*?)" for key, value in arguments.items())
        return _match(re.escape(start) + pattern.replace("key_b", "key_a", 1), in_order(arguments))

    def in_order(arguments: dict[str, Any]) -> str:
        return writer.with_slots(arguments).replace("key_b", "key_a", 1)

    before, following, _, end = parts({"key_a": _VALUE, "key_c": _VALUE})
    ends = [end] if syntax.between is None else [end, syntax.between]
    string = ValueForm(before, common_start(following, *ends))
    separator, done = following.removeprefix(string.after), common_start(*ends).removeprefix(string.after)
    before, following, _, _ = parts({"key_b": _NUMBER, "key_c": _VALUE})
    other = ValueForm(before, following.removesuffix(separator))
    between, closing = (own and own[len(string.after + done) :] for own in (syntax.between, end))
    named = start.removesuffix(syntax.heads[0].first)
    empty = writer.with_slots({}).removeprefix(named).removesuffix(closing or "")
    if not (string.after and separator and done and empty and following.endswith(separator)):
        raise Unreadable
    has_escapes = "a\\b" not in writer.write({"key_a": "a\\b"})
    nested = writer.write({"key_e": {"k": [_VALUE, True]}})
    nests_json = f'{{"k":["{_VALUE}",true]}}' in re.sub(r"\s", "", nested)
    pairs = Pairs(string, other, separator, done, empty, has_escapes, nests_json)
    spacing = _spacing(writer.write({"key_e": {"k": [_NUMBER, _NUMBER]}}))
    return syntax._replace(between=between, closing=closing or "", pairs=pairs, spacing=spacing)


def _opening_and_gap(with_text: str, opening: str, call: str, text_opening: str) -> tuple[str, str | None]:
    """Some templates write an empty text before calls that have none."""
    before, found, after = with_text.partition(TEXT)
    if not found or call not in after or text_opening.strip() not in before:
        return opening, None
    lead = after.partition(call)[0]
    if text_opening and opening == text_opening + lead:
        return "", lead
    return opening, lead.removesuffix(common_end(lead, opening)) if lead.endswith(opening.lstrip()) else None


def _reordered(head: Head, text_opening: str) -> list[Head]:
    """A header may name its channel before its recipient, and models do so where their templates do not."""
    tags, channel = list(TAG.finditer(head.first)), TAG.match(text_opening)
    if len(tags) < 2 or not (channel and head.first.startswith(channel[0])) or TAG.search(head.opening):
        return []
    return [Head(head.first[: tags[1].start()].split()[0] + head.opening, head.name, FILLER + tags[-1][0])]


def _spacing(text: str) -> Literal["usual", "compact", "free"]:
    nested = {"k": [_NUMBER, _NUMBER]}
    if json.dumps(nested) in text:
        return "usual"
    return "compact" if json.dumps(nested, separators=(",", ":")) in text else "free"


def _split(text: str, part: str) -> tuple[str, str, str]:
    if not part or text.count(part) != 1:
        raise Unreadable
    return text.partition(part)


def _match(pattern: str, text: str) -> tuple[str, ...]:
    if not (found := re.fullmatch(pattern, text, re.DOTALL)):
        raise Unreadable
    return found.groups()
