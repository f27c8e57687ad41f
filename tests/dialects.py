"""A server's work on a chat, with any template. A script stands in for the model."""

import functools
import json
import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from transformers import GenerationConfig, PreTrainedConfig

from kvpass.runtime.batching.batcher import Batcher
from kvpass.serve.bodies import ChatBody
from kvpass.serve.service import Service
from kvpass.text.prompts import render

import tiny

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"  # of published models
_TOKEN = (
    r"<[|｜][^<>\s'{}]{1,40}>|<\|\"\|>|</?(?:think|tool_call|seed:\w+)>|<\w+\|>|\[/?[A-Z_]{4,}\]|｜DSML｜"  # noqa: RUF001
)
_TYPES = {"city": "string", "year": "string", "days": "integer", "exact": "boolean", "where": "object"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "Any."} for key, kind in _TYPES.items()},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": PARAMETERS}}
    for name in ("find", "find_all")
]
ASKED = [{"role": "user", "content": "Look"}]
# Not in the schema's order.
FIRST = "find_all", {"year": "2001", "days": 2001, "city": ' São "P" \\n\n<b>}', "exact": False}
SECOND = "find", {"where": {"near": ["a, b", {"km": 1.5}, None, True], "of": {}}}


class Said(NamedTuple):
    thought: str = ""
    text: str = ""
    calls: list = []  # noqa: RUF012


class _Idle(Batcher):
    def advance(self):
        raise NotImplementedError


def tokenizer_for(template, has_tokens=True):
    """Whose end token is the last tag of a turn, and whose other tags are tokens or only text."""
    tokenizer = tiny.byte_tokenizer(template)
    tokenizer.bos_token = "<|start|>"
    ending = render(tokenizer, ([*ASKED, {"role": "assistant", "content": "Ω"}], TOOLS), {}).rpartition("Ω")[
        2
    ]
    ends = re.findall(r"<[^<>]*(?:end|eo[st]|return|turn)[^<>]*>|</\w+>", ending, re.IGNORECASE)
    ends = [end for end in ends if not re.search("RESPONSE|TEXT|_message", end)] or ["<|end|>"]
    tokenizer.add_special_tokens(
        {"extra_special_tokens": [ends[0], *sorted({*re.findall(_TOKEN, template)}) * has_tokens]}
    )
    tokenizer.eos_token = ends[0]
    return tokenizer


@functools.cache
def served(template, has_tokens=True, plain_tags=()):
    (tokenizer := tokenizer_for(template, has_tokens)).add_tokens([*plain_tags])
    model = SimpleNamespace(config=PreTrainedConfig(), generation_config=GenerationConfig())
    return Service("tiny", model, tokenizer, _Idle(1, 1 << 16, len(tokenizer)), None), tokenizer


def begin(service, **fields):
    given = {"messages": ASKED, "tools": TOOLS, "temperature": 0, "stream": True, "max_tokens": 2000} | fields
    return service.chat(ChatBody.model_validate(given))[0]


def deltas_for(service, tokenizer, script, in_pieces=False, **fields):
    """The model says the script, as far as the grammar lets it, and then wants to end."""
    choice, ends = begin(service, **fields), [tokenizer.eos_token_id] * 2000
    choice.deliver = (deltas := []).append
    for token in [*tokenizer.encode(script, add_special_tokens=False, split_special_tokens=in_pieces), *ends]:
        if choice.choose(torch.nn.functional.one_hot(torch.tensor(token), len(tokenizer)).float()) is None:
            break
    choice.end(None)
    return deltas


def said_in(pieces):
    calls = []
    for kind, text in pieces:
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
    texts = ("".join(text for kind, text in pieces if kind == own) for own in ("thought", "text"))
    return Said(*texts, [(name, _parsed(arguments)) for name, arguments in calls])


def _parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def heard(service, tokenizer, script, **fields):
    return said_in(
        [piece for delta in deltas_for(service, tokenizer, script, **fields) for piece in delta.pieces]
    )


def written(service, tokenizer, said):
    """Yields what the template itself writes for this after a prompt, and the variables for that prompt."""
    dialect = service.dialect
    as_text, empty = (dialect.writer.as_text, dialect.writer.content) if dialect.writer else (False, "")
    calls = [
        {
            "id": f"abcdefgh{n}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(own) if as_text else own},
        }
        for n, (name, own) in enumerate(said.calls)
    ]
    message = {"role": "assistant", "content": said.text or empty} | ({"tool_calls": calls} if calls else {})
    if said.thought:
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), said.thought)
    for thinks in (True, False)[: 1 + dialect.has_switch]:
        variables = {"enable_thinking": thinks, "thinking": thinks}
        try:
            prompt = render(tokenizer, (ASKED, TOOLS), variables | {"add_generation_prompt": True})
            whole = render(tokenizer, ([*ASKED, message], TOOLS), variables)
        except Exception:
            continue
        prompt, whole = (text.rpartition("Look")[2] for text in (prompt, whole))
        if prompt.endswith("<think>\n") and "think>" not in whole:  # it leaves a thought out of its history
            whole = f"{prompt}{said.thought}\n</think>\n\n{whole.removeprefix(prompt[:-8])}"
        reply = whole.removeprefix(prompt).partition(tokenizer.eos_token)[0]
        parts = said.thought, said.text, *(name for name, _ in said.calls)
        if whole.startswith(prompt) and all(part in reply for part in parts):
            yield reply, variables


CASES = [
    Said(text="It is {sunny} < 5."),
    Said("Let me see.\nA < b.", "Sunny."),
    Said(calls=[FIRST]),
    Said(calls=[("find", {})]),
    Said(calls=[SECOND, FIRST]),
    Said("Let me see.", calls=[SECOND]),
]


def misreadings(template, has_tokens):
    """How many replies were tried, and those that came out otherwise."""
    service, tokenizer = served(template, has_tokens)
    tried = [
        (said, heard(service, tokenizer, reply, chat_template_kwargs=variables), reply)
        for said in CASES
        if service.dialect.writer or not said.calls
        for reply, variables in written(service, tokenizer, said)
    ]
    return len(tried), [case for case in tried if case[0] != case[1]]
