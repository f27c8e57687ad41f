"""Chats that the APIs allow, in the shapes that templates take."""

import itertools
import json
from typing import Any

from kvpass.text.syntax.forms import Call, as_prompted
from kvpass.text.syntax.history import THOUGHT_FIELD, Messages
from kvpass.text.syntax.learning import Dialect

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, reply with nothing but:
{example}
{results}If no function is needed, answer as usual."""


def for_dialect(
    dialect: Dialect, messages: Messages, tools: Messages | None
) -> tuple[Messages, Messages | None]:
    """So that the template drops nothing."""
    has_system_role = dialect.has_system_role and (dialect.keeps_system_with_calls or not tools)
    if dialect.writer is None:
        messages = list(map(_with_calls_as_text, messages))
    elif dialect.syntax.calls.between is None:
        messages = _with_single_calls(messages)
    messages = messages if dialect.writes_results else _with_results_as_text(messages)
    if tools and not dialect.lists_tools:
        messages, tools = _with_tools_as_text(messages, tools, dialect), None
    if not has_system_role:
        return _without_system(messages), tools
    return messages if dialect.takes_many_systems else _with_one_system(messages), tools


def for_strict_template(messages: Messages, tools: Messages | None) -> tuple[Messages, Messages]:
    """Some need what the API leaves optional, want roles to take turns, or allow no text beside a call."""
    chat: Messages = []
    for message in _with_one_system(messages):
        if message["role"] == "user" and chat and chat[-1]["role"] in ("user", "tool"):
            chat[-1] = chat[-1] | {"content": f"{chat[-1]['content']}\n\n{message['content']}"}
        elif message.get("tool_calls") and message["content"] and message.get(THOUGHT_FIELD):
            chat.append(
                message | {THOUGHT_FIELD: f"{message[THOUGHT_FIELD]}\n\n{message['content']}", "content": ""}
            )
        else:
            chat.append(message)
    return chat, list(map(_filled_in, tools or ()))


def _with_one_system(messages: Messages) -> Messages:
    first = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    joined = [{"role": "system", "content": "\n\n".join(message["content"] for message in first)}]
    return joined * bool(first) + _without_system(messages[len(first) :])


def _with_single_calls(messages: Messages) -> Messages:
    """Each is followed by its result."""
    chat: Messages = []
    waiting: dict[str | None, Any] = {}  # by their ids
    for message in messages:
        if message["role"] != "tool":
            first, *later = message.get("tool_calls") or [None]
            waiting = {call["id"]: call for call in later}
            chat.append(message | {"tool_calls": [first]} if first else message)
            continue
        if call := waiting.pop(message.get("tool_call_id"), None):
            chat.append({"role": "assistant", "content": "", "tool_calls": [call]})
        chat.append(message)
    return chat


def _filled_in(tool: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, "required": []} | tool["function"].get("parameters", {})
    return tool | {
        "function": {"description": ""} | tool["function"] | {"parameters": _described(parameters)}
    }


def _described(schema: Any) -> dict[str, Any]:
    """With one type, and a description for each property."""
    own = dict(schema) if isinstance(schema, dict) else {}
    if isinstance(kinds := own.get("type"), list):
        own["type"] = next((kind for kind in kinds if kind != "null"), "null")
    if isinstance(properties := own.get("properties"), dict):
        own["properties"] = {
            name: {"description": ""} | _described(value) for name, value in properties.items()
        }
    return own | {
        name: _described(own[name])
        for name in ("items", "additionalProperties")
        if isinstance(own.get(name), dict)
    }


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    calls = [Call(**call["function"]) for call in message.get("tool_calls", ())]
    others = {name: value for name, value in message.items() if name != "tool_calls"}
    return others | {"content": message["content"] + as_prompted(calls)}


def _with_results_as_text(messages: Messages) -> Messages:
    """A run of them is one turn, as some templates want the roles to take turns."""
    chat: Messages = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            chat.append({"role": "user", "content": "\n".join(results)})
        else:
            chat += run
    return chat


def _with_tools_as_text(messages: Messages, tools: Messages, dialect: Dialect) -> Messages:
    text = _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=dialect.example or as_prompted([Call("the function's name", '{"an argument": "its value"}')]),
        results="" if dialect.writes_results else "Its result comes back in <tool_response> tags. ",
    )
    own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, text])}, *messages[len(own) :]]


def _without_system(messages: Messages) -> Messages:
    """What the system says becomes a part of the user's turn."""
    chat: Messages = []
    for before, message in zip([None, *messages], messages, strict=False):
        roles = {message["role"], before and before["role"]}
        if "system" in roles and roles <= {"system", "user"}:
            chat[-1]["content"] += "\n\n" + message["content"]
        else:
            chat.append(message | {"role": "user"} if message["role"] == "system" else message.copy())
    return chat
