"""`kvpass serve` against llama.cpp's server. Run it with nothing else running: `make bench-server`."""

import argparse
import itertools
import json
import pydoc_data.topics
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from statistics import median, quantiles
from typing import Any

from benchmarks.arguments import Parser
from benchmarks.clients import SHARED_FIELDS, KvpassServer, Streamed, body_for, post, status_of
from benchmarks.heavy_requests import heavy_requests
from benchmarks.llama_cpp import LlamaServer
from kvpass.system.sizes import format_size

CLIENTS, REPLY_TOKENS = 16, 128
CHATS, TURNS, TURN_TOKENS, SYSTEM_WORDS = 8, 5, 48, 450
_WORDS = " ".join(pydoc_data.topics.topics.values()).split()
_FORMS = ("Write a story about", "Explain to a child", "Write a short history of", "Give ten facts about")
_SUBJECTS = (
    "tides bread bridges owls glaciers chess paper comets violins rivers maps bees clocks salt ferries tea"
)
_QUESTIONS = [f"{form} {subject}." for form in _FORMS for subject in _SUBJECTS.split()]


def main() -> None:
    tests = {test.__name__: test for test in (throughput, chats, soak, heavy)}
    parser = Parser(__doc__, rounds=3)
    parser.add_choices("--tests", tests)
    parser.add_avx2()
    parser.add_argument("--requests", type=int, default=2000, help="of the soak")
    parser.add_argument("--no-peers", action="store_true", help="measure kvpass alone")
    parser.add_argument("--cache-salt", help="one that all clients send, so that they trust each other")
    args = parser.start()
    if args.requests < 4:
        parser.error("requests must be at least 4")
    if args.cache_salt:
        SHARED_FIELDS["cache_salt"] = args.cache_salt
    print("The weights have 8 bits.")
    for name in args.tests:
        print(f"\n{tests[name].__doc__}\n", flush=True)
        tests[name](args)


def throughput(args: argparse.Namespace) -> None:
    """Tokens a second over all clients, prompts included, as medians of the rounds."""
    alone = _ours(args, "kvpass, 1 client, no speculation", "--speculate=off")
    servers = [_ours(args, f"kvpass, {CLIENTS} clients"), *_llamas(args, CLIENTS)]
    rates: dict[str, list[float]] = {server.name: [] for server in (servers[0], alone, *servers[1:])}
    seeded_rates, compared, same = [], 0, 0
    for number in range(args.rounds):
        asked = [[_user(_QUESTIONS[(number * CLIENTS + i) % len(_QUESTIONS)])] for i in range(CLIENTS)]
        greedy = [body_for(chat, REPLY_TOKENS, ignore_eos=True) for chat in asked]
        seeded = [
            body_for(c, REPLY_TOKENS, ignore_eos=True, temperature=0.8, top_p=0.95, seed=i)
            for i, c in enumerate(asked)
        ]
        together = {}
        for server in servers:
            rate, together[server] = _timed(server.port, greedy, CLIENTS)
            rates[server.name].append(rate)
        rate, sampled = _timed(servers[0].port, seeded, CLIENTS)
        seeded_rates.append(rate)
        rate, single = _timed(alone.port, greedy[:3], 1)
        rates[alone.name].append(rate)
        single += _timed(alone.port, seeded[:3], 1)[1]
        compared += len(single)
        same += sum(
            a.text == b.text for a, b in zip(single, together[servers[0]][:3] + sampled[:3], strict=True)
        )
    ours = rates[servers[0].name]
    for name, own in (rates | {f"{servers[0].name}, sampling with top_p": seeded_rates}).items():
        print(
            f"| {name} | {median(own):.0f} | {median(a / b for a, b in zip(ours, own, strict=True)):.2f}x |"
        )
    print(f"\n{same} of {compared} greedy and seeded replies were the same alone and among the others.")
    _close([alone, *servers])


def chats(args: argparse.Namespace) -> None:
    """Chats that share a system prompt. Milliseconds to the first token: median, p95, first turns' median."""
    servers = [_ours(args, "kvpass"), *_llamas(args, CHATS)]
    seconds: dict[str, list[list[float]]] = {server.name: [] for server in servers}
    for number, server in itertools.product(range(args.rounds), servers):
        system = f"Manual {number}. Help with it. {' '.join(_WORDS[number * 999 :][:SYSTEM_WORDS])}"
        seeds = range(number * CHATS, (number + 1) * CHATS)
        seconds[server.name] += _at_once(
            lambda seed, port=server.port, system=system: _chat(port, system, seed), seeds, CHATS
        )
    for name, own in seconds.items():
        every = [turn for chat in own for turn in chat]
        figures = median(every), quantiles(every, n=20)[-1], median(chat[0] for chat in own)
        print(f"| {name} | {' | '.join(f'{1e3 * figure:.0f}' for figure in figures)} |")
    _close(servers)


