"""A light client for OpenAI's API, as it shares the cores with the server, and a server to use it on."""

import atexit
import http.client
import json
import re
import subprocess
import sys
import time
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from benchmarks import avx2

SHARED_FIELDS: dict[str, Any] = {}  # of every client's chats


class Streamed(NamedTuple):
    status: int
    text: str = ""
    tokens: int = 0
    first_token_s: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0


def post(
    port: int, body: bytes, most_events: int | None = None, route: str = "/v1/chat/completions"
) -> Streamed:
    """Only of a streamed chat completion is more read than the status. It hangs up after `most_events`."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        start, first, text, usage, events = time.perf_counter(), 0.0, "", dict[str, Any](), 0
        connection.request("POST", route, body, {"Content-Type": "application/json"})
        if most_events == 0:
            return Streamed(0)
        response = connection.getresponse()
        for line in response:
            if line.startswith(b"data: {"):
                if "error" in (chunk := json.loads(line[6:])) or chunk.get("type") == "response.failed":
                    return Streamed(500)
                deltas = [choice["delta"] for choice in chunk.get("choices", ())]
                text += "".join(delta.get("content") or "" for delta in deltas)
                has_begun = text or any(delta.get("tool_calls") for delta in deltas)
                first = first or (time.perf_counter() - start if has_begun else 0.0)
                usage = chunk.get("usage") or usage
                if (events := events + 1) == most_events:
                    break
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        first = first or time.perf_counter() - start
        return Streamed(
            response.status,
            text,
            usage.get("completion_tokens", 0),
            first,
            usage.get("prompt_tokens", 0),
            cached,
        )


def status_of(port: int, route: str, body: bytes, is_chunked: bool, patience: float) -> tuple[int, str]:
    """And the error's message. After `patience` seconds it hangs up, with the status 0."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=patience)) as connection:
        headers = {"Transfer-Encoding": "chunked"} if is_chunked else {}  # the body has its framing already
        try:
            connection.request("POST", f"/v1/{route}", body, headers)
            response = connection.getresponse()
        except TimeoutError:
            return 0, ""
        return response.status, "" if response.status == 200 else json.load(response)["error"]["message"]


def body_for(messages: list[dict[str, Any]], tokens: int, **fields: Any) -> bytes:
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(
        {"messages": messages, "max_tokens": tokens, "temperature": 0} | streaming | SHARED_FIELDS | fields
    ).encode()


class KvpassServer:
    """On a loopback port. It ends with this process."""

    def __init__(self, name: str, source: str, threads: int, *flags: str) -> None:
        self.name = name
        command = [
            sys.executable,
            "-m",
            "benchmarks.avx2" if avx2.is_held() else "kvpass",
            "serve",
            source,
            f"--threads={threads}",
            "--port=0",
            "--json",
        ]
        self._process = subprocess.Popen([*command, "--strict", *flags], stdout=subprocess.PIPE)
        atexit.register(self.close)
        ready = json.loads(self._process.stdout.readline())
        self.port, self.context = urlsplit(ready["url"]).port, ready["context"]

    def metric(self, name: str) -> float:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/metrics")
            return float(
                re.search(rf"^{name} (.+)$", connection.getresponse().read().decode(), re.MULTILINE)[1]
            )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
