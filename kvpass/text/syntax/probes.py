"""Short chats, which show how a template spells their parts."""

import json
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from transformers import PreTrainedTokenizerBase

from kvpass.text.prompts import render
from kvpass.text.syntax.forms import TAG
from kvpass.text.syntax.markers import Markers

Message = dict[str, Any]
QUESTION, TEXT, THOUGHT, RESULT = "ProbeQuestion", "ProbeText", "ProbeThought", "ProbeResult"
NAMES, IDS = ("probe_one", "probe_two"), ("probeid0a", "probeid0b")
# In the order of the alphabet, as some templates sort them.
TYPES = {"key_a": "string", "key_b": "integer", "key_c": "string", "key_d": "boolean", "key_e": "object"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A key."} for key, kind in TYPES.items()},
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A probe.", "parameters": PARAMETERS}}
    for name in NAMES
]
SWITCHES = "enable_thinking", "thinking"  # the variables with which templates turn thoughts on and off
_ATOM = re.compile(rf"(?s){TAG.pattern}|\w+|.")


class Probes:
    """Every text has markers. Where the template refuses a chat, it is empty."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, end_tokens: Sequence[int]) -> None:
        self._tokenizer, self.markers = tokenizer, Markers(tokenizer)
        self._ends = [
            self.markers.marked(text)
            for end in end_tokens
            if 0 <= end < len(tokenizer) and (text := tokenizer.decode([end]))
        ]
        self._tools = TOOLS if self.whole([{"role": "user", "content": QUESTION}], TOOLS) else None

    def whole(self, messages: list[Message], tools: list[Message] | None = None, **variables: Any) -> str:
        try:
            return self.markers.marked(render(self._tokenizer, (messages, tools), variables))
        except Exception:  # a template may raise anything at what it does not expect
            return ""

    def after_question(self, *messages: Message, **variables: Any) -> str:
        """With tools, and with thoughts turned on."""
        chat = [{"role": "user", "content": QUESTION}, *messages]
        return self.whole(chat, self._tools, **dict.fromkeys(SWITCHES, True) | variables).rpartition(
            QUESTION
        )[2]

    def until_end(self, text: str) -> str:
        """The model stops at an end token."""
        for end in self._ends:
            text = text.partition(end)[0]
        return text


def reply(content: Any = "", *arguments: Any, as_text: bool = False, **fields: Any) -> Message:
    """With a call for each of the arguments."""
    calls = [
        {
            "id": id_,
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(own) if as_text else own},
        }
        for id_, name, own in zip(IDS, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": content, **fields} | ({"tool_calls": calls} if calls else {})


def common_start(*texts: str) -> str:
    """It ends within no tag and no word."""
    return "".join(_common(list(map(_ATOM.findall, texts))))


def common_end(*texts: str) -> str:
    return "".join(_common([_ATOM.findall(text)[::-1] for text in texts])[::-1])


def _common(atoms: list[list[str]]) -> list[str]:
    return [own[0] for own in takewhile(lambda own: len(set(own)) == 1, zip(*atoms, strict=False))]
