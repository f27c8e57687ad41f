"""Gives a template the thoughts of earlier replies, in the way that it takes them."""

from typing import Any

from kvpass.text.syntax.forms import IN_BLOCKS, Syntax

Messages = list[dict[str, Any]]
THOUGHT_FIELD = "reasoning_content"


def with_thoughts(syntax: Syntax, messages: Messages) -> Messages:
    """Each is in THOUGHT_FIELD. The template decides which of them the model still sees."""
    return [_with_thought(syntax, message) if THOUGHT_FIELD in message else message for message in messages]


def _with_thought(syntax: Syntax, message: dict[str, Any]) -> dict[str, Any]:
    own, form = message.copy(), syntax.thought
    if not (thought := own.pop(THOUGHT_FIELD)) or form is None or own["role"] != "assistant":
        return own
    if form.field is None:
        opening, closing = map(syntax.markers.spelt, form[:2])
        return own | {"content": opening + thought + closing + (own["content"] or "")}
    if form.field == IN_BLOCKS:
        text = [{"type": "text", "text": own["content"]}] if own["content"] else []
        return own | {"content": [{"type": "thinking", "thinking": thought}, *text]}
    return own | {form.field: thought}
