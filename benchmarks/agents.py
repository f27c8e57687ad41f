"""An agent's turns, and decoding under a schema: `make bench-agents`."""

import argparse
import json
import time
from itertools import pairwise
from statistics import median
from typing import Any

from benchmarks.arguments import Parser
from benchmarks.clients import KvpassServer, body_for, post
from benchmarks.llama_cpp import LlamaServer
from benchmarks.prompts import REFERENCE
from benchmarks.tables import median_and_range, print_header, print_row

_TURNS, _SYSTEM_WORDS, _RESULT_WORDS, _REPLY_TOKENS = 10, 2750, 60, 32
_WORDS = REFERENCE.split()
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": f"Looks in the {name}.", "parameters": _QUERY},
    }
    for name in ("manual", "index", "glossary")
]
_TEXT = {"type": "string", "maxLength": 60}
_FIELDS = {
    "name": _TEXT,
    "country": _TEXT,
    "year_of_birth": {"type": "integer", "minimum": 0, "maximum": 2100},
}
_FIELDS |= {"occupation": _TEXT, "is_alive": {"type": "boolean"}, "best_known_for": _TEXT}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}
_PEOPLE = "Marie Curie", "Charles Darwin", "Frida Kahlo", "Alan Turing", "Jane Austen", "Nelson Mandela"


def _chats(number: int) -> list[list[dict[str, Any]]]:
    """The same for every server. Each has one more call and its result."""
    system = f"Manual {number}. {' '.join(_WORDS[number * _SYSTEM_WORDS :][:_SYSTEM_WORDS])}"
    chats = [[{"role": "system", "content": system}, {"role": "user", "content": "What does yield do?"}]]
    for turn in range(1, _TURNS):
        call = {"name": "manual", "arguments": json.dumps({"query": f"yield, part {turn}"})}
        called = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": f"call{turn:05}", "type": "function", "function": call}],
        }
        result = " ".join(_WORDS[-turn * 999 :][:_RESULT_WORDS])
        chats.append(
            [*chats[-1], called, {"role": "tool", "tool_call_id": f"call{turn:05}", "content": result}]
        )
    return chats


def turns(args: argparse.Namespace) -> None:
    servers: list[Any] = [KvpassServer("kvpass", args.model, args.threads, "--weights=int8")]
    servers += (
        LlamaServer(args.model, "q8_0", args.threads, "f16", flash)
        for flash in (False, True)
        if not args.no_peers
    )
    print_header(
        "server", "prompt tokens", "first turn, s", "later turns, s", "most old tokens computed again"
    )
    for server in servers:
        runs = [
            [post(server.port, body_for(chat, _REPLY_TOKENS, tools=_TOOLS)) for chat in _chats(n)]
            for n in range(args.rounds)
        ]
        if statuses := {reply.status for run in runs for reply in run} - {200}:
            raise SystemExit(f"{server.name} answered with {statuses}.")
        first, later = (
            median(reply.first_token_s for run in runs for reply in run[part])
            for part in (slice(1), slice(1, None))
        )
        again = max(a.prompt_tokens - b.cached_tokens for run in runs for a, b in pairwise(run))
        print_row(
            server.name,
            f"{runs[0][0].prompt_tokens} to {runs[0][-1].prompt_tokens}",
            f"{first:.1f}",
            f"{later:.2f}",
            again,
        )
        server.close()


def _rate(server: KvpassServer, person: str, tokens: int, **fields: Any) -> tuple[float, str, int]:
    chat = [{"role": "user", "content": f"Describe {person} in JSON, with the keys {', '.join(_FIELDS)}."}]
    post(server.port, body_for(chat, 1))  # so that no prefill counts
    started, reply = time.perf_counter(), post(server.port, body_for(chat, tokens, **fields))
    return reply.tokens / (time.perf_counter() - started), reply.text, reply.tokens


def schema(args: argparse.Namespace) -> None:
    server = KvpassServer("kvpass", args.model, args.threads, "--weights=int8", "--speculate=off")
    held = {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}}
    rates, same = [], 0
    for person in _PEOPLE * args.rounds:
        rate, text, tokens = _rate(server, person, 200, **held)
        # With logprobs, every token has its step.
        plain, expected, _ = _rate(server, person, 200, **held, logprobs=True)
        rates.append((rate, plain, _rate(server, person, tokens, ignore_eos=True)[0]))
        same += text == expected
    print_header("decoding", "tokens/s", "times free decoding (range)")
    for column, name in enumerate(("under the schema", "the same, with a step for each token", "free")):
        print_row(
            name,
            f"{median(own[column] for own in rates):.0f}",
            median_and_range([own[column] / own[2] for own in rates], 2),
        )
    print(f"\n{same} of {len(rates)} replies were the same with a step for each token.")
    server.close()


def main() -> None:
    parser, parts = Parser(__doc__, rounds=1), {"turns": turns, "schema": schema}
    parser.add_choices("--parts", parts)
    parser.add_argument("--no-peers", action="store_true", help="measure kvpass alone")
    args = parser.start()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