def soak(args: argparse.Namespace) -> None:
    """Over all routes. A fifth of the clients hang up, a fifth send rubbish, and KV has 40 MiB."""
    server, statuses = _ours(args, "kvpass", "--cache-memory=40MiB"), Counter[int]()
    for start in range(0, args.requests, args.requests // 4):
        seeds = range(start, min(start + args.requests // 4, args.requests))
        statuses.update(
            done.status for done in _at_once(lambda seed: _any_request(server.port, seed), seeds, CLIENTS)
        )
        time.sleep(2)  # for the last that hung up
        memory, held = map(server.metric, ("process_resident_memory_bytes", "kvpass_kv_held_bytes"))
        print(
            f"After {seeds.stop} requests: {format_size(memory)} resident, {format_size(held)} of KV held.",
            flush=True,
        )
    pauses, left = map(server.metric, ("kvpass_pauses_total", "kvpass_cancelled_choices_total"))
    print(f"Statuses, 0 where none was awaited: {dict(sorted(statuses.items()))}.")
    print(f"{pauses:.0f} pauses, {left:.0f} choices cancelled.")
    server.close()


def heavy(args: argparse.Namespace) -> None:
    """A heavy request's status (0: still being served), its seconds, and the longest wait of short ones."""
    server, numbers = _ours(args, "kvpass"), itertools.count()

    def short() -> float:
        return _checked(
            post(server.port, body_for([_user(f"What is {next(numbers)} + 1?")], 1))
        ).first_token_s

    print(f"| alone | | | {max(short() for _ in range(5)):.2f} |")
    with ThreadPoolExecutor(1) as pool:
        for name, *request in heavy_requests(server.context):
            start, answer, waits = time.perf_counter(), pool.submit(status_of, server.port, *request), []
            while not waits or not answer.done():
                waits.append(short())
            status, message = answer.result()
            print(
                f"| {name} | {status} | {time.perf_counter() - start:.1f} | {max(waits):.2f} | {message}",
                flush=True,
            )
    server.close()


def _chat(port: int, system: str, seed: int) -> list[float]:
    """Its user takes up to a second for each turn."""
    chance, messages, seconds = random.Random(seed), [{"role": "system", "content": system}], []
    for _ in range(TURNS):
        time.sleep(chance.random())
        messages.append(_user(f"What does this mean? {_passage(chance, 15)}"))
        reply = _checked(post(port, body_for(messages, TURN_TOKENS, ignore_eos=True)))
        messages.append({"role": "assistant", "content": reply.text})
        seconds.append(reply.first_token_s)
    return seconds


def _any_request(port: int, seed: int) -> Streamed:
    chance = random.Random(seed)
    route, bodies = chance.choice(_ROUTES)
    messages, fields = (
        [_user(_passage(chance, chance.randint(1, 30)))],
        chance.choice(_FIELDS.get(bodies, [{}])),
    )
    if seed % 5 == 0:
        body = bodies(messages, 500, ignore_eos=True, **fields)
        return post(port, body, chance.randrange(5), route)
    body = bodies(messages, chance.randint(1, 24), **fields)
    if seed % 5 == 1:
        rubbish = body[: chance.randrange(len(body))], chance.randbytes(99), bodies(messages, 1, seed="2")
        body = chance.choice([*rubbish, bodies([_user("word " * 9999)], 1)])
    return post(port, body, route=route)


def _body(**fields: Any) -> bytes:
    return json.dumps(SHARED_FIELDS | fields).encode()


def _response(messages: list[Any], tokens: int, **fields: Any) -> bytes:
    return _body(input=messages, max_output_tokens=tokens, stream=True, **fields)


def _message(messages: list[Any], tokens: int, **fields: Any) -> bytes:
    return _body(messages=messages, max_tokens=tokens, stream=True, **fields)


_SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}
_FIELDS: dict[Any, list[dict[str, Any]]] = {
    body_for: [
        {},
        {"temperature": 1, "n": 2},
        {"logprobs": True},
        {"response_format": {"type": "json_object"}},
    ],
    _response: [
        {},
        {"tools": [{"type": "function", "name": "find", "parameters": _SCHEMA}], "tool_choice": "required"},
    ],
    _message: [{}, {"tools": [{"name": "find", "input_schema": _SCHEMA}]}],
}
_ROUTES: list[tuple[str, Callable[..., bytes]]] = [
    *[("/v1/chat/completions", body_for), ("/v1/responses", _response), ("/v1/messages", _message)] * 3,
    (
        "/v1/completions",
        lambda messages, tokens, **fields: _body(prompt=str(messages), max_tokens=tokens, **fields),
    ),
    ("/v1/messages/count_tokens", _message),
    ("/v1/responses/input_tokens", _response),
    ("/tokenize", body_for),
    ("/detokenize", lambda _, tokens, **fields: json.dumps({"tokens": [*range(tokens)]} | fields).encode()),
]


def _passage(chance: random.Random, words: int) -> str:
    start = chance.randrange(len(_WORDS) - words)
    return " ".join(_WORDS[start : start + words])


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _timed(port: int, bodies: list[bytes], clients: int) -> tuple[float, list[Streamed]]:
    start = time.perf_counter()
    replies = _at_once(lambda body: _checked(post(port, body)), bodies, clients)
    return sum(reply.tokens for reply in replies) / (time.perf_counter() - start), replies


def _checked(reply: Streamed) -> Streamed:
    if reply.status != 200:
        raise SystemExit(f"A server answered with the status {reply.status}.")
    return reply


def _at_once(work: Callable[[Any], Any], items: Iterable[Any], clients: int) -> list[Any]:
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(work, items))


def _ours(args: argparse.Namespace, name: str, *flags: str) -> KvpassServer:
    server = KvpassServer(name, args.model, args.threads, "--weights=int8", *flags)
    _checked(post(server.port, body_for([_user("Hello")], 2)))
    return server


def _llamas(args: argparse.Namespace, slots: int) -> list[LlamaServer]:
    """With and without flash attention, and with a KV cache for each slot or one for all."""
    servers = []
    for flash, sharing in (
        () if args.no_peers else itertools.product((False, True), ("--no-kv-unified", "--kv-unified"))
    ):
        options = f"-np {slots} -c 16384 {sharing}"
        servers.append(LlamaServer(args.model, "q8_0", args.threads, "f16", flash, more_options=options))
        servers[-1].name += f" {sharing}"
    return servers


def _close(servers: list[KvpassServer | LlamaServer]) -> None:
    for server in servers:
        server.close()


if __name__ == "__main__":
    main()
